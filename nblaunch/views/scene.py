"""What there is to say about a job at one moment, in words that serve both HTML and text."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nblaunch.client.job import Job
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.store.records import ENDED, Series, Status, Summary
from nblaunch.views import units

LONGEST_NAME = 80
LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Scene:
    job: Job
    status: Status
    summary: Summary
    plan: Plan

    @classmethod
    def of(cls, job: Job) -> Scene:
        return cls(job, job.status(), job.summary(), job.plan)

    @property
    def alive(self) -> bool:
        return self.status.state not in ENDED

    @property
    def launcher_matters(self) -> bool:
        """After a stop or a rank's failure, the launcher's report only buries the ranks' lines."""
        failure = self.status.failure
        return self.status.state != "stopped" and (failure is None or failure.rank is None)

    @property
    def name(self) -> str:
        return self.label(self.job.name)

    def label(self, name: str) -> str:
        """A name that the job or its user chose, fit to show."""
        return units.clip(self.job.mask(name), LONGEST_NAME)

    def safe(self, text: str) -> str:
        """A message from the job, fit to show."""
        return units.clip(self.job.mask(text), LONGEST_MESSAGE)

    def series(self, name: str) -> Series | None:
        return next((series for series in self.summary.series if series.name == name), None)

    def last(self, metric: str) -> str:
        series = self.series(metric)
        return units.number(series.last) if series else ""

    @property
    def total(self) -> int | None:
        return self.summary.total or self.plan.steps

    @property
    def progress(self) -> str:
        step, total = self.summary.step, self.total
        if step is None:
            return ""
        return f"{step:,} / {total:,}" if total and step <= total else f"{step:,}"

    def figures(self, clock: bool = True) -> Iterator[tuple[str, str]]:
        """Labels and values that answer "is it going well?". `clock` allows those that tick."""
        summary, status = self.summary, self.status
        if self.progress:
            yield "step", self.progress
        for metric in ("loss", "eval_loss"):
            if value := self.last(metric):
                yield metric, value
        if rate := summary.rate:
            speed = (rate, "steps/s") if rate >= 1 else (1 / rate, "s/step")
            yield "speed", f"{units.number(float(f'{speed[0]:.3g}'))} {speed[1]}"
        if status.started and (end := status.ended or (clock and self.alive and time.time())):
            yield "elapsed", units.duration(end - status.started)
        if rate and self.alive and (left := (self.total or 0) - (summary.step or 0)) > 0:
            yield "ETA", units.duration(left / rate)

    def circumstances(self) -> str:
        """Where and how it runs: `2 CPU ranks · torchrun · warm start`."""
        status = self.status
        reason = status.cold_because and f" ({self.safe(status.cold_because).rstrip('.')})"
        parts = (
            placement(self.plan),
            self.plan.engine,
            status.start and f"{status.start} start{reason}",
            status.attempt and f"attempt {status.attempt + 1}",
            status.slurm_job and f"Slurm job {status.slurm_job}",
        )
        return " · ".join(part for part in parts if part)

    def messages(self) -> Iterator[tuple[str, str]]:
        """Levels and sentences, the gravest first. A failure has a card of its own."""
        status = self.status
        for series in self.summary.series:
            if series.first_bad_step is not None and "loss" in series.name.lower():
                now = " It is finite again now." if math.isfinite(series.last) else ""
                step = f"step {series.first_bad_step:,}"
                yield "error", f"{self.label(series.name)} became NaN or infinite at {step}.{now}"
                break
        if status.hang and self.alive:
            yield "warning", self.safe(status.hang)
        if status.detail and not status.failure:
            yield "error" if status.state == "lost" else "info", self.safe(status.detail)
        yield from (("warning", self.safe(problem.message)) for problem in self.plan.problems)
        yield from (("info", self.safe(note)) for note in status.notes)


def settle(jobs: Sequence[Job], patience: float = math.inf) -> None:
    """Wait until the jobs have ended and all that they wrote is counted."""
    deadline = time.monotonic() + patience
    while not all(job.settled for job in jobs) and time.monotonic() < deadline:
        time.sleep(0.05)


def placement(plan: Plan) -> str:
    if not plan.world_size:
        return ""
    ranks = count(plan.world_size, "CPU rank" if plan.device == "cpu" else "GPU rank")
    return ranks if plan.nnodes == 1 else f"{ranks} on {plan.nnodes} nodes"
