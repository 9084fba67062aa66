"""Makes fake tensors, and keeps the ledger's record of each storage.

A fake tensor is a plain CPU tensor whose memory is never read or written. So unlike torch's
`FakeTensor` it also serves DDP's reducer, `Module.to` and all code that tests a tensor's type.
"""

import mmap
import os
import pickle
import weakref
from dataclasses import replace
from typing import Any

import torch

from nblaunch.compat.dispatch import TensorLayout, plain_tensors, without_modes
from nblaunch.estimation.ledger import Allocation, Ledger

_RECORD = "nblaunch_allocation"  # an attribute of the storage, which torch keeps with it
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on
_ADDRESS_STEP, _ADDRESSES = 64, 1 << 20


class Storages:
    def __init__(self, ledger: Ledger, is_gpu: bool) -> None:
        self.ledger, self.is_gpu = ledger, is_gpu
        self._addresses = mmap.mmap(-1, 1)
        self._made = 0
        self._watches: dict[Allocation, Any] = {}

    def make_fake(self, layout: TensorLayout, allocation: Allocation) -> Any:
        storage = self._unused_memory(layout.size)
        self.record(storage, allocation)
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        return tensor.set_(storage, 0, layout.shape, layout.stride)

    def _unused_memory(self, size: int) -> Any:
        """All fake storages overlap, in one range of addresses that has no memory behind it.

        Each starts at an address of its own, by which libraries tell tied weights from others.
        """
        if not size:
            return torch.UntypedStorage(0)
        needed = size + _ADDRESS_STEP * _ADDRESSES
        if needed > len(self._addresses):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            self._addresses = mmap.mmap(-1, 2 * needed, flags)
        self._made += 1
        offset = self._made % _ADDRESSES * _ADDRESS_STEP
        memory = torch.frombuffer(self._addresses, dtype=torch.uint8, count=size, offset=offset)
        return memory.untyped_storage()

    def record(self, storage: Any, allocation: Allocation) -> Allocation:
        def free(_: Any) -> None:
            del self._watches[allocation]
            self.ledger.set_size(allocation, 0)

        setattr(storage, _RECORD, allocation)
        self._watches[allocation] = weakref.ref(storage, free)
        self.ledger.set_size(allocation, allocation.size)
        return allocation

    def allocation_of(self, tensor: Any) -> Allocation:
        """A storage that no operator has made is data: an array's, a file's or the kernel's."""
        storage = tensor.untyped_storage()
        if allocation := recorded(storage):
            return allocation
        share = int(storage.resizable())  # only then does torch's allocator hold it
        data = Allocation(
            size=storage.nbytes(), has_values=True, on_gpu=False, part="other", share=share
        )
        return self.record(storage, data)

    def allocations_of(self, tensor: Any) -> list[Allocation]:
        """For a tensor of any class."""
        return [self.allocation_of(plain) for plain in plain_tensors(tensor) if is_dense(plain)]

    def mark(self, tensor: Any, part: str) -> None:
        for allocation in self.allocations_of(tensor):
            allocation.part = part

    def holds_fakes(self, value: Any) -> bool:
        """Whether a fake tensor is among what pickling the value would write."""
        found: list[Allocation] = []

        def persistent_id(part: Any) -> int | None:
            if not isinstance(part, torch.Tensor):
                return None
            found.extend(self.allocations_of(part))
            return id(part)

        with open(os.devnull, "wb") as nowhere:
            kind = type("Finder", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})
            kind(nowhere).dump(value)
        return not all(allocation.has_values for allocation in found)

    def follow_storage_methods(self) -> None:
        """No operator shows that FSDP resizes a storage, or that `copy.deepcopy` clones one."""
        resize, nbytes = torch.UntypedStorage.resize_, torch.UntypedStorage.nbytes
        clone_values = torch.UntypedStorage.clone

        def clone(storage: Any) -> Any:
            if (allocation := recorded(storage)) is None:
                return clone_values(storage)
            with without_modes():
                is_real, size = allocation.has_values, allocation.size
                copy = clone_values(storage) if is_real else self._unused_memory(size)
            self.record(copy, replace(allocation, part="other", share=1))
            return copy

        def resize_(storage: Any, size: int) -> Any:
            allocation = recorded(storage)
            if allocation is None or storage.resizable():
                resize(storage, size)
            if allocation:
                self.ledger.set_size(allocation, size)
            return storage

        def size(storage: Any) -> int:
            allocation = None if storage.resizable() else recorded(storage)
            return allocation.size if allocation else int(nbytes(storage))

        torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_, clone
        torch.UntypedStorage.size = torch.UntypedStorage.nbytes = size


def recorded(storage: Any) -> Allocation | None:
    return getattr(storage, _RECORD, None)


def is_dense(tensor: Any) -> bool:
    """Whether it has one storage, with memory."""
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested


def tensors_in(value: Any, found: list[Any] | None = None) -> list[Any]:
    """Those among an operator's arguments or results."""
    found = [] if found is None else found
    if isinstance(value, torch.Tensor):
        found.append(value)
    elif isinstance(value, list | tuple):
        for item in value:
            tensors_in(item, found)
    return found
