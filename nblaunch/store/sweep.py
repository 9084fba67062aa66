"""A sweep's folder: what was asked for, the state of its process, and the list of its points."""

import contextlib
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.spec.codec import decode
from nblaunch.store.folder import RunFolder, home, new_run
from nblaunch.store.liveness import is_supervised
from nblaunch.store.notifications import unsent
from nblaunch.store.records import ENDED, FORMAT, Status
from nblaunch.store.requests import STOP
from nblaunch.system.disk_errors import explained
from nblaunch.system.files import Below, Tail, read_record, stat_of

_READING = threading.Lock()  # a view reads a sweep from a thread of its own


@dataclass(frozen=True, kw_only=True)
class SweepManifest:
    """sweep.json. The launching process writes it."""

    format: int = FORMAT
    id: str
    name: str
    is_named: bool = False  # by the user, and not after its target
    created: float
    host: str  # where its process runs
    folder: str  # where it was launched from
    metric: str = "loss"
    mode: str = "min"
    planned: int  # the points of its grid, or the trials of its search
    is_search: bool = False
    prune: bool = False
    keys: tuple[str, ...] = ()  # the settings that its points are given
    logarithmic: tuple[str, ...] = ()  # those whose distribution is


@dataclass(frozen=True)
class SweepPoint:
    """A line of points.jsonl."""

    id: str  # of its job
    values: dict[str, Any]  # by the grid's keys, with secrets masked


class SweepFolder(RunFolder):
    """Its lock, status, requests and log are where a job has them."""

    manifest_file = Below("sweep.json")
    points_file = Below("points.jsonl")
    journal = Below("optuna.log")  # the study of a search

    def add_subfolders(self) -> None:
        """It has none of a job's."""

    def template(self, number: int) -> RunFolder:
        """The code and the record that its points get links to."""
        return RunFolder(self.path / f"template-{number}")

    def run_of(self, job_id: str) -> RunFolder:
        return RunFolder(self.path.parent.parent / "runs" / job_id)


def sweep_folder(sweep_id: str) -> SweepFolder:
    return SweepFolder(home() / "sweeps" / sweep_id)


def new_sweep() -> SweepFolder:
    """Not yet created. Its id has the form of a job's."""
    return sweep_folder(new_run().path.name)


def all_sweep_folders() -> list[SweepFolder]:
    sweeps = home() / "sweeps"
    return [SweepFolder(path) for path in sorted(sweeps.iterdir())] if sweeps.is_dir() else []


class StoredSweep:
    """A sweep as its folder shows it."""

    def __init__(self, folder: SweepFolder) -> None:
        manifest = read_record(folder.manifest_file, SweepManifest)
        if not manifest or manifest.format > FORMAT:
            raise LaunchError(f"There is no sweep in {folder.path} that this nblaunch can read.")
        self.folder, self.manifest = folder, manifest
        self._lines = Tail(folder.points_file)
        self._points: list[SweepPoint] = []

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def dir(self) -> Path:
        return self.folder.path

    def points(self) -> list[SweepPoint]:
        """Those so far, in order."""
        with _READING:
            self._points += (decode(SweepPoint, line) for line in self._lines.records())
            return list(self._points)

    def status(self) -> Status:
        """Of its process, which ends after the last point unless it is killed."""
        supervised = is_supervised(self.folder, self.manifest.host)  # first, as for a job
        status = self.folder.status() or Status(state="running")
        if status.state in ENDED:
            return replace(status, notes=(*status.notes, *unsent(self.folder)))
        if supervised:
            return status
        detail = f"The sweep's process on {self.manifest.host} is gone, so no more points start."
        ended = stat_of(self.folder.lock_file).st_mtime
        return replace(status, state="lost", detail=detail, ended=ended)

    def request_stop(self) -> None:
        """No more points start, and its process stops those that run."""
        if self.status().state not in ENDED:
            with explained(f"ask sweep {self.name} to stop, through {self.dir}"):
                STOP.write(self.folder, "")


def stored_sweeps() -> list[StoredSweep]:
    """Those that can be read, newest first."""
    found = []
    for folder in all_sweep_folders():
        with contextlib.suppress(LaunchError):
            found.append(StoredSweep(folder))
    return sorted(found, key=lambda sweep: sweep.manifest.created, reverse=True)
