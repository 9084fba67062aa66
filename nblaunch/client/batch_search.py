"""`--batch-size auto`: starts from estimates, confirms by trials, and remembers the answer."""

import contextlib
import threading
from dataclasses import replace

import psutil

from nblaunch.client import viewer
from nblaunch.client.known_estimates import settings_key
from nblaunch.client.provenance import code_digest
from nblaunch.client.search_by_estimates import size_for_first_trial
from nblaunch.client.search_state import SearchState, first_line, nothing_fits
from nblaunch.client.submission import Submission
from nblaunch.client.trials import TrialResult, run_trial
from nblaunch.errors import Failure, LaunchError, OptionError
from nblaunch.planning import batch_sizes
from nblaunch.planning.batch_sizes import FIRST, LARGEST, TRIAL_GROWTH
from nblaunch.planning.estimate_plan import asks_for_gpus
from nblaunch.spec.options import Options
from nblaunch.spec.sizes import format_size
from nblaunch.store.batch_search import SEARCHES, BatchSearch, Measurement

_BUSY_GPU = 0.2  # the share of its memory above which other programs must be using it
_OUT_OF_MEMORY = "out of memory"
_PROBLEMS = {  # by the kind of failure
    **dict.fromkeys(("gpu-oom", "host-oom", "host-oom-kill"), _OUT_OF_MEMORY),
    "time-limit": "did not end",
}


def search_if_auto(submission: Submission, options: Options) -> BatchSearch | None:
    """Finds the batch size if the options leave that to nblaunch, and shows how it goes."""
    if not options.auto_batch_size:
        return None
    with viewer.current.searching() as report:
        return find_batch_size(submission, options, report, threading.Event())


def find_batch_size(
    submission: Submission, options: Options, report: viewer.OnProgress, cancel: threading.Event
) -> BatchSearch:
    """Blocks, unless the answer is remembered. It raises LaunchError if there is no answer."""
    search = SearchState(submission, options, report, cancel)
    batch = options.global_batch_size, options.grad_accum
    key = settings_key(submission, options, batch, code_digest(submission))
    if (saved := SEARCHES.load(key)).batch_size:
        return replace(saved, remembered=True)
    if search.plan.device == "cpu" and not (options.hosts or options.slurm):
        _keep_to_this_cpu(search)
    size: int | None = size_for_first_trial(search)
    slope = batch_sizes.slope_of(search.found.made_by("estimate"))
    while size:
        _try(search, size)
        size = batch_sizes.next_size(search.sizes, search.measured("trial"), TRIAL_GROWTH, slope)
    if not (answer := batch_sizes.largest_that_fits(search.measured("trial"))):
        raise nothing_fits(min(search.measured("trial"), key=lambda trial: trial.batch_size))
    if answer == LARGEST:
        search.note(f"No batch size above {LARGEST:,} is tried.")
    found = replace(search.found.ended(), batch_size=answer)
    if found.is_repeatable:
        with contextlib.suppress(OSError):  # the next launch searches again
            SEARCHES.save(key, found)
    return found


def _keep_to_this_cpu(search: SearchState) -> None:
    """The budget is at most half of the free RAM, as the last trial is of a size that is over."""
    if asks_for_gpus(search.options):  # as the estimates would take it
        search.options = search.options.updated({"devices": "cpu"})
    ram = psutil.virtual_memory().available // (2 * (search.plan.nproc or 1))
    if ram < (search.found.device_memory or 0):
        search.update(device_memory=ram)
        _note_for_this_launch(search, f"The free RAM limits the budget to {format_size(ram)}.")


def _try(search: SearchState, size: int) -> None:
    search.update(activity=f"Trying batch size {size:,} in a short job")
    result = run_trial(search.submission, search.options_at(size, "trial"), search.cancel)
    has_trained = any(trial.peak_bytes for trial in search.found.made_by("trial"))
    search.add(measured := _measurement(search, size, result), result.seconds)
    if measured.problem not in ("", _OUT_OF_MEMORY) and not has_trained:
        if size <= FIRST:
            cause = result.failure or "The program has ended without a training step."
            raise LaunchError(f"The trial of batch size {size} failed, so no job starts.\n{cause}")
        _try(search, search.first_size)  # to see whether the size is at fault


def _measurement(search: SearchState, size: int, result: TrialResult) -> Measurement:
    trial = Measurement(batch_size=size, source="trial", seen_batch_size=result.seen_batch_size)
    if result.failure or not any(rank.steps for rank in result.ranks):
        return replace(trial, problem=_problem(result.failure))
    sizes = (search.found.device_memory, *(rank.device_memory for rank in result.ranks))
    if not (memory := min(filter(None, sizes), default=0)):
        raise OptionError(batch_sizes.NEEDS_BUDGET)
    fullest = max(result.ranks, key=lambda rank: rank.peak_bytes + rank.other_bytes)
    if not fullest.peak_bytes:
        raise LaunchError("The program has put no tensor on its GPU. Give a batch size.")
    search.update(device_memory=memory)
    if fullest.other_bytes > _BUSY_GPU * memory:
        _note_for_this_launch(search, "Other programs hold much of a GPU.")
    if fullest.steps < 2:
        _note_for_this_launch(search, "A trial had only one step, and a second needs more memory.")
    limit = batch_sizes.limit_for_tensors(memory, fullest.other_bytes)
    return replace(trial, peak_bytes=fullest.peak_bytes, limit_bytes=limit)


def _problem(failure: Failure | None) -> str:
    return _PROBLEMS.get(failure.kind, first_line(failure.message)) if failure else "made no step"


def _note_for_this_launch(search: SearchState, text: str) -> None:
    if search.found.is_repeatable:
        search.update(is_repeatable=False)
        search.note(f"{text} The answer is not remembered.")
