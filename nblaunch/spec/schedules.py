"""Learning rate schedules, as pure functions of the step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

WSD_DECAY = 0.1  # the share of the run over which `wsd` decays
POLYNOMIAL_FLOOR = 1e-7  # where transformers' polynomial schedule ends when given no floor


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up from 0 to `peak`, then the shape that `kind` names."""

    kind: str
    peak: float
    floor: float | None = None
    warmup: int = 0
    steps: int | None = None  # needed unless the kind is in OPEN_ENDED

    def lr(self, step: int) -> float:
        """The rate of the optimizer step that follows `step` finished ones."""
        if step < self.warmup:
            return self.peak * step / self.warmup
        return SCHEDULES[self.kind](self, step)

    @property
    def decay_steps(self) -> int:
        """The length of `wsd`'s final decay."""
        steps = self.steps or 0
        return max(1, min(round(steps * WSD_DECAY), steps - self.warmup))


def _decay(
    s: Schedule, step: int, start: int, shape: Callable[[float], float], end: float
) -> float:
    assert s.steps is not None
    floor = end if s.floor is None else s.floor
    progress = min(1.0, max(0, step - start) / max(1, s.steps - start))
    return floor + (s.peak - floor) * shape(progress)


def _line(progress: float) -> float:
    return 1 - progress


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _inverse_sqrt(s: Schedule, step: int) -> float:
    return max(s.floor or 0.0, s.peak * math.sqrt(max(s.warmup, 1) / max(step, 1)))


SCHEDULES: dict[str, Callable[[Schedule, int], float]] = {
    "constant": lambda s, step: s.peak,
    "linear": lambda s, step: _decay(s, step, s.warmup, _line, 0.0),
    "cosine": lambda s, step: _decay(s, step, s.warmup, _half_cosine, 0.0),
    "wsd": lambda s, step: _decay(s, step, (s.steps or 0) - s.decay_steps, _half_cosine, 0.0),
    "inverse-sqrt": _inverse_sqrt,
    "polynomial": lambda s, step: _decay(s, step, s.warmup, _line, min(POLYNOMIAL_FLOOR, s.peak)),
}
OPEN_ENDED = ("constant", "inverse-sqrt")
