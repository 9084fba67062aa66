"""Answers a read of a fake tensor's value, if that value cannot change what is allocated."""

import functools
import itertools
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch

from nblaunch.compat.dispatch import without_modes
from nblaunch.compat.stdlib import callers
from nblaunch.diagnosis.tracebacks import first_user_frame
from nblaunch.estimation.protocol import describe, note, refuse
from nblaunch.estimation.storages import Storages
from nblaunch.estimation.value_uses import Source, Uses

# The modules between the code that reads a value and this one.
_PLUMBING = (
    *("nblaunch.estimation.", "nblaunch.compat.dispatch.", "numpy.", "torch._tensor."),
    *("torch._ops.", "torch.distributed.tensor.", "torch.overrides.", "torch.utils._device."),
)
# Those that only record a value, or set a learning rate from it.
_RECORDERS = (
    *("nblaunch.", "logging.", "tqdm.", "wandb.", "mlflow.", "torch.utils.tensorboard."),
    *("torch.optim.lr_scheduler.", "torchmetrics.", "transformers.trainer."),
    *("lightning.", "lightning_fabric.", "pytorch_lightning.", "lightning_utilities."),
)
_NO_SOURCE = "Code whose source is not known reads the value of a fake tensor."

_deciding: defaultdict[str, dict[int, str]] = defaultdict(dict)  # by file and line: the read


def stand_in(dtype: Any) -> bool | int | float:
    """The value for the code that is reading one. It refuses if the value would matter."""
    frames = list(itertools.dropwhile(lambda frame: _is_in(frame, _PLUMBING), callers()))
    is_truth = dtype == torch.bool
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if not _is_in(frames[0], _RECORDERS):
        for frame, uses in _uses(frames, is_whole, is_truth):
            _watch(frame, uses.deciding_lines, read=frames[0])
    if is_truth:
        source = _source_of(frames[0])
        return bool(source and source.usual_truth(frames[0].f_lineno))
    return 1 if is_whole else 1.0


def _uses(
    frames: list[FrameType], is_whole: bool, is_truth: bool
) -> Iterator[tuple[FrameType, Uses]]:
    """In the function that reads the value, and in each that it is returned to."""
    if (source := _source_of(frames[0])) is None:
        if is_whole:
            refuse(f"{_NO_SOURCE} It may decide a shape or a branch.")
        note(f"{_NO_SOURCE} It is taken to decide no shape and no branch.")
        return
    uses = _uses_of_read(source, frames[0].f_lineno, is_whole, is_truth)
    yield frames[0], uses
    for callee, caller in itertools.pairwise(frames):
        if not uses.is_returned or _is_in(caller, _RECORDERS) or not (source := _source_of(caller)):
            return
        uses = source.uses_of_result(caller.f_lineno, callee.f_code.co_name, uses.returns_whole)
        yield caller, uses


_uses_of_read = functools.cache(Source.uses_of_read)


def _watch(frame: FrameType, lines: set[int], read: FrameType) -> None:
    """A line that the value would decide matters only if the program gets there."""
    if frame.f_lineno in lines:
        _refuse(frame, str(describe(read)))
    if lines:
        _deciding[frame.f_code.co_filename] |= dict.fromkeys(lines, str(describe(read)))
        sys.settrace(_trace)
        for running in callers():
            running.f_trace = _trace


def _trace(frame: FrameType, event: str, _: Any) -> Any:
    lines = _deciding.get(frame.f_code.co_filename)
    if lines and event == "line" and frame.f_lineno in lines:
        _refuse(frame, lines[frame.f_lineno])
    return _trace if lines else None


def _refuse(frame: FrameType, read: str) -> NoReturn:
    is_own_line = read == str(describe(frame)) and first_user_frame([describe(frame)])
    refuse(
        "A shape or a branch depends on the value of a fake tensor. The weights are fake, and so "
        f"is what is computed from them.{'' if is_own_line else f' The value is read at {read}'}"
    )


def _is_in(frame: FrameType, modules: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(modules)


def _source_of(frame: FrameType) -> Source | None:
    return _source(frame.f_code.co_filename)


@functools.cache
def _source(path: str) -> Source | None:
    text = "".join(linecache.getlines(path))
    try:
        return Source(text) if text else None
    except SyntaxError:  # it is a cell with magics
        return None


def follow_reads(storages: Storages) -> None:
    _guard_exports(storages)
    torch.isfinite = torch.Tensor.isfinite = _is_finite
    torch.nn.functional.one_hot = functools.partial(_one_hot, torch.nn.functional.one_hot)


def _is_finite(input: Any) -> Any:
    """By the two operators whose answer is known for a fake tensor."""
    return ~(input.isnan() | input.isinf())


def _one_hot(one_hot: Any, tensor: Any, num_classes: int = -1) -> Any:
    """On a CPU, torch would read the values even if it is given their range."""
    if num_classes < 0:
        return one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _guard_exports(storages: Storages) -> None:
    """`tolist` and `numpy` read a tensor's memory with no operator."""

    def guard(export: Any) -> Any:
        @functools.wraps(export)
        def guarded(tensor: Any, *args: Any, **keywords: Any) -> Any:
            if all(allocation.has_values for allocation in storages.allocations_of(tensor)):
                return export(tensor, *args, **keywords)
            value = stand_in(tensor.dtype)
            with without_modes():
                filled = torch.full((), value, dtype=tensor.dtype, device="cpu")
                return export(filled.expand(tensor.shape).clone(), *args, **keywords)

        return guarded

    torch.Tensor.tolist = guard(torch.Tensor.tolist)
    torch.Tensor.numpy = guard(torch.Tensor.numpy)
