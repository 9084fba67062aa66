"""Finds jobs again."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from nblaunch.client.job import Job
from nblaunch.client.lookup import find_by_name
from nblaunch.client.sweeps import Sweep
from nblaunch.client.viewer import Viewable
from nblaunch.errors import LaunchError
from nblaunch.store.folder import RunFolder, all_runs, home
from nblaunch.store.sweep import stored_sweeps
from nblaunch.system.cwd import current_folder
from nblaunch.system.disk_errors import explained


class JobList(list[Job], Viewable):
    """Jobs, newest first. In a notebook it is a live table.

    The points of sweeps are among them. `sweeps` has the sweeps themselves, newest first, and a
    point's `manifest.sweep` is the id of one. `top_level()` has each sweep in place of its points.
    """

    def __init__(
        self, folder: str | None, known: Iterable[Job] = (), known_sweeps: Iterable[Sweep] = ()
    ) -> None:
        self.folder = folder
        self.unreadable: list[str] = []  # why each run folder that is not listed cannot be opened
        self._all: dict[RunFolder, Job] = {}
        opened = {job.run: job for job in known}
        with explained(f"list the jobs in {home()}"):
            stored, runs = stored_sweeps(), all_runs()
        for run in runs:
            try:
                self._all[run] = opened.get(run) or Job(run)
            except LaunchError as error:
                if os.path.exists(run.manifest_file):
                    self.unreadable.append(str(error))
        here = (job for job in self._all.values() if folder in (None, job.spec.folder))
        super().__init__(sorted(here, key=lambda job: job.manifest.created, reverse=True))
        by_id = {sweep.id: sweep for sweep in known_sweeps}
        self.sweeps = [
            by_id[each.id] if each.id in by_id else Sweep.of(each, self._all)
            for each in stored
            if folder in (None, each.manifest.folder)
        ]

    def refreshed(self) -> JobList:
        return JobList(self.folder, self._all.values(), self.sweeps)

    def top_level(self) -> list[Job | Sweep]:
        """The sweeps, and the jobs that are not their points. Newest first."""
        ids = {sweep.id for sweep in self.sweeps}
        rows: list[Job | Sweep] = [job for job in self if job.manifest.sweep not in ids]
        return sorted([*rows, *self.sweeps], key=lambda row: row.manifest.created, reverse=True)


def jobs(all: bool = False) -> JobList:
    """The jobs that were launched from this folder, or with `all=True` from any. Newest first."""
    return JobList(None if all else current_folder())


def attach(name_or_id: str) -> Job | Any:
    """The job or the sweep with this id, or the newest with this name, this folder's first."""
    found = find_by_name(name_or_id)
    return found if isinstance(found, Job) else Sweep.of(found)
