"""What a job's ranks were observed to do, from the reports of their hooks."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from nblaunch.diagnosis.replicas import last_observations, splits_model
from nblaunch.spec.problems import count
from nblaunch.store.events import Observation, RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.store.steps import last_step
from nblaunch.store.timing import RankTiming, read_timings

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Observed:
    """Each value is None if it was not seen, or if the ranks differ in it."""

    world_size: int | None = None
    batch_size: int | None = None
    grad_accum: int | None = None
    global_batch_size: int | None = None
    lr: float | None = None  # the highest so far
    steps: int | None = None  # so far, with those before a resume
    precision: str | None = None
    strategy: str | None = None

    def describe(self) -> str:
        """As in `2 ranks × batch 4 × accumulation 2 = global batch 16 · highest lr 0.01 · ddp`."""
        if not self.world_size:
            return ""
        layout, total = count(self.world_size, "rank"), self.global_batch_size
        if total and self.batch_size and self.grad_accum:
            dp = total // (self.batch_size * self.grad_accum)
            layout = layout if dp == self.world_size else f"dp {dp} of {layout}"
        if self.batch_size:
            layout += f" × batch {self.batch_size} × accumulation {self.grad_accum or '?'}"
            layout += f" = global batch {total or '?'}"
        rate = self.lr is not None and f"highest lr {self.lr:.3g}"
        unseen = not self.batch_size and "batch size not seen"
        return " · ".join(
            part for part in (layout, unseen, rate, self.precision, self.strategy) if part
        )


class TrainingReports:
    """The reports of the newest attempt in which a rank has trained."""

    def __init__(self, run: RunFolder, ranks: RankEvents) -> None:
        self.run = run
        self.processes = ranks.latest(having=Observation)
        self.observations = last_observations(self.processes)
        first = self.processes[0] if self.processes else None
        self.launch = first.launch if first else 0
        self.step = (
            last_step(run.hook_metrics("steps", self.launch, first.attempt)) if first else None
        )

    @cached_property
    def timings(self) -> dict[int, RankTiming]:
        attempts = {(process.launch, process.attempt) for process in self.processes}
        found = read_timings(self.run).items()
        return {rank: each for rank, each in found if (each.launch, each.attempt) in attempts}

    @cached_property
    def dp(self) -> int | None:
        """How many ranks have different batches."""
        if splits_model(self.processes):
            return None
        return _agreed(each.dp for each in self.observations)

    def observed(self) -> Observed:
        seen, dp = self.observations, self.dp
        size = _agreed(each.batch_size for each in seen)
        accum = _agreed(each.grad_accum for each in seen)
        return Observed(
            world_size=_agreed(each.world_size for each in seen),
            batch_size=size,
            grad_accum=accum,
            global_batch_size=size and accum and dp and size * accum * dp,
            lr=self.step.highest_lr if self.step else None,
            steps=self.step.step if self.step else None,
            precision=_agreed(each.precision for each in seen),
            strategy=_agreed(each.strategy for each in seen),
        )


def _agreed(values: Iterable[T | None]) -> T | None:
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None
