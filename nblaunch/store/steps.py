"""The record of each optimizer step, which rank 0's hooks write."""

import bisect
import json
import math
from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.codec import from_json
from nblaunch.system.files import bytes_of, size_of

_LAST_LINES = 1024  # bytes


@dataclass(frozen=True)
class Step:
    step: int  # the steps done, with this one
    time: float
    lr: float | None  # the highest among the parameter groups
    highest_lr: float | None  # so far
    total: int | None
    from_start: bool  # false if the program has resumed from a step that is not known

    def line(self) -> bytes:
        return f"{json.dumps(vars(self))}\n".encode()


def first_step(path: Path) -> Step | None:
    return _step_before(path, bytes_of(path, _LAST_LINES).find(b"\n") + 1)


def last_step(path: Path) -> Step | None:
    return _step_before(path, size_of(path))


def step_at(path: Path, time: float) -> Step | None:
    """The last step that was done by this time. It reads only a few lines of a long file."""

    def time_at(offset: int) -> float:
        return step.time if (step := _step_before(path, offset)) else -math.inf

    later = bisect.bisect_right(range(size_of(path) + 1), time, key=time_at)
    return _step_before(path, later - 1)


def _step_before(path: Path, offset: int) -> Step | None:
    start = max(0, offset - _LAST_LINES)
    lines = bytes_of(path, offset - start, start).split(b"\n")
    try:
        return from_json(Step, lines[-2])
    except (IndexError, ValueError, TypeError):
        return None
