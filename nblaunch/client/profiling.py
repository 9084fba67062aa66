"""`job.profile()`: asks a running job's ranks for a profile, and puts their traces together."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nblaunch.client import viewer
from nblaunch.diagnosis.stacks import name_ranks
from nblaunch.diagnosis.traces import RankProfile, read_trace
from nblaunch.errors import LaunchError, OptionError
from nblaunch.spec.problems import count
from nblaunch.spec.values import parse_int
from nblaunch.store.events import Profiled, RankProcess, Steerable
from nblaunch.store.job import StoredJob
from nblaunch.store.requests import PROFILE, ProfileRequest
from nblaunch.store.timing import read_timings
from nblaunch.system import locks
from nblaunch.system.files import size_of, stat_of

if TYPE_CHECKING:
    import pandas

MAX_STEPS = 100  # a rank holds all events in memory until the last step
SHOWN_OPERATIONS = 10
_NO_OPTIMIZER_TIMEOUT = 30.0  # seconds
_NO_STEP_TIMEOUT, _NO_STEP_STEPS = 120.0, 20  # in seconds and in steps; the longer one counts

Wait = Callable[[Callable[[], object]], object]  # until a condition holds


@dataclass(frozen=True, repr=False)
class Profile(viewer.Viewable):
    """What torch's profiler saw in a few steps. All times are seconds of a mean step."""

    steps: int
    ranks: Mapping[int, RankProfile]
    traces: list[Path]  # by rank; they open in https://ui.perfetto.dev

    @property
    def summary(self) -> pandas.DataFrame:
        """By rank: `data`, `compute` and exposed `communication`. GPUs also have `idle`."""
        import pandas

        on_gpu = any(rank.idle is not None for rank in self.ranks.values())
        columns = ["data", "compute", "communication", *["idle"] * on_gpu]
        index = pandas.Index(list(self.ranks), name="rank")
        rows = [vars(rank) for rank in self.ranks.values()]
        return pandas.DataFrame(rows, index=index, columns=columns, dtype=float)

    @property
    def operations(self) -> pandas.DataFrame:
        """The costliest first: `seconds` and `calls` on a mean rank, and `slowest_rank`."""
        import pandas

        rows = [
            (rank, name, *cost)
            for rank, profile in self.ranks.items()
            for name, cost in profile.operations.items()
        ]
        every = pandas.DataFrame(rows, columns=["rank", "operation", "seconds", "calls"])
        by_name = every.set_index("rank").groupby("operation")
        table = by_name[["seconds", "calls"]].sum() / len(self.ranks)
        table["slowest_rank"] = by_name["seconds"].idxmax()
        return table.sort_values("seconds", ascending=False)

    def __repr__(self) -> str:
        return (
            f"Seconds in a step, over {count(self.steps, 'step')}:\n{self.summary.round(4)}\n\n"
            f"{self.operations.head(SHOWN_OPERATIONS).round(4)}\n\n"
            f"The traces are in {self.traces[0].parent}"
        )


def profile(job: StoredJob, steps: int = 5, wait: Wait = viewer.wait_with_views) -> Profile:
    try:
        steps = parse_int(steps, 1)
    except ValueError:
        raise OptionError(f"profile() takes a whole number of steps, not {steps!r}.") from None
    if steps > MAX_STEPS:
        raise OptionError(f"A profile of {steps:,} steps is too large. Use {MAX_STEPS} or fewer.")
    if job.spec.options.no_hooks:
        raise _refusal(job, "it was launched with --no-hooks. Use job.rerun(no_hooks=False)")
    if job.ended or job.state == "queued":
        raise _refusal(
            job, f"its state is {job.state}, and only a running job has steps to profile"
        )
    with _as_only_caller(job):
        pending = _PendingProfile(job, steps)
        wait(pending.is_complete)
    traces = pending.traces()
    return Profile(steps, {r: _read(job, path) for r, path in traces.items()}, [*traces.values()])


@contextlib.contextmanager
def _as_only_caller(job: StoredJob) -> Iterator[None]:
    try:
        lock = locks.acquire(PROFILE.path(job.run).with_suffix(".lock"), wait=False)
    except BlockingIOError:
        raise _refusal(job, "another profile is under way. Try again when it is done") from None
    with lock:
        try:
            yield
        finally:
            PROFILE.path(job.run).unlink(missing_ok=True)


class _PendingProfile:
    """Makes the request once the ranks train, and follows their answers."""

    def __init__(self, job: StoredJob, steps: int) -> None:
        self._job, self._steps, self._serial = job, steps, time.time_ns() // 1_000_000
        self._request: ProfileRequest | None = None
        self._answers: dict[int, Profiled | None] = {}
        self._progress: object = None
        self._progress_time = time.monotonic()

    def traces(self) -> dict[int, Path]:
        return {rank: self._job.run.trace(self._serial, rank) for rank in self._answers}

    def is_complete(self) -> bool:
        """It raises LaunchError once it is clear that it never will be."""
        job = self._job
        ended = job.ended  # asked first, so that the last answers are read
        training = [process for process in job.ranks().latest() if process.last(Steerable)]
        if training and not self._request:
            first = training[0]
            self._request = ProfileRequest(self._serial, self._steps, first.launch, first.attempt)
            PROFILE.write(job.run, self._request)
        if self._request:
            self._read_answers(self._request, training)
            if self._has_every_trace():
                return True
        if ended:
            cause = (
                f"it has ended ({job.state}) before it had made {count(self._steps, 'more step')}"
            )
            raise _refusal(job, cause if training else "it has ended with no optimizer step")
        self._check_progress()
        return False

    def _read_answers(self, request: ProfileRequest, training: list[RankProcess]) -> None:
        if not training or (training[0].launch, training[0].attempt) != (
            request.launch,
            request.attempt,
        ):
            raise _refusal(self._job, "its ranks were started again meanwhile. Try again")
        answers = {process.rank: process.last(Profiled) for process in training}
        self._answers = {
            r: a if a and a.serial == self._serial else None for r, a in answers.items()
        }
        errors = {rank: a.error for rank, a in self._answers.items() if a and a.error}
        if errors:
            error = next(iter(errors.values()))
            ranks = name_ranks(rank for rank in errors if errors[rank] == error).lower()
            raise _refusal(self._job, f"on {ranks}, {self._job.mask(error)}")

    def _has_every_trace(self) -> bool:
        """One from an ssh host arrives in pieces."""
        return all(
            (answer := self._answers[rank]) and size_of(path) == answer.size
            for rank, path in self.traces().items()
        )

    def _check_progress(self) -> None:
        run, now = self._job.run, time.monotonic()
        files = [*map(run.timing, run.timed_ranks()), *self.traces().values()]
        progress = self._job.state, self._request, [stat_of(file).st_mtime_ns for file in files]
        if progress != self._progress or self._job.state != "running":
            self._progress, self._progress_time = progress, now
        waited = now - self._progress_time
        if not self._request and waited > _NO_OPTIMIZER_TIMEOUT:
            cause = "no rank has made a torch optimizer, whose steps a profile counts"
            raise _refusal(self._job, f"{cause}. Try again once it trains")
        if waited > _NO_STEP_TIMEOUT:
            steps = (timing.mean.step for timing in read_timings(run).values() if timing.mean)
            if waited > _NO_STEP_STEPS * max(steps, default=0):
                cause = f"it has made no optimizer step for {waited:.0f} s"
                raise _refusal(self._job, f"{cause}. job.stacks() shows what it does")


def _read(job: StoredJob, trace: Path) -> RankProfile:
    try:
        # A kernel's name may hold any bytes.
        return read_trace(json.loads(trace.read_text("utf-8", "replace"), strict=False))
    except (OSError, ValueError, KeyError) as error:
        raise _refusal(job, f"its trace {trace} cannot be read: {error!r}") from None


def _refusal(job: StoredJob, reason: str) -> LaunchError:
    return LaunchError(f"Job {job.name} cannot be profiled: {reason}.")
