"""A job at one moment, described in words that serve both HTML and text."""

import math
import time
from collections.abc import Iterator
from functools import cached_property

from nblaunch.client.job import Job, Join
from nblaunch.diagnosis.observed import Observed, TrainingReports
from nblaunch.diagnosis.speed import Throughput, throughput
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.store.disk import disk_warnings
from nblaunch.store.records import ENDED, Series
from nblaunch.store.timing import PeakMemory, highest_memory
from nblaunch.views import units
from nblaunch.views.earlier_curves import describe_joins

MAX_NAME_LENGTH = 80
MIN_PAUSE = 10.0  # seconds with no step, and at least 5 steps' time, after which speed is unknown
MAX_MESSAGE_LENGTH = 4000
_LOUD = ("plan-differs", "ranks-not-synchronised")


class JobSnapshot:
    """A job's status, summary and plan, read once so that all parts of a view agree."""

    def __init__(self, job: Job) -> None:
        self.job, self.status, self.summary, self.plan = job, job.status(), job.summary(), job.plan
        self.name = self.safe_name(job.name)
        self.state = self.status.state
        self.shown_state = job.shown_state if self.state == "stopped" else self.state
        self.alive = self.state not in ENDED
        self.total_steps = self.summary.total or self.plan.steps

    @cached_property
    def joins(self) -> list[Join]:
        return self.job.joins()

    @cached_property
    def training(self) -> TrainingReports:
        return TrainingReports(self.job.run, self.job.ranks())

    @cached_property
    def observed(self) -> Observed:
        return self.training.observed()

    @cached_property
    def throughput(self) -> Throughput:
        return throughput(self.training)

    @property
    def peak_memory(self) -> PeakMemory | None:
        return highest_memory(self.training.timings.values())

    @property
    def shows_launcher_log(self) -> bool:
        """After a stop or a rank's failure, the launcher's report only hides the ranks' lines."""
        failure = self.status.failure
        return self.state != "stopped" and (failure is None or failure.rank is None)

    def safe_name(self, name: str) -> str:
        """A name that the job or its user chose, shortened and with secrets masked."""
        return units.clip(self.job.mask(name), MAX_NAME_LENGTH)

    def safe_text(self, text: str) -> str:
        """A message from the job, shortened and with secrets masked."""
        return units.clip(self.job.mask(text), MAX_MESSAGE_LENGTH)

    def series(self, name: str) -> Series | None:
        return next((series for series in self.summary.series if series.name == name), None)

    def last_value(self, metric: str) -> str:
        series = self.series(metric)
        return units.number(series.last) if series else ""

    @property
    def progress(self) -> str:
        step, total = self.summary.step, self.total_steps
        if step is None:
            return ""
        return f"{step:,} / {total:,}" if total and step <= total else f"{step:,}"

    def figures(self, clock: bool) -> Iterator[tuple[str, str]]:
        """The main numbers, each with its label. `clock` adds a running job's elapsed time."""
        summary, status = self.summary, self.status
        if self.progress:
            yield "step", self.progress
        for metric in ("loss", "eval_loss"):
            if value := self.last_value(metric):
                yield metric, value
        pause = self._pause()
        is_stepping = not (pause or (status.hang and self.alive) or self.state == "queued")
        rate = summary.rate if is_stepping else None
        if pause and clock:
            yield "last step", f"{units.duration(pause)} ago"
        if rate:
            speed, unit = (rate, "steps/s") if rate >= 1 else (1 / rate, "s/step")
            yield "speed", f"{rounded(speed)} {unit}"
        if is_stepping:
            yield from self._throughput_figures()
        if peak := self.peak_memory:
            yield "peak memory", format_size(peak.bytes)
        if status.started and (end := status.ended or (clock and self.alive and time.time())):
            yield "elapsed", units.duration(end - status.started)
        if rate and self.alive and (left := (self.total_steps or 0) - (summary.step or 0)) > 0:
            yield "ETA", units.duration(left / rate)

    def _throughput_figures(self) -> Iterator[tuple[str, str]]:
        tokens, samples = self.throughput.tokens, self.throughput.samples
        if rate := tokens or samples:
            yield "throughput", f"{rounded(rate)} {'tokens' if tokens else 'samples'}/s"
        if utilisation := self.throughput.utilisation:
            yield "FLOP utilisation", f"{utilisation:.1%}"

    def _pause(self) -> float:
        """The time since a running job's last step, if that is far too long for its speed."""
        summary = self.summary
        if not (self.alive and summary.rate and summary.stepped):
            return 0.0
        pause = time.time() - summary.stepped
        return pause if pause > max(MIN_PAUSE, 5 / summary.rate) else 0.0

    def subtitle(self) -> str:
        """Where and how the job runs: `2 CPU ranks · torchrun · warm start`."""
        status = self.status
        reason = status.cold_because and f" ({self.safe_text(status.cold_because).rstrip('.')})"
        parts = (
            placement(self.plan),
            self.plan.engine,
            status.start and f"{status.start} start{reason}",
            status.attempt and f"attempt {status.attempt + 1}",
            status.slurm_job and f"Slurm job {status.slurm_job}",
        )
        return " · ".join(part for part in parts if part)

    def messages(self) -> Iterator[tuple[str, str]]:
        """Pairs of a level and a message, the most serious first. The failure is not among them."""
        status = self.status
        for series in self.summary.series:
            if series.first_bad_step is not None and "loss" in series.name.lower():
                now = " It is finite again now." if math.isfinite(series.last) else ""
                name, step = self.safe_name(series.name), series.first_bad_step
                yield "error", f"{name} became NaN or infinite at step {step:,}.{now}"
                break
        for notice in self.job.notices_in(self.training):
            level = "error" if notice.kind in _LOUD else "warning"
            yield level, self.safe_text(notice.message)
        if status.hang and self.alive:
            yield "warning", self.safe_text(status.hang)
        if status.detail and not status.failure:
            yield "error" if self.state == "lost" else "info", self.safe_text(status.detail)
        yield from (("warning", self.safe_text(text)) for text in disk_warnings(self.job.run))
        yield from (("warning", self.safe_text(problem.message)) for problem in self.plan.problems)
        yield from (("info", self.safe_text(note)) for note in status.notes)
        if self.joins:
            yield "info", describe_joins(self.joins)


def rounded(speed: float) -> str:
    """To three digits, since it changes all the time."""
    return units.number(float(f"{speed:.3g}"))


def placement(plan: Plan) -> str:
    """The plan's ranks and nodes: `16 GPU ranks on 2 nodes`."""
    if not plan.world_size:
        return ""
    ranks = count(plan.world_size, "CPU rank" if plan.device == "cpu" else "GPU rank")
    return ranks if plan.nnodes == 1 else f"{ranks} on {plan.nnodes} nodes"
