"""Counts a rank's training steps, and does at each one what the hooks have to do."""

import math
import os
import sys
import time
import weakref
from pathlib import Path
from typing import Any

from nblaunch.integrations.context import RankContext
from nblaunch.integrations.models import Wrappers
from nblaunch.integrations.observer import TrainingObserver
from nblaunch.integrations.peaks import rate_of
from nblaunch.integrations.pending import PendingOptions
from nblaunch.integrations.rates import Rates
from nblaunch.integrations.steering import Steering, open_hook_steering
from nblaunch.integrations.zero_rate import ZeroRateCheck
from nblaunch.store.checkpoint_files import checkpoint_files
from nblaunch.store.events import Changed, Observation, Restored, Steerable, report, run_folder
from nblaunch.store.losses import record_loss
from nblaunch.store.requests import SET, NewValues
from nblaunch.store.steps import Step
from nblaunch.system.files import open_for_append, write_all


class TrainingSteps:
    """One step may use several optimizers. The next begins when one of them steps again."""

    def __init__(
        self,
        context: RankContext,
        options: PendingOptions,
        file: Path | None,
        earlier: "TrainingSteps | None",
    ) -> None:
        self._context, self._options, self._file = context, options, file
        self.rates = Rates(context, options)
        self.wrappers: Wrappers = earlier.wrappers if earlier else Wrappers()
        self.observer = TrainingObserver(context, self.wrappers)
        if earlier:
            self.rates.optimizers.update(earlier.rates.optimizers)
        self.count = 0  # of the steps that have begun, with those before a resume
        self.framework_length: int | None = None
        self.used_rates: list[float] = []  # of the first optimizer in the latest step
        self.resumed = False
        self.checkpoint: str | None = None  # that a framework resumes from
        self.begins_step = False  # the optimizer that is stepping is the first in its step
        self._counts_from_start = self._is_count_known = True
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # in the latest step
        self._has_begun = self._is_steerable = False
        self._steering: Steering[NewValues] | None = None
        self._length: int | None = None
        self._rate: float | None = None  # the highest in the latest step
        self._highest: float | None = None
        self._zero_rate: ZeroRateCheck | None = ZeroRateCheck()
        self._descriptor: int | None = None

    def add_optimizer(self) -> None:
        """A new optimizer's first step is never part of a step that began before it was made."""
        self.end_step()
        if self._zero_rate:
            self._zero_rate.restart()
        self._announce()

    def expect_zero_rate(self) -> None:
        self._zero_rate = None

    def end_step(self) -> None:
        self._stepped.clear()

    def count_from(self, step: int) -> None:
        """For a framework, or `cfg.restore`, which knows how many steps are done."""
        self.count, self._is_count_known = step, True
        self.resumed |= step > 0 and not self._has_begun

    def note_resume(self) -> bool:
        """The program has loaded an optimizer's state. Returns whether that is before step one."""
        if not self._has_begun and not self.resumed:
            self.resumed, self._is_count_known = True, False
        return not self._has_begun

    def prepare(self) -> None:
        """Decides on the rates, once, just before the first step."""
        if self._has_begun:
            return
        self._has_begun = True
        self._announce()
        optimizers = self.rates.optimizers
        self.resumed |= any(map(_steps_in_state, optimizers)) and self._context.resume
        if not self._is_count_known:
            self.count = max(map(_steps_in_state, optimizers), default=0)
            self._counts_from_start = self.count > 0
        if self.resumed and self.count and self._file:
            self._report_restored()
        self.rates.decide(self._find_length)
        schedulers = [scheduler for facts in optimizers.values() for scheduler in facts.schedulers]
        if not any(hasattr(scheduler, "takes_new_lr") for scheduler in schedulers):
            self._steering = open_hook_steering(self._context, SET)

    def before_step(self, optimizer: Any, may_begin: bool) -> None:
        self.prepare()
        self.begins_step = not self._stepped or (may_begin and optimizer in self._stepped)
        if self.begins_step:
            self._stepped.clear()
            self._take_request()
            self.count, self._rate = self.count + 1, None
        self._stepped.add(optimizer)
        self.rates.apply(optimizer, self.count - 1)

    def after_step(self, optimizer: Any) -> None:
        rates = [rate for group in optimizer.param_groups if (rate := rate_of(group)) is not None]
        self.rates.restore()
        is_higher = bool(rates) and (self._rate is None or max(rates) > self._rate)
        if is_higher:
            self._rate = max(rates)
            self._highest = max(self._highest or 0.0, self._rate)
        if self.begins_step:
            self.used_rates = rates
        if self.begins_step or is_higher:
            self._record()

    def observe(self, optimizer: Any) -> None:
        was_watching = self.observer.is_watching
        self.observer.after_step(optimizer, self.begins_step)
        if was_watching:
            self._report_observation()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _report_restored(self) -> None:
        if self.checkpoint:
            report(Restored(self.count, checkpoint_files([self.checkpoint])))
        elif not self._is_count_known:  # the program itself has loaded a file
            named = filter(os.path.isfile, (word.rpartition("=")[2] for word in sys.argv[1:]))
            report(Restored(self.count, checkpoint_files([*named, self._context.output_dir])))

    def _announce(self) -> None:
        if not self._is_steerable:
            self._is_steerable = True
            report(Steerable())

    def _report_observation(self) -> None:
        rates = self.rates.declared()
        self.observer.report(
            Observation(
                steps=self.framework_length,
                base_rates=rates and rates[-64:],
                overrides_lr=self.rates.overrides,
                resumed=self.resumed,
            )
        )

    def _take_request(self) -> None:
        request = self._steering and self._steering.step()
        if request and "lr" in request.values and self.rates.set_peak(request.values["lr"]):
            report(Changed(self.count, {"lr": request.values["lr"]}))
            self._report_observation()
            if not request.values["lr"]:
                self.expect_zero_rate()

    def _find_length(self) -> int | None:
        """The length of the run in steps, as far as the launch and the code show it."""
        context, own = self._context, self._context.own_length
        if steps := self.framework_length or context.steps:
            return steps
        options, batches = self._options, self.observer.batches
        unapplied = options.left_for("", "epochs") and not options.route_of("epochs")
        epochs = own.get("epochs") if unapplied or not context.epochs else context.epochs
        if epochs and (per_epoch := batches.epoch_length()):
            return math.ceil(epochs * math.ceil(per_epoch / batches.accumulation_so_far()))
        return int(own["steps"]) if "steps" in own else None

    def _record(self) -> None:
        if self.observer.is_watching or self.framework_length:
            self._length = self._find_length()
        if self._zero_rate and self._rate is not None and self._file:
            self._zero_rate.add(self.count, self._rate, self._highest or 0.0, self._length)
        if self._file is None:
            return
        step = Step(
            self.count,
            time.time(),
            self._rate,
            self._highest,
            self._length,
            self._counts_from_start,
        )
        try:
            if self._descriptor is None:
                self._descriptor = open_for_append(self._file)
            write_all(self._descriptor, step.line())
        except OSError as error:
            record_loss(run_folder(), "metrics", error.errno)


def _steps_in_state(optimizer: Any) -> int:
    """Adam and most others count their steps, but SGD does not."""
    state = next(iter(optimizer.state.values()), None)
    return int(rate_of(state, "step") or 0) if isinstance(state, dict) else 0
