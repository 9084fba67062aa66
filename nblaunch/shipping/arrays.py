"""Tensors and NumPy arrays, pickled as references to their memory.

A tensor is left to torch's own pickling, all but its storage. So each kind of tensor arrives as
`torch.load` would give it.
"""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from nblaunch.shipping.arrival import current
from nblaunch.shipping.buffers import CHUNK, Outgoing, view_of


def reduce_typed_storage(storage: Any, buffers: Outgoing) -> Any:
    # torch keeps one Python object for each untyped storage, so pickle's memo sends each once.
    return _retyped, (storage._untyped_storage, storage.dtype)


def reduce_storage(storage: Any, buffers: Outgoing) -> Any:
    device, size = storage.device.type, storage.nbytes()
    if not size:
        return _storage, (None, device)
    fetch = None if device == "cpu" else partial(_fetch, storage)
    return _storage, (buffers.add(storage.data_ptr(), size, storage, fetch), device)


def reduce_array(array: Any, buffers: Outgoing) -> Any:
    if array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    span = buffers.add(array.__array_interface__["data"][0] - before, size, array)
    return _array, (span, array.shape, array.dtype, before, array.strides, array.flags.writeable)


def reduce_memmap(array: Any, buffers: Outgoing) -> Any:
    """A whole file that is mapped for reading is opened again, as it may be larger than memory."""
    whole = isinstance(array.base, mmap.mmap)
    if not (whole and array.mode == "r" and os.path.exists(array.filename or "")):
        return reduce_array(array, buffers)
    order = "C" if array.flags.c_contiguous else "F"
    return type(array), (array.filename, array.dtype, "r", array.offset, array.shape, order)


REDUCERS = {
    "torch.storage.TypedStorage": reduce_typed_storage,
    "torch.storage.UntypedStorage": reduce_storage,
    "numpy.ndarray": reduce_array,
    "numpy.memmap": reduce_memmap,
}


def _fetch(storage: Any) -> Iterator[memoryview]:
    """Bring a device's memory over in pieces, so that the host never holds all of it."""
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    for piece in whole.split(CHUNK):
        on_host = piece.cpu()
        yield view_of(on_host.data_ptr(), on_host.numel())


def _typed_storage(storage: Any, dtype: Any) -> Any:
    """torch rebuilds tensors from typed storages alone, even those that it pickles untyped."""
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _retyped(storage: Any, dtype: Any) -> Any:
    return _typed_storage(storage._untyped_storage, dtype)


def _storage(span: int | None, device: str) -> Any:
    import torch

    arrival = current.get()
    data, copy = torch.empty(0, dtype=torch.uint8, device="cpu"), False
    if span is not None:
        memory, copy = arrival.span(span)
        data = torch.frombuffer(memory, dtype=torch.uint8)
    if device == "cuda" and arrival.to_gpu and torch.cuda.is_available():
        own = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        torch.cuda.set_device(own)  # so that a plain "cuda" in the cell means the same device
        data = data.to(f"cuda:{own}")
    elif copy:
        data = data.clone()
    return _typed_storage(data.untyped_storage(), torch.uint8)


def _array(span: int, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    import numpy

    memory, copy = current.get().span(span)
    array: Any = numpy.ndarray(shape, dtype, memory, offset, strides)
    array = array.copy("K") if copy else array
    array.flags.writeable = writeable
    return array
