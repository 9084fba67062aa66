"""What all hooks of one rank share during one job."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Set
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nblaunch.integrations.announced_end import AnnouncedEnd
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.pending import PendingOptions
from nblaunch.spec import variables
from nblaunch.store.events import run_folder
from nblaunch.store.folder import HookFile

if TYPE_CHECKING:
    from nblaunch.integrations.profiler import StepProfiler
    from nblaunch.integrations.steps import TrainingSteps
    from nblaunch.integrations.timer import StepTimer
    from nblaunch.store.timing import PeakMemory

# Writes a framework's values at a step to a file, without waiting for a GPU.
Log = Callable[[Path, int | None, Mapping[str, Any]], None]


class HookState:
    def __init__(
        self,
        context: RankContext,
        read_from_config: Callable[[], Set[str]],
        log: Log,
        end: AnnouncedEnd,
        earlier: HookState | None = None,
    ) -> None:
        """`earlier` is the state of the cell before this one, in a group."""
        self.context, self._log, self.end = context, log, end
        self.before_step: Callable[[Any], None] = lambda optimizer: None  # to save a plain loop
        self.trainings: Counter[str] = Counter()  # that frameworks have begun, by output folder
        self.options = PendingOptions(context, read_from_config)
        self._earlier = earlier.close() if earlier else None
        self.run = run_folder()
        self.timer: StepTimer | None = None  # from the end of the first step
        self.profiler: StepProfiler | None = None
        self.earlier_peak: PeakMemory | None = earlier.peak if earlier else None
        self.kept_accumulations: set[int] = set()  # that `dp_change` has led to

    @cached_property
    def steps(self) -> TrainingSteps:
        """Made on first use, as it imports torch."""
        from nblaunch.integrations.steps import TrainingSteps

        return TrainingSteps(self.context, self.options, self._file("steps"), self._earlier)

    @property
    def steps_done(self) -> int | None:
        """None until the program has made an optimizer's step."""
        return self.steps.count or None if "steps" in vars(self) else None

    @property
    def peak(self) -> PeakMemory | None:
        """Of the process, which may have run earlier cells of a group."""
        return self.timer.peak if self.timer else self.earlier_peak

    def log(
        self, step: int | None, values: Mapping[str, Any], kind: HookFile = "framework"
    ) -> None:
        """Records what a library logs. A framework's values are rank 0's, as in its own loggers."""
        if values and (file := self._file(kind)):
            self._log(file, step, values)

    def close(self) -> TrainingSteps | None:
        """Returns what the next cell of a group has to know: its optimizers and models live on."""
        if "steps" not in vars(self):
            return self._earlier
        self.steps.close()
        return self.steps

    def _file(self, kind: HookFile) -> Path | None:
        rank = self.context.rank
        if self.run is None or (rank and kind in ("steps", "framework")):
            return None
        launch = int(os.environ.get(variables.LAUNCH, 0))
        return self.run.hook_metrics(kind, launch, self.context.attempt, rank)
