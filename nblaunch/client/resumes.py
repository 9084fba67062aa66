"""Finds the job that saved the checkpoint which a job resumed from."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from nblaunch.store.events import OutputFolder, RankProcess, Restored
from nblaunch.store.folder import RunFolder, all_runs
from nblaunch.store.job import J, StoredJob
from nblaunch.store.liveness import HEARTBEAT_TIMEOUT
from nblaunch.store.steps import first_step, step_at
from nblaunch.system.files import stat_of

# Where `cfg.save` puts a checkpoint: below the job's id, and the number of its launcher call.
_SAVED_BY_CONFIG = re.compile(r"/checkpoints/(\d{8}-\d{6}-[0-9a-f]{6})(?:-(\d+))?/step-\d+[^/]*$")
_CLOCK_ERROR = 0.05  # seconds; a file's time comes from a coarser clock


@dataclass(frozen=True)
class Resume(Generic[J]):
    step: int  # of the checkpoint
    writer: J | None = None
    why_not: str = ""  # why there is no writer, as the end of a sentence
    done: int = 0  # the writer's steps of the optimizer when it saved, if they were observed


def first_restore(job: StoredJob) -> tuple[RankProcess, Restored] | None:
    """Of the first attempt that restored anything, the event that says the most."""
    events = list(job.ranks().every(Restored))
    if not events:
        return None
    first = min((process for process, _ in events), key=lambda process: process.time)
    same = (e for e in events if (e[0].launch, e[0].attempt) == (first.launch, first.attempt))
    return min(same, key=lambda event: (not event[1].files, event[0].rank))


def find_resume(job: J) -> Resume[J] | None:
    """None if the job has restored nothing, or only a checkpoint of its own."""
    if not (found := first_restore(job)):
        return None
    process, restored = found
    step, files = restored.step, restored.files or _files_left(job, restored)
    if named := next(filter(None, map(_SAVED_BY_CONFIG.search, files)), None):
        writer = next(type(job).open_all([RunFolder(job.dir.with_name(named[1]))]), None)
        if not writer:
            return Resume(step, why_not=f"job {named[1]}, which saved it, has been deleted")
        writers = [(writer, int(named[2] or 0))]
    else:
        writers = _writers(job, step, files)
    if len(writers) != 1:
        if process.attempt and not job.spec.options.resume:
            return None
        unknown = "no job that is still listed is known to have saved it"
        return Resume(step, why_not="several jobs may have saved it" if writers else unknown)
    writer, launch = writers[0]
    if writer.run == job.run:
        return None
    saved = max(files.values())
    if _follows_a_call(writer, launch) or _follows_a_call(job, process.launch):
        return Resume(step, why_not="the steps of a script's earlier launcher call come between")
    if _has_gone_back(writer, launch, step, saved):
        return Resume(step, why_not=f"job {writer.id}, which saved it, then began those steps anew")
    position = _position(writer, saved) if named else None
    return Resume(step, writer, done=position[1] if position else 0)


def _files_left(job: StoredJob, restored: Restored) -> dict[str, float]:
    """For an event that names no files: the checkpoint, if the output folder still has it."""
    folder, step = Path(job.output_dir or job.plan.cwd), restored.step
    by_config = folder.glob(f"checkpoints/*/step-{step}/nblaunch.json")
    states = [*by_config, folder / f"checkpoint-{step}" / "trainer_state.json"]
    times = [(stat_of(state).st_mtime, str(state.parent)) for state in states]
    newest = max((each for each in times if 0 < each[0] <= restored.time), default=None)
    return {newest[1]: newest[0]} if newest else {}


def _writers(job: J, step: int, files: dict[str, float]) -> list[tuple[J, int]]:
    """The jobs, each with a launcher call, that were at this step when a file was saved."""
    if not files:
        return []
    runs = {run: _lifetime(run) for run in all_runs()}
    alive = {run: [f for f in files if a <= files[f] <= b] for run, (a, b) in runs.items()}
    found, explained = [], set()
    for other in type(job).open_all(run for run, names in alive.items() if names):
        own = [name for name in alive[other.run] if _may_have_saved(other, name, job)]
        explained.update(own)
        launches = {_call_at(other, step, files[name]) for name in own}
        found += [(other, launch) for launch in launches if launch is not None]
    # A newer file of an unknown job may be the one that was loaded.
    return found if max(files, key=files.__getitem__) in explained else []


def _lifetime(run: RunFolder) -> tuple[float, float]:
    if not (status := run.status()) or not status.started:
        return math.inf, math.inf
    heartbeat = stat_of(run.lock_file).st_mtime  # a lost job has no recorded end
    return status.started - 1, status.ended or heartbeat + HEARTBEAT_TIMEOUT


def _may_have_saved(writer: StoredJob, file: str, reader: StoredJob) -> bool:
    folders = [event.path for _, event in writer.ranks().every(OutputFolder)]
    if any(Path(file).is_relative_to(f) for f in (*folders, writer.plan.output_dir) if f):
        return True
    if folders or writer.spec.options.output_dir or not writer.run.hook_files():
        return False
    return (writer.plan.cwd, writer.plan.entry) == (reader.plan.cwd, reader.plan.entry)


def _call_at(job: StoredJob, step: int, saved: float) -> int | None:
    """The launcher call, if it had done just so many steps at that time."""
    if not _step_files(job):  # with no hooks, the job's folder and its lifetime have to do
        return 0 if len(job.run.launcher_calls()) < 2 else None
    error = 1.0 if saved.is_integer() else _CLOCK_ERROR  # some file systems keep whole seconds
    before, after = _position(job, saved), _position(job, saved + error)
    return after[0] if after and (before[1] if before else 0) <= step <= after[1] else None


def _position(job: StoredJob, time: float) -> tuple[int, int] | None:
    """The launcher call and the optimizer's step that the job had come to at that time."""
    steps = [(step, launch) for launch, file in _step_files(job) if (step := step_at(file, time))]
    latest = max(steps, key=lambda each: each[0].time, default=None)
    return latest and (latest[1], latest[0].step)


def _step_files(job: StoredJob, only: int | None = None) -> list[tuple[int, Path]]:
    files = (file for file in job.run.hook_files() if file[0] == "steps")
    return [(file[1], job.run.hook_metrics(*file)) for file in files if only in (None, file[1])]


def _follows_a_call(job: StoredJob, launch: int) -> bool:
    """Whether an earlier launcher call has trained, so that this one's steps are shifted."""
    return any(file[1] < launch for file in job.run.hook_files())


def _has_gone_back(job: StoredJob, launch: int, step: int, saved: float) -> bool:
    """Whether a later attempt has replaced points that came before the checkpoint."""
    firsts = (first_step(file) for _, file in _step_files(job, launch))
    return any(first and first.time > saved and first.step <= step for first in firsts)
