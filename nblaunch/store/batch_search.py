"""How `--batch-size auto` found its answer: in a run folder, and in NBLAUNCH_HOME/batch-sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.store.records import FORMAT
from nblaunch.store.remembered import Remembered

Source = Literal["estimate", "trial"]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What an estimate or a trial has shown of one batch size."""

    batch_size: int
    source: Source
    peak_bytes: int | None = None  # of tensors, on the rank that has the least room
    limit_bytes: int | None = None  # for those: the memory, less the margin and all else in it
    problem: str = ""  # why it has no peak
    seen_batch_size: int | None = None  # what the program's DataLoader gave
    flops_per_step: int | None = None

    @property
    def fits(self) -> bool:
        return self.peak_bytes is not None and self.peak_bytes <= (self.limit_bytes or 0)

    @property
    def outcome(self) -> str:
        return self.problem or ("fits" if self.fits else "over the limit")

    def describe(self) -> str:
        """As in `trial of batch size 8: fits (1.20 GiB of tensors, limit 1.80 GiB)`."""
        text = f"{self.source} of batch size {self.batch_size:,}: {self.outcome}"
        if self.peak_bytes is None:
            return text
        limit = format_size(self.limit_bytes or 0)
        return f"{text} ({format_size(self.peak_bytes)} of tensors, limit {limit})"


@dataclass(frozen=True, kw_only=True)
class BatchSearch:
    format: int = FORMAT
    batch_size: int | None = None  # the answer, once there is one
    global_batch_size: int | None = None  # which the answer has to divide
    device_memory: int | None = None
    measurements: tuple[Measurement, ...] = ()  # in the order in which they were made
    notes: tuple[str, ...] = ()
    activity: str = ""  # what the search is doing, until it ends
    is_repeatable: bool = True  # false if what else ran on the machine has shaped the answer
    remembered: bool = False  # an earlier launch has made the measurements

    def made_by(self, source: Source) -> list[Measurement]:
        return [each for each in self.measurements if each.source == source]

    def ended(self) -> BatchSearch:
        return replace(self, activity="")

    def lines(self) -> list[str]:
        return [*(each.describe() for each in self.measurements), *self.notes]

    def summary(self) -> str:
        trials = count(len(self.made_by("trial")), "trial")
        how = (
            f"remembered from {trials} before an earlier launch"
            if self.remembered
            else f"found by {trials}"
        )
        return f"Batch size {self.batch_size:,}, {how}"


SEARCHES = Remembered("batch-sizes", BatchSearch)
