"""Pickles tensors and NumPy arrays as references to their memory.

A tensor is left to torch's own pickling, all but its storage. So each kind of tensor arrives as
`torch.load` would give it. A `torch.device` goes where the tensors that were on it go.

Pickles call `_retyped`, `_storage`, `_array`, `_device`, `_objects`, `_fill_objects` and
`_fill_subclass`: keep their names and parameters.
"""

import mmap
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from nblaunch.compat.torch import typed_storage, untyped_storage
from nblaunch.shipping.buffers import CHUNK, BufferWriter, view_of
from nblaunch.shipping.definitions import LoadContext, load_context


def reduce_typed_storage(storage: Any, buffers: BufferWriter) -> Any:
    # torch keeps one Python object for each untyped storage, so pickle's memo sends each once.
    return _retyped, (untyped_storage(storage), storage.dtype)


def reduce_storage(storage: Any, buffers: BufferWriter) -> Any:
    device, size = str(storage.device), storage.nbytes()
    if not size:
        return _storage, (None, device)
    fetch = None if device == "cpu" else partial(_copy_to_host, storage)
    return _storage, (buffers.add(storage.data_ptr(), size, storage, fetch), device)


def reduce_array(array: Any, buffers: BufferWriter) -> Any:
    if array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(extent for extent in extents if extent < 0)
    size = sum(map(abs, extents)) + array.itemsize
    span = buffers.add(array.__array_interface__["data"][0] - before, size, array)
    return _array, (span, array.shape, array.dtype, before, array.strides, array.flags.writeable)


class ObjectArrays:
    """Reduces the arrays of objects for one pickler, so that views of one array stay views.

    Each sends only its own items. They go to their places in a new array of the owner's size.
    """

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}

    def reduce(self, array: Any) -> Any:
        owner = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        if not (array.size and isinstance(owner, type(array)) and owner.dtype == array.dtype):
            return NotImplemented
        shared = self._owners.setdefault(id(owner), _Owner(owner))
        layout = shared, array.shape, array.ctypes.data - owner.ctypes.data, array.strides
        state = array.ravel().tolist(), array.flags.writeable
        return _objects, layout, state, None, None, _fill_objects


class _Owner:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return sys.modules["numpy"].empty, (self._array.size, object)


def is_array_subclass(kind: type) -> bool:
    """Whether NumPy's own pickle would copy such an array's memory, and drop its attributes."""
    numpy = sys.modules.get("numpy")
    if not (numpy and issubclass(kind, numpy.ndarray)) or kind is numpy.ndarray:
        return False
    methods = ("__reduce__", "__reduce_ex__", "__setstate__")
    is_masked = kind is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    return is_masked or all(getattr(kind, m) is getattr(numpy.ndarray, m) for m in methods)


def reduce_subclass(array: Any) -> Any:
    plain = sys.modules["numpy"].ndarray
    state = (getattr(array, "__dict__", {}),)
    return plain.view, (plain.view(array, plain), type(array)), state, None, None, _fill_subclass


def reduce_memmap(array: Any, buffers: BufferWriter) -> Any:
    """The receiver maps a read-only file again, since the file may be larger than memory."""
    is_entire_file = isinstance(array.base, mmap.mmap)
    if not (is_entire_file and array.mode == "r" and os.path.exists(array.filename or "")):
        return reduce_array(array, buffers)
    order = "C" if array.flags.c_contiguous else "F"
    return type(array), (array.filename, array.dtype, "r", array.offset, array.shape, order)


def reduce_device(device: Any, buffers: BufferWriter) -> Any:
    return (_device, (str(device),)) if device.type == "cuda" else NotImplemented


REDUCERS = {
    "torch.device": reduce_device,
    "torch.storage.TypedStorage": reduce_typed_storage,
    "torch.storage.UntypedStorage": reduce_storage,
    "numpy.memmap": reduce_memmap,
}


def _copy_to_host(storage: Any) -> Iterator[memoryview]:
    """Copies a device's memory to the host in pieces, so that the host never holds all of it."""
    torch = sys.modules["torch"]
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    for piece in data.split(CHUNK):
        on_host = piece.cpu()
        yield view_of(on_host.data_ptr(), on_host.numel())


def _own_gpu(name: str, context: LoadContext) -> str | None:
    """Returns the device for what was on the sender's `cuda` or `cuda:N`, or None for the CPU."""
    import torch

    if not (context.to_gpu and torch.cuda.is_available()):
        return None
    gpus, number = torch.cuda.device_count(), int(name.partition(":")[2] or 0)
    if int(os.environ.get("LOCAL_WORLD_SIZE", gpus)) <= number < gpus:
        return name  # the job was given that GPU beside those of its ranks, as for a second model
    index = int(os.environ.get("LOCAL_RANK", 0)) % gpus
    torch.cuda.set_device(index)  # so that a plain "cuda" in the cell means the same device
    return f"cuda:{index}"


def own_device(name: str, context: LoadContext) -> str:
    """Returns the receiver's name for the sender's `cuda` or `cuda:N`."""
    gpu = _own_gpu(name, context)
    own = name if gpu and name == "cuda" else gpu or "cpu"
    if own != name:
        context.moved_devices[name] = own
    return own


def _device(name: str) -> Any:
    import torch

    context = load_context.get()
    return torch.device(name if context.keeps_devices else own_device(name, context))


def _retyped(storage: Any, dtype: Any) -> Any:
    return typed_storage(untyped_storage(storage), dtype)


def _storage(span: int | None, device: str) -> Any:
    import torch

    context = load_context.get()
    data, copy = torch.empty(0, dtype=torch.uint8, device="cpu"), False
    if span is not None:
        memory, copy = context.span(span)
        data = torch.frombuffer(memory, dtype=torch.uint8)
    if device.startswith("cuda") and (gpu := _own_gpu(device, context)):
        data = data.to(gpu)
    elif copy:
        data = data.clone()
    # torch rebuilds tensors from typed storages alone, even those that it pickles untyped.
    return typed_storage(data.untyped_storage(), torch.uint8)


def _array(span: int, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    import numpy

    memory, copy = load_context.get().span(span)
    array: Any = numpy.ndarray(shape, dtype, memory, offset, strides)
    if copy and array.flags.forc:
        array = array.copy("K")
    elif copy:  # its strides decide whether `reshape` and `ravel` give views
        array = numpy.ndarray(shape, dtype, bytearray(memory), offset, strides)
    array.flags.writeable = writeable
    return array


def _objects(owner: Any, shape: Any, offset: int, strides: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, object, owner, offset, strides)


def _fill_objects(array: Any, state: tuple[list[Any], bool]) -> None:
    import numpy

    items, writeable = state
    array[...] = numpy.fromiter(items, object, len(items)).reshape(array.shape)
    array.flags.writeable = writeable


def _fill_subclass(array: Any, state: tuple[dict[str, Any]]) -> None:
    if state[0]:
        vars(array).update(state[0])
