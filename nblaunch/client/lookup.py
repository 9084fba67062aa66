"""Finds a job or a sweep by its name or its id."""

import contextlib
import os

from nblaunch.client.job import Job
from nblaunch.errors import LaunchError
from nblaunch.spec.options import nearest
from nblaunch.store.folder import RunFolder, all_runs, home
from nblaunch.store.sweep import StoredSweep, stored_sweeps, sweep_folder
from nblaunch.system.cwd import current_folder
from nblaunch.system.disk_errors import explained


def find_by_name(name_or_id: str) -> Job | StoredSweep:
    """The one with this id, or the newest with this name, this folder's before any other's."""
    wanted = str(name_or_id)
    run, folder = RunFolder(home() / "runs" / wanted), sweep_folder(wanted)
    if wanted.replace("-", "").isalnum():
        if os.path.isdir(run.path):
            return Job(run)
        if os.path.isdir(folder.path):
            return StoredSweep(folder)
    with explained(f"list the jobs in {home()}"):
        known: list[Job | StoredSweep] = [*Job.open_all(all_runs()), *stored_sweeps()]
    here = None
    with contextlib.suppress(LaunchError):  # a folder that has been deleted has no jobs of its own
        here = current_folder()
    known.sort(key=lambda each: _precedence(each, here))
    if named := [each for each in known if each.name == wanted]:
        return named[0]
    partly = [each for each in known if each.id.startswith(wanted) or each.id.endswith(wanted)]
    if len(partly) == 1 and len(wanted) >= 4:
        return partly[0]
    near = nearest(wanted, (each.name for each in known))
    listing = "nblaunch.jobs(all=True) or `nblaunch ls --all` lists them."
    hint = f"Did you mean {near!r}?" if near else listing
    raise LaunchError(f"No job has the name or id {wanted!r}. {hint}")


def jobs_named(name_or_id: str) -> list[Job]:
    """The one job, or the points of a sweep."""
    found = find_by_name(name_or_id)
    if isinstance(found, Job):
        return [found]
    return list(Job.open_all(found.folder.run_of(point.id) for point in found.points()))


def _precedence(each: Job | StoredSweep, here: str | None) -> tuple[bool, bool, float]:
    """A sweep that is only named after its target does not hide that target's own jobs."""
    if isinstance(each, Job):
        return False, each.spec.folder != here, -each.manifest.created
    return not each.manifest.is_named, each.manifest.folder != here, -each.manifest.created
