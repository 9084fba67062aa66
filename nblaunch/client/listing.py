"""Finds jobs again."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from nblaunch.client.job import Job
from nblaunch.client.viewer import Viewable
from nblaunch.errors import LaunchError
from nblaunch.spec.options import nearest
from nblaunch.store.folder import RunFolder, all_runs, home
from nblaunch.system.cwd import current_folder
from nblaunch.system.disk_errors import explained


class JobList(list[Job], Viewable):
    """Jobs, newest first. In a notebook it is a live table."""

    def __init__(self, folder: str | None, known: Iterable[Job] = ()) -> None:
        self.folder = folder
        self.unreadable: list[str] = []  # why each run folder that is not listed cannot be opened
        self._all: dict[RunFolder, Job] = {}
        opened = {job.run: job for job in known}
        with explained(f"list the jobs in {home()}"):
            runs = all_runs()
        for run in runs:
            try:
                self._all[run] = opened.get(run) or Job(run)
            except LaunchError as error:
                if os.path.exists(run.manifest_file):
                    self.unreadable.append(str(error))
        here = (job for job in self._all.values() if folder in (None, job.spec.folder))
        super().__init__(sorted(here, key=lambda job: job.manifest.created, reverse=True))

    def refreshed(self) -> JobList:
        return JobList(self.folder, self._all.values())


def jobs(all: bool = False) -> JobList:
    """The jobs that were launched from this folder, or with `all=True` from any. Newest first."""
    return JobList(None if all else current_folder())


def attach(name_or_id: str) -> Job:
    """The job with this id, or the newest with this name, this folder's before any other's."""
    wanted = str(name_or_id)
    run = RunFolder(home() / "runs" / wanted)
    if wanted.replace("-", "").isalnum() and os.path.isdir(run.path):
        return Job(run)
    known = jobs(all=True)
    with contextlib.suppress(LaunchError):  # a folder that has been deleted has no jobs of its own
        here = current_folder()
        known.sort(key=lambda job: job.spec.folder != here)
    if named := [job for job in known if job.name == wanted]:
        return named[0]
    partly = [job for job in known if job.id.startswith(wanted) or job.id.endswith(wanted)]
    if len(partly) == 1 and len(wanted) >= 4:
        return partly[0]
    near = nearest(wanted, (job.name for job in known))
    listing = "nblaunch.jobs(all=True) or `nblaunch ls --all` lists them."
    hint = f"Did you mean {near!r}?" if near else listing
    raise LaunchError(f"No job has the name or id {wanted!r}. {hint}")
