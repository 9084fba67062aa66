"""A job as its run folder shows it. `nblaunch.Job` adds what needs the rest of the package."""

import contextlib
import os
import shutil
import socket
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from nblaunch.errors import Failure, LaunchError
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.events import OutputFolder, RankEvents
from nblaunch.store.folder import RunFolder, all_runs
from nblaunch.store.liveness import current_status, end_leftovers, is_supervised, is_waiting
from nblaunch.store.records import ENDED, State, Status
from nblaunch.store.stopping import request_stop
from nblaunch.system import locks
from nblaunch.system.disk_errors import explained
from nblaunch.system.files import Tail
from nblaunch.system.waiting import wait_until

J = TypeVar("J", bound="StoredJob")

PRUNED = "Pruned"  # the first word of a sweep's reason to stop a point
_READING = threading.Lock()  # a view reads a job from a thread of its own


class StoredJob:
    def __init__(self, run: RunFolder, spec: Spec | None = None) -> None:
        self.run = run
        self.manifest = run.manifest()
        self.spec = spec or self.manifest.spec  # with its secrets only where it was launched
        self._ranks = RankEvents(run)
        self._final: Status | None = None

    @classmethod
    def open_all(cls: type[J], runs: Iterable[RunFolder]) -> Iterator[J]:
        """The jobs in those of the run folders that can be read."""
        for run in runs:
            with contextlib.suppress(LaunchError):
                yield cls(run)

    @classmethod
    def living(cls: type[J]) -> list[J]:
        """Those supervised from this host. It opens no other, so it is quick among thousands."""
        host = socket.gethostname()
        locked = (run for run in all_runs() if is_supervised(run, host) and not is_waiting(run))
        return [job for job in cls.open_all(locked) if not job.ended]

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
    def pruned(self) -> bool:
        """Whether its sweep has stopped it for falling behind. Its state is then stopped."""
        status = self.status()
        return status.state == "stopped" and status.detail.startswith(PRUNED)

    @property
    def failure(self) -> Failure | None:
        """None, or the first cause: `rank`, `kind`, `message`, `traceback` and `advice`."""
        failure = self.status().failure
        return failure and failure.masked(self.mask)

    def stop(self) -> None:
        """End the job, and return when its last process is gone."""
        self.request_stop()
        wait_until(lambda: self.ended)
        if self.state == "lost" and not is_waiting(self.run):
            end_leftovers(self.run, self.spec.grace)

    # The rest is not public.

    def status(self) -> Status:
        status = self._final or current_status(self.run, self.manifest.host)
        if status.state in ENDED and status.state != "lost":
            self._final = status
        return status

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def shown_state(self) -> str:
        """Its state, or "pruned"."""
        return "pruned" if (state := self.state) == "stopped" and self.pruned else state

    @property
    def plan(self) -> Plan:
        return self.run.launched_plan() or self.manifest.plan

    @property
    def output_dir(self) -> str | None:
        """Where its checkpoints are: the folder that its Trainer has named, or else the plan's."""
        reported = [event.path for _, event in self.ranks().every(OutputFolder)]
        return reported[0] if reported else self.plan.output_dir

    @cached_property
    def mask(self) -> Masker:
        known = known_secrets(self.spec, os.environ)
        return Masker(known, Fingerprints(self.run, self.manifest.fingerprints))

    def ranks(self) -> RankEvents:
        with _READING:
            return self._ranks.refresh()

    def request_stop(self, reason: str = "") -> None:
        if not self.ended:
            with explained(f"ask job {self.name} to stop, through {self.dir}"):
                request_stop(self.run, self.manifest, reason)

    def delete(self) -> None:
        self.stop()  # the folder is the only record of what a lost job has left running
        wait_until(lambda: not locks.is_held(self.run.lock_file))
        shutil.rmtree(self.dir)


class Fingerprints:
    """The fingerprints of a job's secrets, to which a running bash script may still add."""

    def __init__(self, run: RunFolder, known: tuple[str, ...]) -> None:
        self._known, self._added = known, Tail(run.fingerprints_file())

    def __iter__(self) -> Iterator[str]:
        with _READING:
            for record in self._added.records():
                self._known += tuple(record.get("fingerprints", ()))
        return iter(self._known)
