"""`nblaunch clean`: deletes the run folders that nothing needs, and the data that only they had."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from nblaunch.client import listing
from nblaunch.client.job import Job
from nblaunch.client.sweeps import Sweep
from nblaunch.spec.spec import DEFAULT_GRACE
from nblaunch.store import abandoned, disk
from nblaunch.store.folder import RunFolder, all_runs, home
from nblaunch.store.group import GroupFolder
from nblaunch.store.liveness import end_leftovers
from nblaunch.store.records import ENDED
from nblaunch.system import locks
from nblaunch.system.blobs import BlobStore
from nblaunch.system.disk_errors import explain, explained


@dataclass
class CleanReport:
    deleted: int = 0
    kept: int = 0
    freed: int = 0  # bytes
    notes: list[str] = field(default_factory=list)  # why a folder that looks unused was kept
    errors: list[str] = field(default_factory=list)


def clean(names: Sequence[str] = (), all: bool = False, older_than: float = 0) -> CleanReport:
    """Cleans the named jobs, or else this folder's (or `all`) and the folders that hold no job."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a full disk may have no room for the lock's file
            stack.enter_context(locks.acquire(home() / "clean.lock"))
        candidates = _named(names) if names else _listed(all)
        cleaner = _Cleaner(time.time() - older_than, by_name=bool(names))
        for each in candidates:
            if isinstance(each, Job):
                cleaner.clean_job(each)
            elif isinstance(each, Sweep):
                cleaner.clean_sweep(each)
            else:
                cleaner.clean_folder(each)
        store = BlobStore.in_home(home())
        with explained(f"delete the unused data in {store.path}"):
            cleaner.report.freed += store.free_unused()
    return cleaner.report


def _without_job() -> list[RunFolder]:
    return list(filter(abandoned.holds_no_job, all_runs()))


def _listed(all: bool) -> list[Job | Sweep | RunFolder]:
    jobs = listing.jobs(all)
    return [*jobs, *jobs.sweeps, *_without_job()]


def _named(names: Sequence[str]) -> list[Job | Sweep | RunFolder]:
    """A sweep comes after its points."""
    folders = {run.path.name: run for run in _without_job()}
    found = [folders.get(name) or listing.attach(name) for name in names]
    points = (job for each in found if isinstance(each, Sweep) for job in each)
    return list(dict.fromkeys([*points, *found]))


class _Cleaner:
    def __init__(self, ended_by: float, by_name: bool) -> None:
        """What may still be needed is kept, unless the user has asked for it `by_name`."""
        self.report = CleanReport()
        self._ended_by, self._by_name = ended_by, by_name
        groups = (job for job in Job.living() if job.spec.is_group)
        self._group_of = {cell.run: job for job in groups for cell in GroupFolder(job.run).cells()}

    def clean_job(self, job: Job) -> None:
        status = job.status()
        if status.state not in ENDED or (status.ended or 0) > self._ended_by:
            self.report.kept += 1
        elif group := self._group_of.get(job.run):
            # Each new cell reads from the earlier ones which values their functions need.
            self._keep(job.run, f"it is a cell of group {group.name}, which is still running")
        elif status.state == "lost" and status.slurm_job and not self._by_name:
            self._keep(job.run, f"Slurm job {status.slurm_job} may still use it", ask=True)
        else:
            self._delete(job.run, job.delete)

    def clean_sweep(self, sweep: Sweep) -> None:
        """Its own folder goes with its last point, and is not counted as a run folder."""
        status, folder = sweep.status(), RunFolder(sweep.dir)
        is_old = status.state in ENDED and (status.ended or 0) <= self._ended_by
        if is_old and not any(os.path.lexists(job.dir) for job in sweep):
            size = disk.freed_by_deleting(folder)
            try:
                shutil.rmtree(folder.path)
                self.report.freed += size
            except FileNotFoundError:
                pass
            except OSError as error:
                self.report.errors.append(f"Cannot delete {folder.path}: {explain(error)}")

    def clean_folder(self, run: RunFolder) -> None:
        """For one that holds no job."""
        is_locked = locks.is_held(run.lock_file)
        if abandoned.last_change(run) > self._ended_by and not is_locked:
            self.report.kept += 1
        elif (reason := abandoned.why_in_use(run)) and (is_locked or not self._by_name):
            self._keep(run, reason, ask=not is_locked)
        elif abandoned.holds_no_job(run):  # its launch may have finished meanwhile
            self._delete(run, partial(_delete_folder, run))

    def _keep(self, run: RunFolder, reason: str, ask: bool = False) -> None:
        how = f" `nblaunch clean {run.path.name}` deletes it all the same." if ask else ""
        self.report.kept += 1
        self.report.notes.append(f"Kept {run.path.name}: {reason}.{how}")

    def _delete(self, run: RunFolder, delete: Callable[[], None]) -> None:
        size = disk.freed_by_deleting(run)
        try:
            delete()
        except OSError as error:
            if os.path.lexists(run.path) and not isinstance(error, FileNotFoundError):
                self.report.kept += 1
                self.report.errors.append(f"Cannot delete {run.path}: {explain(error)}")
        else:
            self.report.deleted += 1
            self.report.freed += size


def _delete_folder(run: RunFolder) -> None:
    end_leftovers(run, DEFAULT_GRACE)
    shutil.rmtree(run.path)
