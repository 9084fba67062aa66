"""Loads batches in this process. If they vary in size, the program gets the largest of many."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nblaunch.compat.loaders import load_in_process
from nblaunch.estimation.operators import Operators
from nblaunch.estimation.protocol import note
from nblaunch.estimation.steps import Steps

_MAX_BATCHES, _MAX_BYTES, _MAX_SECONDS = 1000, 1 << 27, 2.0  # of reading ahead
_MIN_BATCHES = 4


def follow_loaders(operators: Operators, steps: Steps) -> None:
    def batches_of(load: Callable[[], Any]) -> Iterator[Any]:
        batches = _loaded(load, operators)
        is_for_training = steps.has_optimizer and torch.is_grad_enabled()
        return map(_counted, _largest(batches) if is_for_training else batches)

    load_in_process(batches_of)


def _loaded(load: Callable[[], Any], operators: Operators) -> Iterator[Any]:
    while True:
        try:
            with operators.loading():
                batch = load()
        except StopIteration:
            return
        yield batch


def _largest(batches: Iterator[Any]) -> Iterator[Any]:
    ahead, is_all = _read_ahead(batches)
    largest = max(ahead, key=_size, default=None)
    full = list(ahead)[:-1] if is_all else ahead  # the last batch of an epoch may be short
    varies = any(_size(batch) != _size(largest) for batch in full)
    if varies:
        seen = f"all {len(ahead)}" if is_all else f"the first {len(ahead)}"
        shape = " × ".join(map(str, max(_tensors(largest), key=torch.numel).shape))
        note(
            f"The batches vary in size. The figures are for the largest of {seen} on rank 0 "
            f"({shape}), and another batch may be larger."
        )
    while ahead:
        batch = ahead.popleft()
        yield largest if varies else batch
    for batch in batches:
        yield largest if varies else batch


def _read_ahead(batches: Iterator[Any]) -> tuple[deque[Any], bool]:
    """Returns the first batches, and whether there are no others."""
    ahead: deque[Any] = deque()
    size, deadline = 0, time.process_time() + _MAX_SECONDS
    for batch in batches:
        ahead.append(batch)
        size += sum(tensor.nbytes for tensor in _tensors(batch))
        is_costly = size > _MAX_BYTES or time.process_time() > deadline
        if len(ahead) >= (_MIN_BATCHES if is_costly else _MAX_BATCHES):
            return ahead, False
    return ahead, True


def _counted(batch: Any) -> Any:
    """A copy that the ledger counts, and that the program may change."""
    copies = {id(tensor): tensor.clone() for tensor in _tensors(batch)}
    return copy.deepcopy(batch, copies) if copies else batch


def _size(batch: Any) -> int:
    return sum(tensor.numel() for tensor in _tensors(batch))


def _tensors(batch: Any) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)
    elif hasattr(batch, "__dataclass_fields__"):
        yield from _tensors(vars(batch))
