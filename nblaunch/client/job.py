"""A job: a handle on its run folder, and nothing more."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nblaunch.client import liveness
from nblaunch.client.display import Viewable
from nblaunch.client.logs import read_logs
from nblaunch.errors import Failure, JobFailed, LaunchError
from nblaunch.spec.masking import secrets_of
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, secrets_in
from nblaunch.spec.spec import Spec
from nblaunch.store import stacks
from nblaunch.store.events import Ranks
from nblaunch.store.fingerprints import Fingerprints
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, State, Status, Summary
from nblaunch.supervisor.leftovers import end_leftovers
from nblaunch.supervisor.order import DEFAULT_GRACE

if TYPE_CHECKING:
    import pandas

_STACKS_PATIENCE = 30.0


class Job(Viewable):
    """A launched job. Any number of handles, in any process, may follow the same one."""

    def __init__(self, run: RunFolder, spec: Spec | None = None) -> None:
        self.run = run
        self.manifest = run.manifest()
        self.spec = spec or self.manifest.spec  # with its secrets only where it was launched
        self._ranks = Ranks(run)
        self._final: Status | None = None
        self._summary: tuple[object, Summary] = None, Summary()

    @property
    def id(self) -> str:
        """The time of the launch and a random suffix, such as 20260314-092653-5f8c1a."""
        return self.manifest.id

    @property
    def name(self) -> str:
        """`--name`, or else the name of the script, module or function."""
        return self.manifest.name

    @property
    def dir(self) -> Path:
        """The run folder."""
        return self.run.path

    @property
    def state(self) -> State:
        """One of queued, starting, running, succeeded, failed, stopped and lost."""
        return self.status().state

    @property
    def failure(self) -> Failure | None:
        """None, or the first cause: `rank`, `kind`, `message`, `traceback` and `advice`."""
        failure = self.status().failure
        return failure and failure.masked(self.mask)

    def wait(self, timeout: float | None = None) -> Job:
        """Return the job once it has ended in any way. An interrupt stops only the waiting.

        It raises TimeoutError after `timeout` seconds. `await job` waits without blocking.
        """
        if not _until(lambda: self.ended, timeout):
            raise TimeoutError(f"Job {self.name} is still {self.state} after {timeout:g} s.")
        return self

    def __await__(self) -> Generator[Any, None, Job]:
        import asyncio

        while not self.ended:
            yield from asyncio.sleep(0.05).__await__()
        return self

    def result(self, rank: int = 0) -> Any:
        """Wait for the cell's last expression, or the function's return value, on one rank."""
        from nblaunch.shipping.results import load_result

        self.check()
        self._require_rank(rank)
        return load_result(self.run.result(rank))

    def results(self) -> list[Any]:
        """Wait for every rank's result."""
        return [self.result(rank) for rank in self.check().run.ranks()]

    def logs(self, rank: int | None = None, tail: int | None = None) -> str:
        """One rank's output so far, or everything, labelled. `tail` keeps the last lines."""
        if rank is not None:
            self._require_rank(rank)
        return self.mask(read_logs(self.run, rank, tail))

    def metrics(self) -> pandas.DataFrame:
        """Every point so far, indexed by step: the mean over the ranks that logged it."""
        import pandas

        from nblaunch.supervisor.digest import all_points

        points = all_points(self.run, self.spec.options.metric)
        frame = pandas.DataFrame(
            {name: pandas.Series(p, dtype=float) for name, p in points.items()}
        )
        return frame.set_axis(frame.index.astype("int64")).sort_index().rename_axis("step")

    def stacks(self) -> dict[int, str]:
        """Each living rank's Python stack. The job goes on unharmed."""
        if self.state != "running":
            raise LaunchError(f"Job {self.name} is {self.state}, so no rank has a stack to show.")
        token = stacks.request(self.run)
        _until(lambda: self.ended or stacks.answer(self.run, token) is not None, _STACKS_PATIENCE)
        answer = stacks.answer(self.run, token)
        if answer is None:
            raise LaunchError(f"The ranks of {self.name} gave no stacks. The job is {self.state}.")
        return answer

    def stop(self) -> None:
        """End the job, and return when its last process is gone."""
        self.request_stop()
        if self.wait().state == "lost":
            grace = self.spec.options.stop_grace
            end_leftovers(self.run, DEFAULT_GRACE if grace is None else grace)

    def rerun(self, **options: Any) -> Job:
        """Launch the same code and data again, with some options changed."""
        from nblaunch.client.reruns import rerun

        return rerun(self, options)

    def set(self, **values: Any) -> None:
        """Change `lr`, the schedule's peak, in a running job that uses `cfg.scheduler`."""
        from nblaunch.client.steering import steer

        steer(self, values)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a folder whose `run.sh` repeats the job with no notebook."""
        from nblaunch.client.export import export

        return export(self, Path(path))

    # The rest is for nblaunch's own views and front doors.

    def status(self) -> Status:
        status = self._final or liveness.status_of(self.run, self.manifest)
        if status.state in ENDED and status.state != "lost":
            self._final = status
        return status

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def settled(self) -> bool:
        """Whether the job has ended and its summary is final."""
        return self.ended and self.summary().complete

    @property
    def plan(self) -> Plan:
        return self.run.launched_plan() or self.manifest.plan

    @cached_property
    def mask(self) -> Masker:
        known = {*secrets_of(self.spec).values(), *secrets_in(os.environ).values()}
        return Masker(known, Fingerprints(self.run, self.manifest))

    @cached_property
    def earlier(self) -> list[Job]:
        """The jobs of the same cell that were still alive when this was first asked."""
        from nblaunch.client.listing import living_jobs

        lineage, created = self.manifest.lineage, self.manifest.created
        same = (job for job in living_jobs() if lineage and job.manifest.lineage == lineage)
        return [job for job in same if job.manifest.created < created]

    def ranks(self) -> Ranks:
        return self._ranks.refresh()

    def summary(self) -> Summary:
        supervised = liveness.is_supervised(self.run, self.manifest)
        summary = self._written_summary()
        return summary if summary.complete or supervised or not self.ended else self._own_summary

    def _written_summary(self) -> Summary:
        """Parsed again only once the file has been replaced, since views ask all the time."""
        try:
            stat = self.run.summary_file.stat()
        except OSError:
            return self._summary[1]
        if (stamp := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._summary[0]:
            self._summary = stamp, self.run.summary() or Summary()
        return self._summary[1]

    @cached_property
    def _own_summary(self) -> Summary:
        """For a job whose supervisor did not live to finish one."""
        from nblaunch.supervisor.digest import Digest

        digest = Digest(self.run, self.spec.options.metric, self.plan.steps)
        digest.finish()
        return digest.summary(complete=True)

    def request_stop(self) -> None:
        if not self.ended:
            self.run.ask("stop")

    def check(self) -> Job:
        """Wait, and raise unless the job succeeded."""
        status = self.wait().status()
        if status.state == "failed":
            raise JobFailed(f"Job {self.name} failed. {self.failure}", self.failure)
        if status.state != "succeeded":
            raise JobFailed(f"Job {self.name} was {status.state}. {status.detail}")
        self.run.manifest()  # it says so if the folder has been deleted
        return self

    def _require_rank(self, rank: int) -> None:
        world = max([self.plan.world_size or 0, *(known + 1 for known in self.run.ranks())])
        if rank < 0 or 0 < world <= rank:
            raise LaunchError(f"Job {self.name} has no rank {rank}. Use 0 to {max(0, world - 1)}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.run == self.run

    def __hash__(self) -> int:
        return hash(self.run)

    def __repr__(self) -> str:
        return f"<Job {self.name!r} {self.id} {self.state}>"


def _until(condition: Callable[[], bool], timeout: float | None) -> bool:
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(min(0.2, 0.01 + waited / 50))
    return True
