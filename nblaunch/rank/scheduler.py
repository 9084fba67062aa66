"""`cfg.scheduler`: the launch's schedule as a torch scheduler."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nblaunch.errors import LaunchError
from nblaunch.rank.events import report
from nblaunch.rank.settings import Settings
from nblaunch.rank.steering import open_steering
from nblaunch.spec.arithmetic import warmup_steps
from nblaunch.spec.schedules import OPEN_ENDED, Schedule
from nblaunch.spec.values import whole


class Scheduler(LRScheduler):  # type: ignore[misc]
    """Parameter groups that were given different rates keep their proportions."""

    last_epoch: int

    def __init__(self, settings: Settings, optimizer: Any, steps: int | None) -> None:
        if not isinstance(optimizer, Optimizer):
            optimizer = getattr(optimizer, "optimizer", optimizer)  # DeepSpeed's holds the real one
        if not isinstance(optimizer, Optimizer):
            raise LaunchError(f"scheduler() takes a torch optimizer, not {optimizer!r:.60}.")
        rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        top = settings.lr if settings.lr is not None and settings.lr in rates else max(rates)
        self._shares = [rate / top if top else 1.0 for rate in rates]
        self._launched = self.schedule = _schedule(settings, top, steps)
        self._repeats = 0
        self._steering = None  # the base class takes a first step, which is none of the run's
        super().__init__(optimizer)
        self._steering = open_steering(settings)

    def get_lr(self) -> list[float]:
        rate = self.schedule.lr(self.last_epoch)
        return [rate * share for share in self._shares]

    def step(self, epoch: int | None = None) -> None:
        self._repeats = (self._repeats + 1) % _calls_a_step(sys._getframe(1))
        if self._repeats:
            return
        if self._steering and "lr" in (values := self._steering.step()):
            self._set_peak(float(values["lr"]))
            report("changed", step=self.last_epoch + 1, values={"lr": self.schedule.peak})
        super().step(epoch)

    def state_dict(self) -> dict[str, Any]:
        peaks = {"launched": self._launched.peak, "peak": self.schedule.peak}
        return {"last_epoch": self.last_epoch, **peaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The curve is this launch's. A peak from `job.set` stays, unless `--lr` has changed."""
        if state["launched"] == self._launched.peak:
            self._set_peak(state["peak"])
        self.last_epoch = state["last_epoch"] - 1
        self._update_lr()

    def _set_peak(self, peak: float) -> None:
        floor = self._launched.floor
        self.schedule = replace(self._launched, peak=peak, floor=floor and min(floor, peak))


def _calls_a_step(caller: Any) -> int:
    """Accelerate's wrapper steps a scheduler once for each process, and says so only here."""
    if caller.f_globals.get("__name__") != "accelerate.scheduler":
        return 1
    return int(caller.f_locals.get("num_processes", 1))


def _schedule(settings: Settings, optimizer_lr: float, steps: int | None) -> Schedule:
    try:
        steps = settings.steps if steps is None else whole(steps, 1)
    except ValueError:
        raise LaunchError(f"scheduler() takes a number of steps from 1, not {steps!r}.") from None
    kind = settings.schedule or "constant"
    warmup = warmup_steps(settings.warmup or 0, steps)
    if warmup is None or (steps is None and kind not in OPEN_ENDED):
        needy = "A warm-up that is a share of the run" if warmup is None else f"A {kind} schedule"
        raise LaunchError(
            f"{needy} needs the run's length in steps. Launch with --steps, or call "
            "cfg.scheduler(optimizer, steps=epochs * len(loader))."
        )
    if steps is not None and warmup > steps:
        raise LaunchError(
            f"A warm-up of {warmup:,} steps is longer than the run of {steps:,}. "
            "Shorten --warmup, such as to 10%."
        )
    settings.use("lr", "schedule", "warmup")
    if kind != "constant":
        settings.use("min_lr")
    if kind not in OPEN_ENDED and steps == settings.steps:
        settings.use("steps")
    peak = optimizer_lr if settings.lr is None else settings.lr
    return Schedule(kind, peak, settings.min_lr, warmup, steps)
