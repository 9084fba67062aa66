"""Looks for the largest batch size that fits by estimates, which take no real memory."""

import threading
import time
from dataclasses import replace

from nblaunch.client.known_estimates import known_estimate, make_estimate, remember
from nblaunch.client.provenance import code_digest
from nblaunch.client.search_state import NotReached, SearchState, first_line, nothing_fits
from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError, OptionError
from nblaunch.planning import batch_sizes
from nblaunch.planning.batch_sizes import MARGIN, TRIAL_GROWTH, at_most, largest_that_fits
from nblaunch.spec.estimate import Estimate, allowance
from nblaunch.spec.options import Options
from nblaunch.store.batch_search import Measurement

_GROWTH = 16
_MOST_BEFORE_TRIALS = 4
_HOPELESS = 1.5  # times the limit: an estimate that no trial needs to confirm


def estimate_for(
    submission: Submission, options: Options, cancel: threading.Event | None = None
) -> Estimate:
    """Makes an estimate, and remembers it. For `auto` it is of the largest batch that fits."""
    options = replace(options, estimate=True, panel=False, dry_run=False)
    cancel = cancel or threading.Event()
    if not options.auto_batch_size:
        return make_estimate(submission, options, cancel)
    code = code_digest(submission)
    _, estimate = largest_by_estimates(submission, options, cancel)
    remember(submission, options, code, estimate)
    return estimate


def largest_by_estimates(
    submission: Submission, options: Options, cancel: threading.Event
) -> tuple[int, Estimate]:
    """The largest batch size that fits, or else the smallest of all, and its estimate."""
    search = SearchState(submission, replace(options, estimate=True), lambda _: None, cancel)
    estimates: dict[int, Estimate] = {}
    size: int | None = search.first_size
    while size:
        if estimate := _measure(search, size):
            estimates[size] = estimate
        size = batch_sizes.next_size(search.sizes, search.measured("estimate"), _GROWTH)
    answer = largest_that_fits(search.measured("estimate"))
    estimate = estimates[size := answer or min(estimates)]
    fitting = f"Batch size {answer:,} is the largest that" if answer else "No batch size"
    note = f"{fitting} leaves {MARGIN:.0%} of the memory free, by estimates alone."
    return size, replace(estimate, notes=(note, *search.found.notes, *estimate.notes))


def size_for_first_trial(search: SearchState) -> int:
    size: int | None = search.first_size
    for _ in range(_MOST_BEFORE_TRIALS):
        try:
            _measure(search, size or 1)
        except LaunchError as error:
            if search.cancel.is_set() or isinstance(error, NotReached):
                raise
            search.note(f"Trials alone find the batch size. {error}")
            return search.first_size
        measured = search.measured("estimate")
        size = batch_sizes.next_size(search.sizes, measured, _GROWTH)
        if not size or size <= largest_that_fits(measured) * TRIAL_GROWTH:  # one trial away
            break
    last = search.found.measurements[-1]
    if last.batch_size == 1 and (last.peak_bytes or 0) > _HOPELESS * (last.limit_bytes or 0):
        raise nothing_fits(last)
    if not size or last.problem:
        return at_most(search.sizes, largest_that_fits(measured))
    return at_most(search.sizes, batch_sizes.expected_size(measured, TRIAL_GROWTH))


def _measure(search: SearchState, size: int) -> Estimate | None:
    """Only the first one raises. A later one may fail for its size, as with too little data."""
    search.update(activity=f"Estimating batch size {size:,}")
    submission, options = search.submission, search.options_at(size, "estimate")
    measured, seconds = Measurement(batch_size=size, source="estimate"), 0.0
    try:
        if not (estimate := known_estimate(submission, options)):
            began = time.monotonic()
            estimate = make_estimate(submission, options, search.cancel)
            seconds = time.monotonic() - began
    except LaunchError as error:
        if search.cancel.is_set() or not search.found.measurements:
            raise
        search.add(replace(measured, problem=first_line(error)))
        return None
    if not (memory := search.found.device_memory or estimate.device_memory):
        raise OptionError("The memory of a device is not known. Give --device-memory.")
    not_tensors = allowance(estimate.device, estimate.world_size, 0)  # the margin has the rest
    measured = replace(
        measured,
        peak_bytes=estimate.peak_bytes,
        limit_bytes=batch_sizes.limit_for_tensors(memory, not_tensors),
        seen_batch_size=estimate.batch_size,
        flops_per_step=estimate.flops_per_step,
    )
    search.add(measured, seconds)
    return estimate
