"""`Sweep`, a handle on a sweep's folder, and `sweep()`, which starts one."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from nblaunch.client import viewer
from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.submission import submission_of
from nblaunch.client.sweep_start import SweepSettings, SweepStart
from nblaunch.errors import LaunchError
from nblaunch.spec.problems import count
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, State, Status
from nblaunch.store.sweep import StoredSweep, SweepManifest
from nblaunch.sweeps.grid import Grid
from nblaunch.system.waiting import wait_until

if TYPE_CHECKING:
    import pandas

_SUMMARY_TIMEOUT = 5.0  # a supervisor completes the summary just after it has recorded the end
_OPENING = threading.Lock()  # a view reads the points too, in a thread of its own


class Sweep(Comparison, Sequence[Job]):
    """The points of a sweep, as jobs in their order. A search adds to them while it runs.

    `best` is the best so far. `nblaunch.attach` opens a sweep by its name or id. An empty sweep is
    false, as an empty list is.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        metric: str = "loss",
        mode: str = "min",
        stored: StoredSweep | None = None,
    ) -> None:
        """With no folder, `stored` is None, and the sweep is only these jobs."""
        self.stored = stored
        self._jobs: list[Job] = []
        self._known: Mapping[RunFolder, Job] = {}
        self._values: dict[str, dict[str, Any]] = {}  # by the job's id
        self._ended_points = 0  # of the first ones
        self._said: set[str] = set()
        super().__init__(jobs, metric, mode)

    @classmethod
    def of(cls, stored: StoredSweep, known: Mapping[RunFolder, Job] | None = None) -> Sweep:
        """`known` are jobs that are open already."""
        sweep = cls([], stored.manifest.metric, stored.manifest.mode, stored)
        sweep._known = known or {}
        return sweep

    @property
    def jobs(self) -> list[Job]:
        """The points so far, in their order. Ask again for those that a search adds later."""
        with _OPENING:
            points = self.stored.points()[len(self._values) :] if self.stored else []
            if self.stored and points:
                self._values |= {point.id: point.values for point in points}
                runs = [self.stored.folder.run_of(point.id) for point in points]
                self._jobs = [*self._jobs, *self._open(runs)]
            return self._jobs

    @jobs.setter
    def jobs(self, jobs: list[Job]) -> None:
        self._jobs = jobs

    @property
    def id(self) -> str:
        """It has the form of a job's id."""
        return self.stored.id if self.stored else ""

    @property
    def name(self) -> str:
        """`name=`, or else the name of the script, module or function."""
        return self.stored.name if self.stored else "sweep"

    @property
    def dir(self) -> Path:
        """The sweep's folder. A search has its study there, in the journal `optuna.log`."""
        return self._stored().dir

    @property
    def state(self) -> State:
        """One of running, succeeded, failed, stopped and lost. One good point is a success."""
        return self.status().state

    def wait(self, timeout: float | None = None) -> Sweep:
        """Return once every point has ended in any way. An interrupt stops only the waiting.

        It raises TimeoutError once no further point has ended for `timeout` seconds.
        """
        while not self._is_over():
            before = self._ended_points

            def has_moved(before: int = before) -> bool:
                return self._is_over() or self._ended_points > before

            if not viewer.wait_with_views(has_moved, timeout):
                job = next((job for job in self if not job.ended), None)
                late = f"Job {job.name} is still {job.state}" if job else f"{self.name} still runs"
                raise TimeoutError(f"{late} after {timeout:g} s.")
        return self

    def __await__(self) -> Generator[Any, None, Sweep]:
        import asyncio

        with viewer.current.waiting():
            while not self._is_over():
                yield from asyncio.sleep(0.1).__await__()
        return self

    def stop(self) -> None:
        """End every point, start no more, and return when all their processes are gone."""
        self.request_stop()
        while not self.ended:  # a search may have added one more
            self.request_stop()
            wait_until(lambda: self.ended, timeout=1)
        for job in self:
            job.stop()

    def to_frame(self) -> pandas.DataFrame:
        """A row for each point: its settings, `state`, `steps_done`, and the last of the metric."""
        import pandas

        jobs = self.jobs
        wait_until(lambda: all(job.settled for job in jobs if job.ended), _SUMMARY_TIMEOUT)
        rows = [
            self.values_of(job)
            | {"state": job.shown_state, "steps_done": job.summary().step or 0}
            | {self.metric: self.result(job).value}
            for job in jobs
        ]
        return pandas.DataFrame(rows, index=pandas.Index([job.name for job in jobs], name="job"))

    @overload
    def __getitem__(self, index: int) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job]: ...
    def __getitem__(self, index: int | slice) -> Job | list[Job]:
        return self.jobs[index]

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)

    # The rest is for nblaunch's own views and front ends.

    @property
    def manifest(self) -> SweepManifest:
        return self._stored().manifest

    @property
    def planned(self) -> int:
        """How many points it will have, unless it is ended early."""
        return self.stored.manifest.planned if self.stored else len(self)

    @property
    def settings(self) -> tuple[str, ...]:
        """The keys of its grid or its search."""
        return self.stored.manifest.keys if self.stored else tuple(self.differences())

    @property
    def logarithmic(self) -> tuple[str, ...]:
        """The settings that are drawn on a logarithmic scale. Of a list, that is not known."""
        return self.stored.manifest.logarithmic if self.stored else ()

    def values_of(self, job: Job) -> dict[str, Any]:
        """A point's value of each setting, masked. A point from a list may lack some."""
        if self.stored:
            return self._values.get(job.id, {})
        return {name: row[self.jobs.index(job)] for name, row in self.differences().items()}

    def status(self) -> Status:
        """Its `detail` says why it has ended, and its `notes` what the user should know."""
        if self.stored:
            return self.stored.status()
        return Status(state="succeeded" if self._have_points_ended() else "running")

    @property
    def ended(self) -> bool:
        """Whether no point runs, and none will. Points outlive the process of a lost sweep."""
        has_ended = self.state in ENDED  # first, so that the list of points is complete
        return self._have_points_ended() and has_ended

    def request_stop(self) -> None:
        """It does not wait."""
        if self.stored:
            self.stored.request_stop()
        for job in reversed(self.jobs):  # the queued ones first, or they would start
            job.request_stop()

    def _stored(self) -> StoredSweep:
        if not self.stored:
            raise LaunchError("This sweep was made from a list of jobs, so it has no folder.")
        return self.stored

    def _open(self, runs: Iterable[RunFolder]) -> Iterator[Job]:
        for run in runs:
            with contextlib.suppress(LaunchError):
                yield self._known.get(run) or Job(run)

    def _have_points_ended(self) -> bool:
        """It reads only as far as the first that has not, since there may be thousands."""
        jobs = self.jobs
        while self._ended_points < len(jobs) and jobs[self._ended_points].ended:
            self._ended_points += 1
        return self._ended_points == len(jobs)

    def _is_over(self) -> bool:
        """For a wait, which also prints what would make the waiting useless."""
        ended, status = self.ended, self.status()
        for text in (*status.notes, status.detail if status.state in ("failed", "lost") else ""):
            if text and text not in self._said:
                self._said.add(text)
                print(f"nblaunch: Sweep {self.name}: {text}", file=sys.stderr)
        return ended

    def __repr__(self) -> str:
        points = count(self.planned, "point")
        return f"<Sweep {self.name!r} {self.id} {self.state}, {len(self)} of {points}>"


def sweep(
    target: Any,
    grid: Grid,
    metric: str = "loss",
    mode: str = "min",
    *,
    args: Sequence[Any] = (),
    trials: int | None = None,
    prune: bool = False,
    seed: int | None = None,
    max_parallel: int | None = None,
    **options: Any,
) -> Sweep:
    """Queue one job for each point of `grid`, whose keys are options or names for `--set`.

    `grid` is a dict of lists, or a list of points. With `trials`, Optuna suggests that many points
    instead, from lists and from its distributions, and `seed` seeds it. `prune` stops the points
    that fall behind. At most `max_parallel` points have started at a time, by default 64.
    """
    settings = SweepSettings(
        metric=metric, mode=mode, trials=trials, prune=prune, seed=seed, max_parallel=max_parallel
    )
    submission = submission_of(target, args, options)
    start = SweepStart(submission, grid, settings)
    result = Sweep.of(start.start(), {job.run: job for job in start.jobs})
    try:
        wait_until(lambda: len(result) or result.state in ENDED)  # for a search's first trial
        if not len(result) and result.state != "stopped":
            raise LaunchError(f"The search did not start. {result.status().detail}")
        return result.wait() if submission.spec.options.wait else result
    except KeyboardInterrupt:
        result.stop()
        raise
