"""A search for a batch size while it goes on: what it may choose from, and what it has found."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nblaunch.client.submission import Submission
from nblaunch.client.viewer import OnProgress
from nblaunch.errors import LaunchError, OptionError
from nblaunch.planning.batch_sizes import FIRST, allowed_sizes, at_most, largest_effective
from nblaunch.spec.options import Options
from nblaunch.spec.sizes import format_size
from nblaunch.store.batch_search import BatchSearch, Measurement, Source

_SAVES_MEMORY = "Shorter sequences, activation checkpointing, bf16 and FSDP all save memory."


class NotReached(OptionError):
    """The batch size has no effect on the program."""

    def __init__(self, evidence: str) -> None:
        cause = "--batch-size auto cannot be used, as the batch size does not reach the program."
        super().__init__(f"{cause} {evidence}")


class SearchState:
    def __init__(
        self, submission: Submission, options: Options, report: OnProgress, cancel: threading.Event
    ) -> None:
        """It raises OptionError if the plan has an error that a search cannot go past."""
        self.submission, self.options, self.cancel = submission, options, cancel
        self.plan = plan = submission.plan(options)
        is_lenient = options.no_check or options.estimate
        own = [error for error in plan.errors if error.option in ("batch_size", "device_memory")]
        if errors := own if is_lenient else plan.errors:
            raise OptionError("\n".join(error.message for error in errors))
        self.sizes = allowed_sizes(plan.global_batch_size, plan.dp)
        self.found = BatchSearch(
            global_batch_size=plan.global_batch_size, device_memory=options.device_memory
        )
        self._report = report
        self._slowest: dict[Source, float] = {}

    @property
    def first_size(self) -> int:
        return at_most(self.sizes, FIRST)

    def measured(self, source: Source) -> Sequence[Measurement]:
        """Those of the sizes that are still allowed."""
        return [each for each in self.found.made_by(source) if each.batch_size <= self.sizes[-1]]

    def add(self, measured: Measurement, seconds: float = 0.0) -> None:
        source = measured.source
        self.update(measurements=(*self.found.measurements, measured))
        self._slowest[source] = max(self._slowest.get(source, 0.0), seconds)
        largest = largest_effective(self.found.made_by(source), bool(self.found.global_batch_size))
        if largest == 0:
            raise NotReached("Its steps are the same with every batch size. Give a number.")
        if largest and largest < self.sizes[-1]:
            self.sizes = self.sizes[: self.sizes.index(at_most(self.sizes, largest)) + 1]
            self.note(f"The program's batches stop growing at {largest:,} samples for a rank.")

    def options_at(self, size: int, source: Source) -> Options:
        """With a time limit: a loop may never end once its loader has too little for a batch."""
        slowest = self._slowest.get(source)
        limit = 30 + 20 * slowest if slowest else self.options.time_limit
        return self.options.updated({"batch_size": size, "time_limit": limit})

    def note(self, text: str) -> None:
        self.update(notes=(*self.found.notes, text))

    def update(self, **changes: Any) -> None:
        self.found = replace(self.found, **changes)
        self._report(self.found)


def nothing_fits(smallest: Measurement) -> LaunchError:
    cause = f"its {smallest.source} ended with: {smallest.problem}"
    if smallest.peak_bytes is not None:
        peak, limit = format_size(smallest.peak_bytes), format_size(smallest.limit_bytes or 0)
        cause = f"by its {smallest.source} the tensors take {peak}, and may take {limit}"
    return LaunchError(f"Not even batch size {smallest.batch_size} fits: {cause}. {_SAVES_MEMORY}")


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:200]
