"""A trial: a real job of a few steps, which shows whether a batch size fits and leaves nothing."""

import contextlib
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from nblaunch.client import viewer
from nblaunch.client.estimating import EstimateCancelled
from nblaunch.client.search_state import NotReached
from nblaunch.client.submission import Submission
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.diagnosis.unapplied import unapplied
from nblaunch.errors import Failure, LaunchError, OptionError
from nblaunch.rank.trial import STEPS
from nblaunch.spec import variables
from nblaunch.spec.options import Options
from nblaunch.spec.spec import working_folder
from nblaunch.store.events import TrialEnded
from nblaunch.store.job import StoredJob


@dataclass(frozen=True)
class TrialResult:
    """A trial that has neither ranks nor a failure has ended before it imported torch."""

    ranks: tuple[TrialEnded, ...] = ()
    failure: Failure | None = None
    seen_batch_size: int | None = None
    seconds: float = 0.0  # from the end of its wait in a queue


def run_trial(submission: Submission, options: Options, cancel: threading.Event) -> TrialResult:
    """Blocks. It raises NotReached if the batch size has not reached the program."""
    output = Path("nblaunch-output", f"trial-{os.urandom(4).hex()}")
    changes = {
        "name": f"trial of batch size {options.batch_size}",
        "env": {variables.TRIAL: "1"},
        "output_dir": output,
        **dict.fromkeys(("resume", "max_restarts", "debug_rank", "wait")),
    }
    try:
        job = StoredJob(*submission.unrelated().submit(options.updated(changes)))
    except OptionError as error:  # at this size, as when --tokens leaves too few steps
        return TrialResult(failure=Failure("plan", str(error)))
    try:
        viewer.wait_with_views(lambda: job.ended or cancel.is_set() or _has_reported(job))
        if cancel.is_set():
            raise EstimateCancelled("The search for a batch size was cancelled.")
        return _result(job)
    finally:
        job.delete()
        folder = Path(working_folder(job.spec), output)
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # other jobs have their output in it
            folder.parent.rmdir()


def _has_reported(job: StoredJob) -> bool:
    """Whether every rank has made its steps. One that reports fewer has ended, or failed."""
    reports = job.ranks().last(TrialEnded).values()
    return sum(report.steps >= STEPS for report in reports) >= (job.plan.world_size or 1)


def _result(job: StoredJob) -> TrialResult:
    ranks, status = job.ranks(), job.status()
    if status.state in ("stopped", "lost"):
        raise LaunchError(f"The {job.name} was {status.state}, so no job was launched.")
    if job.failure:
        return TrialResult(failure=job.failure)
    observed, reports = TrainingReports(job.run, ranks).observed(), ranks.last(TrialEnded)
    missed = unapplied(job.spec.options, [job.plan], ranks, observed)
    if "batch_size" in missed and any(report.steps for report in reports.values()):
        raise NotReached(missed["batch_size"])
    seconds = max((each.time for each in reports.values()), default=0) - (status.started or 0)
    return TrialResult(tuple(reports.values()), None, observed.batch_size, max(seconds, 0))
