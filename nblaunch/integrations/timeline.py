"""One step of a rank as marks on a clock, and the seconds of each part that follow from them."""

import enum
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from nblaunch.integrations.clocks import Clock
from nblaunch.store.timing import StepTime

_MAX_MARKS = 20_000  # a long evaluation has more, and so has whatever follows the last step


class Phase(enum.Enum):
    OPTIMIZER = enum.auto()
    COMMUNICATION = enum.auto()
    REST = enum.auto()


@dataclass(eq=False)
class Draws:
    """What one iterator of a DataLoader gives during one step."""

    is_new: bool  # it began in this step
    has_gradients: bool
    loader: int = 0  # the id of its sampler
    has_ended: bool = False
    is_trained_on: bool = False  # it was the last to be asked before a backward pass
    batches: int = 0
    samples: int | None = 0
    tokens: int | None = 0

    def add_batch(self, samples: int | None, tokens: int | None) -> None:
        self.batches += 1
        self.samples = _total([self.samples, samples])
        self.tokens = _total([self.tokens, tokens])

    def is_for_training(self, backward_passes: int) -> bool:
        """An evaluation often has `no_grad` only inside its loop, so that alone does not tell.

        Accelerate reads one batch ahead.
        """
        keeps_pace = self.has_gradients and self.batches <= max(backward_passes, 1) + 1
        if self.is_new:
            return self.is_trained_on and keeps_pace
        return self.is_trained_on or keeps_pace


Part = Phase | Draws


@dataclass(frozen=True)
class MeasuredStep:
    time: StepTime
    samples: int | None
    tokens: int | None
    is_regular: bool  # no epoch began or ended in it, and it had no evaluation


class Timeline:
    """It runs from the end of one optimizer step to the end of the next."""

    def __init__(self, clock: Clock, mark: Any) -> None:
        self._clock, self._marks = clock, [mark]
        self._parts: list[Part] = [Phase.REST]  # the one that begins at each mark
        self._preempted, self._preempted_before = 0.0, clock.preempted()
        self._latest_draws: Draws | None = None
        self._backward_passes = self._passes_in_optimizer = 0
        self._optimizer_from: int | None = None  # the index of its mark, while one steps
        self.is_in_backward = False  # activation checkpointing runs further passes inside one
        self.is_spoiled = mark is None
        self._has_ended = False

    @property
    def part(self) -> Part:
        return self._parts[-1]

    @property
    def has_passed(self) -> bool:
        return self._clock.has_passed(self._marks[-1])

    def switch_to(self, part: Part) -> None:
        if part is self._parts[-1] or self.is_spoiled or self._has_ended:
            return
        if part is Phase.COMMUNICATION or self.part is Phase.COMMUNICATION:
            self._count_preemption()
        self._marks.append(mark := self._clock.mark())
        self._parts.append(part)
        self.is_spoiled = mark is None or len(self._marks) > _MAX_MARKS
        if isinstance(part, Draws):
            self._latest_draws = part

    def begin_optimizer(self) -> None:
        self.switch_to(Phase.OPTIMIZER)
        self._optimizer_from = len(self._parts) - 1

    def end_optimizer(self) -> None:
        self.switch_to(Phase.REST)
        self._optimizer_from = None

    def begin_backward(self) -> None:
        """Lightning gives `step` a closure, so its forward and backward passes run inside."""
        self.is_in_backward = True
        self._backward_passes += 1
        if self._latest_draws:
            self._latest_draws.is_trained_on = True
        self.switch_to(Phase.REST)
        if (first := self._optimizer_from) is not None:
            self._passes_in_optimizer += 1
            inside = self._parts[first:]
            self._parts[first:] = [Phase.REST if p is Phase.OPTIMIZER else p for p in inside]

    def end_backward(self, interrupted: Part) -> None:
        self.is_in_backward = False
        self.switch_to(interrupted)

    def end(self) -> "Timeline":
        """Returns the next step's timeline."""
        self._marks.append(mark := self._clock.mark())
        self._has_ended = True
        self.is_spoiled |= mark is None
        self._count_preemption()
        if self._latest_draws and not self._backward_passes:
            self._latest_draws.is_trained_on = True
        return Timeline(self._clock, mark)

    def measure(self) -> MeasuredStep:
        """Once it has ended and its marks have passed. An evaluation is no part of the step."""
        every = dict.fromkeys(part for part in self._parts if isinstance(part, Draws))
        training = [draws for draws in every if draws.is_for_training(self._backward_passes)]
        seconds = self._seconds_without([draws for draws in every if draws not in training])
        is_edge = any(draws.is_new or draws.has_ended for draws in every)
        time = StepTime(
            step=sum(seconds.values()),
            data=sum(seconds[draws] for draws in training) if training else None,
            # L-BFGS works between many passes, and that cannot be told from the passes themselves.
            optimizer=seconds[Phase.OPTIMIZER] if self._passes_in_optimizer < 2 else None,
            communication=seconds[Phase.COMMUNICATION],
            preempted=self._preempted,
        )
        has_one_loader = len({draws.loader for draws in training if draws.batches}) <= 1
        counted = training if has_one_loader else []
        return MeasuredStep(
            time,
            samples=_total([draws.samples for draws in counted]),
            tokens=_total([draws.tokens for draws in counted]),
            is_regular=len(training) == len(every) and not is_edge,
        )

    def _count_preemption(self) -> None:
        """Up to now. A rank that waits for others loses nothing of its own by it."""
        before, self._preempted_before = self._preempted_before, self._clock.preempted()
        if self.part is not Phase.COMMUNICATION:
            self._preempted += self._preempted_before - before

    def _seconds_without(self, evaluations: list[Draws]) -> dict[Part, float]:
        """By part. It leaves out all from an evaluation's first batch to its last."""
        last = {part: index for index, part in enumerate(self._parts)} if evaluations else {}
        seconds: dict[Part, float] = defaultdict(float)
        skipped_to = -1
        for index, (begin, end) in enumerate(itertools.pairwise(self._marks)):
            if (part := self._parts[index]) in evaluations:
                skipped_to = max(skipped_to, last[part])
            if index > skipped_to:
                seconds[part] += self._clock.seconds(begin, end)
        return seconds


def _total(counts: list[int | None]) -> int | None:
    return None if not counts or None in counts else sum(filter(None, counts))
