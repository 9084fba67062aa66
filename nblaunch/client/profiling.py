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
from nblaunch.system.disk_errors import explained
from nblaunch.system.files import size_of

if TYPE_CHECKING:
    import pandas

MAX_STEPS = 100  # a rank holds all events in memory until the last step
SHOWN_OPERATIONS = 10
_NO_OPTIMIZER_TIMEOUT = 30.0  # seconds
_ANSWER_TIMEOUT = 120.0  # seconds, beyond the time of the steps
_SLOWDOWN = 5  # of a step under the profiler, at most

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
        raise _refusal(job, f"its state is {job.state}, and only a running job makes steps")
    with explained(f"ask job {job.name} for a profile, through {job.dir}"), _as_only_caller(job):
        pending = _PendingProfile(job, steps)
        wait(pending.is_complete)
    traces = pending.traces()
    ranks = {rank: _read(job, trace) for rank, trace in traces.items()}
    return Profile(steps, ranks, list(traces.values()))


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
    """Makes the request once the ranks have an optimizer, and follows their answers."""

    def __init__(self, job: StoredJob, steps: int) -> None:
        self._job, self._steps, self._serial = job, steps, time.time_ns() // 1_000_000
        self._attempt: tuple[int, int] | None = None  # with its launcher call, once it is asked
        self._answers: dict[int, Profiled | None] = {}  # by rank
        self._progress: object = None
        self._progress_time = time.monotonic()

    def traces(self) -> dict[int, Path]:
        return {rank: self._job.run.trace(self._serial, rank) for rank in self._answers}

    def is_complete(self) -> bool:
        """It raises LaunchError once it is clear that it never will be."""
        job = self._job
        ended = job.ended  # asked first, so that the last answers are read
        training = [process for process in job.ranks().latest() if process.last(Steerable)]
        attempt = (training[0].launch, training[0].attempt) if training else None
        if attempt and not self._attempt:
            self._attempt = attempt
            PROFILE.write(job.run, ProfileRequest(self._serial, self._steps, *attempt))
        if attempt != self._attempt:
            raise _refusal(job, "its ranks were started again meanwhile. Try again")
        self._read_answers(training)
        if training and not self._awaited_ranks():
            return True
        if ended:
            cause = "before those steps" if training else "with no optimizer step"
            raise _refusal(job, f"it has ended {cause}, and its state is {job.state}")
        self._check_timeout()
        return False

    def _read_answers(self, training: list[RankProcess]) -> None:
        failed: dict[str, list[int]] = {}
        for process in training:
            last = process.last(Profiled)
            answer = last if last and last.serial == self._serial else None
            self._answers[process.rank] = answer
            if answer and answer.error:
                failed.setdefault(self._job.mask(answer.error), []).append(process.rank)
        if failed:
            error, ranks = next(iter(failed.items()))
            raise _refusal(self._job, f"on {name_ranks(ranks).lower()}, {error}")

    def _awaited_ranks(self) -> list[int]:
        """A trace from an ssh host arrives in pieces."""
        return [
            rank
            for rank, trace in self.traces().items()
            if not (answer := self._answers[rank]) or size_of(trace) != answer.size
        ]

    def _check_timeout(self) -> None:
        job, now = self._job, time.monotonic()
        progress = list(map(size_of, self.traces().values()))
        if progress != self._progress or job.state != "running":
            self._progress, self._progress_time = progress, now
        waited = now - self._progress_time
        if not self._attempt and waited > _NO_OPTIMIZER_TIMEOUT:
            cause = "no rank has made a torch optimizer, whose steps a profile counts"
            raise _refusal(job, f"{cause}. Try again once it trains")
        if self._attempt and waited > _ANSWER_TIMEOUT + self._time_for_steps():
            ranks = name_ranks(self._awaited_ranks()).lower()
            cause = f"{ranks} made too few optimizer steps in {waited:.0f} s, or gave no answer"
            raise _refusal(job, f"{cause}. job.stacks() shows what each rank does")

    def _time_for_steps(self) -> float:
        means = (timing.mean for timing in read_timings(self._job.run).values())
        step = max((mean.step for mean in means if mean), default=0.0)
        return _SLOWDOWN * (self._steps + 2) * step


def _read(job: StoredJob, trace: Path) -> RankProfile:
    try:
        # A kernel's name may hold any bytes.
        return read_trace(json.loads(trace.read_text("utf-8", "replace"), strict=False))
    except (OSError, ValueError, KeyError) as error:
        raise _refusal(job, f"its trace {trace} cannot be read: {error!r}") from None


def _refusal(job: StoredJob, reason: str) -> LaunchError:
    return LaunchError(f"Job {job.name} cannot be profiled: {reason}.")
