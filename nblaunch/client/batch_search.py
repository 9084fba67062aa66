"""`--batch-size auto`: finds the largest that fits, first by estimates and then by trials."""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil

from nblaunch.client import viewer
from nblaunch.client.estimating import EstimateCancelled
from nblaunch.client.known_estimates import known_or_new, make_estimate, remember, settings_key
from nblaunch.client.provenance import code_digest
from nblaunch.client.submission import Submission
from nblaunch.client.trials import NOT_REACHED, TrialResult, run_trial
from nblaunch.errors import LaunchError, OptionError
from nblaunch.planning import batch_sizes as sizing
from nblaunch.planning.batch_sizes import FIRST, LARGEST, MARGIN, at_most, with_batch_size
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.options import Options
from nblaunch.spec.sizes import format_size
from nblaunch.store.batch_search import BatchSearch, Measurement, Source, load_search, save_search

_ESTIMATE_GROWTH, _TRIAL_GROWTH = 16, 4  # a trial takes real memory
_MOST_ESTIMATES = 4  # before the trials
_NEAR = 1.25  # an estimate within this factor of the expected size is a good enough start
_HOPELESS = 1.5  # times the limit: an estimate that no trial needs to confirm
_BUSY_GPU = 0.2  # the share of its memory above which other programs must be using it
_OUT_OF_MEMORY = ("gpu-oom", "host-oom", "host-oom-kill")
_SAVES_MEMORY = "Shorter sequences, activation checkpointing, bf16 and FSDP all save memory."
_NO_GROWTH = f"{NOT_REACHED} Its steps are the same with every batch size. Give a number."


def search_if_auto(submission: Submission, options: Options) -> BatchSearch | None:
    """Finds the batch size if the options leave that to nblaunch, and shows how it goes."""
    if not options.auto_batch_size:
        return None
    with viewer.current.searching() as report:
        return find_batch_size(submission, options, report)


def find_batch_size(
    submission: Submission,
    options: Options,
    report: viewer.OnProgress,
    cancel: threading.Event | None = None,
) -> BatchSearch:
    """Blocks, unless the answer is remembered. It raises LaunchError if there is no answer."""
    batch = options.global_batch_size, options.grad_accum
    search = _Search(submission, options, report, cancel or threading.Event())
    key = settings_key(submission, options, batch, code_digest(submission))
    if saved := load_search(key):
        return replace(saved, remembered=True)
    found = search.by_trials()
    if search.is_repeatable:
        with contextlib.suppress(OSError):  # the next launch searches again
            save_search(key, found)
    return found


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
    options = replace(options, estimate=True)
    return _Search(submission, options, lambda _: None, cancel).by_estimates()


class _Search:
    def __init__(
        self,
        submission: Submission,
        options: Options,
        report: viewer.OnProgress,
        cancel: threading.Event,
    ) -> None:
        plan = submission.plan(options)
        own = [
            problem for problem in plan.errors if problem.option in ("batch_size", "device_memory")
        ]
        if errors := own if options.no_check or options.estimate else plan.errors:
            raise OptionError("\n".join(problem.message for problem in errors))
        self._submission, self._options, self._report, self._cancel = (
            submission,
            options,
            report,
            cancel,
        )
        self._nproc, self._is_local = plan.nproc or 1, not (options.hosts or options.slurm)
        self._on_cpu = self._is_local and plan.device == "cpu" and not options.estimate
        self._sizes = sizing.allowed_sizes(plan.global_batch_size, plan.dp)
        self._estimates: dict[int, Estimate] = {}
        self._slowest = {"estimate": 0.0, "trial": 0.0}  # seconds, of those that had a result
        self._found = BatchSearch(
            global_batch_size=plan.global_batch_size, device_memory=options.device_memory
        )
        self.is_repeatable = True  # false if what else runs on the machine has shaped the answer

    def by_trials(self) -> BatchSearch:
        if self._on_cpu:
            self._keep_within_ram()
        size: int | None = self._start_from_estimates()
        slope = sizing.slope_of(self._found.made_by("estimate"))
        while size:
            self._try(size)
            size = sizing.next_size(self._sizes, self._usable("trial"), _TRIAL_GROWTH, slope)
        trials = self._usable("trial")
        if not (answer := sizing.largest_that_fits(trials)):
            raise self._nothing_fits(trials[-1])
        if answer == LARGEST:
            self._note(f"No batch size above {LARGEST:,} is tried.")
        return replace(self._found, batch_size=answer, activity="")

    def by_estimates(self) -> tuple[int, Estimate]:
        size: int | None = at_most(self._sizes, FIRST)
        while size:
            self._estimate(size)
            size = sizing.next_size(self._sizes, self._usable("estimate"), _ESTIMATE_GROWTH)
        answer = sizing.largest_that_fits(self._usable("estimate"))
        size = answer or min(self._estimates)
        estimate = self._estimates[size]
        fitting = f"Batch size {answer:,} is the largest that" if answer else "No batch size"
        note = f"{fitting} leaves {MARGIN:.0%} of the memory free, by estimates alone."
        return size, replace(estimate, notes=(note, *self._found.notes, *estimate.notes))

    def _start_from_estimates(self) -> int:
        """The size for the first trial."""
        size: int | None = at_most(self._sizes, FIRST)
        for _ in range(_MOST_ESTIMATES):
            try:
                self._estimate(size or 1)
            except (EstimateCancelled, _NotReached):
                raise
            except LaunchError as error:
                self._note(f"There is no estimate, so trials alone find the batch size. {error}")
                return at_most(self._sizes, FIRST)
            made = self._usable("estimate")
            size = sizing.next_size(self._sizes, made, _ESTIMATE_GROWTH)
            if not size or any(1 / _NEAR < size / each.batch_size < _NEAR for each in made):
                break
        best, last = sizing.largest_that_fits(made), self._found.measurements[-1]
        if (
            last.batch_size == 1
            and (last.peak_bytes or 0) > _HOPELESS * (last.limit_bytes or 0) > 0
        ):
            raise self._nothing_fits(last)
        expected = sizing.expected_size(made, _TRIAL_GROWTH) if size else best
        return at_most(self._sizes, expected if not last.problem else best)

    def _estimate(self, size: int) -> None:
        """Only the first one raises. A later one may fail for its size, as with too little data."""
        self._update(activity=f"Estimating batch size {size:,}")
        options, began = with_batch_size(self._options, size), time.monotonic()
        options = options.updated({"time_limit": self._timeout("estimate") or options.time_limit})
        if self._on_cpu:  # or a large --device-memory would stand for a GPU elsewhere
            options = options.updated({"devices": "cpu"})
        try:
            estimate = known_or_new(self._submission, options, self._cancel)
        except LaunchError as error:
            if not self._estimates or self._cancel.is_set():
                raise
            self._add(Measurement(batch_size=size, source="estimate", problem=_first_line(error)))
            return
        if not (memory := self._found.device_memory or estimate.device_memory):
            raise OptionError("The memory of a device is not known. Give --device-memory.")
        self._estimates[size] = estimate
        self._slowest["estimate"] = max(self._slowest["estimate"], time.monotonic() - began)
        allowance = 0 if estimate.device == "cpu" else estimate.allowance_bytes
        self._add(
            Measurement(
                batch_size=size,
                source="estimate",
                peak_bytes=estimate.peak_bytes,
                limit_bytes=_limit(memory, allowance),
                seen_batch_size=estimate.batch_size,
                flops_per_step=estimate.flops_per_step,
            )
        )

    def _try(self, size: int) -> None:
        self._update(activity=f"Trying batch size {size:,} in a short job")
        timeout = self._timeout("trial")
        result = run_trial(self._submission, self._options, size, timeout, self._cancel)
        self._slowest["trial"] = max(self._slowest["trial"], result.seconds)
        measured = self._measurement(size, result)
        has_trained = any(each.peak_bytes for each in self._found.made_by("trial"))
        self._add(measured)
        if measured.problem and not (measured.out_of_memory or has_trained):
            if size <= FIRST:
                cause = result.failure or "The program has ended without a training step."
                raise LaunchError(
                    f"The trial of batch size {size} failed, so no job was launched.\n{cause}"
                )
            self._try(at_most(self._sizes, FIRST))  # to see whether the size is at fault

    def _measurement(self, size: int, result: TrialResult) -> Measurement:
        trial = Measurement(batch_size=size, source="trial")
        if failure := result.failure:
            if failure.kind in _OUT_OF_MEMORY:
                return replace(trial, problem="out of memory", out_of_memory=True)
            timed_out = failure.kind == "time-limit"
            return replace(
                trial, problem="did not end" if timed_out else _first_line(failure.message)
            )
        if not any(rank.steps for rank in result.ranks):
            return replace(trial, problem="made no step")
        sizes = (self._found.device_memory, *(rank.device_memory for rank in result.ranks))
        if not (memory := min(filter(None, sizes), default=0)):
            raise OptionError(sizing.NEEDS_BUDGET)
        fullest = max(result.ranks, key=lambda rank: rank.peak_bytes + rank.other_bytes)
        if not fullest.peak_bytes:
            raise LaunchError("The program has put no tensor on its GPU. Give a batch size.")
        self._update(device_memory=memory)
        if fullest.other_bytes > _BUSY_GPU * memory and self.is_repeatable:
            self._note_for_this_launch(
                f"{format_size(fullest.other_bytes)} of a GPU was in other use."
            )
        limit = _limit(memory, fullest.other_bytes)
        return replace(
            trial,
            peak_bytes=fullest.peak_bytes,
            limit_bytes=limit,
            seen_batch_size=result.seen_batch_size,
        )

    def _add(self, measured: Measurement) -> None:
        self._update(measurements=(*self._found.measurements, measured))
        same = self._found.made_by(measured.source)
        largest = sizing.largest_effective(same, bool(self._found.global_batch_size))
        if largest == 0:
            raise _NotReached(_NO_GROWTH)
        if largest and largest < self._sizes[-1]:
            self._sizes = self._sizes[: self._sizes.index(at_most(self._sizes, largest)) + 1]
            self._note(f"The program's batches stop growing at {largest:,} samples for a rank.")

    def _usable(self, source: Source) -> Sequence[Measurement]:
        """Those of the sizes that are still allowed."""
        return [m for m in self._found.made_by(source) if m.batch_size <= self._sizes[-1]]

    def _timeout(self, source: Source) -> float | None:
        """A loop over a loader that has too few samples for one batch may never end."""
        return 30 + 20 * slowest if (slowest := self._slowest[source]) else None

    def _keep_within_ram(self) -> None:
        """Half of what is free, since the last trial is of a size that is too large."""
        ram = psutil.virtual_memory().available // (2 * self._nproc)
        if ram < (self._found.device_memory or 0):
            self._update(device_memory=ram)
            self._note_for_this_launch(f"The free RAM limits the budget to {format_size(ram)}.")

    def _nothing_fits(self, smallest: Measurement) -> LaunchError:
        cause = f"its {smallest.source} ended with: {smallest.problem}"
        if smallest.peak_bytes is not None:
            peak, limit = format_size(smallest.peak_bytes), format_size(smallest.limit_bytes or 0)
            cause = f"by its {smallest.source} the tensors take {peak}, and may take {limit}"
        return LaunchError(
            f"Not even batch size {smallest.batch_size} fits: {cause}. {_SAVES_MEMORY}"
        )

    def _note_for_this_launch(self, text: str) -> None:
        self.is_repeatable = False
        self._note(f"{text} The answer is not remembered.")

    def _note(self, text: str) -> None:
        self._update(notes=(*self._found.notes, text))

    def _update(self, **changes: Any) -> None:
        self._found = replace(self._found, **changes)
        self._report(self._found)


class _NotReached(OptionError):
    """The batch size has no effect on the program."""


def _limit(memory: int, not_tensors: int) -> int:
    return max(round(memory * (1 - MARGIN)) - not_tensors, 0)


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:200]
