"""The panel's estimates and its search for a batch size, which run in a thread. No widgets."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from IPython import get_ipython

from nblaunch.client.batch_search import find_batch_size
from nblaunch.client.estimating import EstimateCancelled
from nblaunch.client.known_estimates import (
    KnownEstimate,
    estimate_at,
    known_estimates,
    known_or_new,
)
from nblaunch.client.memory_fixes import fixes_that_fit
from nblaunch.client.provenance import code_digest
from nblaunch.client.search_by_estimates import estimate_for
from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError
from nblaunch.planning.batch_sizes import sizes_around
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, Problem, warning
from nblaunch.spec.sizes import format_size
from nblaunch.store.batch_search import BatchSearch
from nblaunch.views.view import error_text

_UNNOTICED = 0.1  # seconds


@dataclass(frozen=True)
class Work:
    """What the panel is doing for these options, or has last done."""

    options: Options
    cancel: threading.Event
    activity: str = ""  # empty once it has ended
    error: str = ""
    search: BatchSearch | None = None  # the one that a launch is waiting for
    fixes: tuple[Fix, ...] = ()
    has_all_fixes: bool = False


@dataclass(frozen=True)
class MemoryState:
    """All that the panel shows of the memory."""

    known: KnownEstimate | None = None
    unknown_because: str = ""
    work: Work | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def is_busy(self) -> bool:
        return bool(self.work and self.work.activity)

    @property
    def is_launching(self) -> bool:
        return bool(self.work and self.work.activity and self.work.search)

    def explains(self, error: Exception) -> bool:
        """Whether the error is shown with the work that it has ended, or the user asked for it."""
        shown = self.work and self.work.error == error_text(error)
        return bool(shown) or isinstance(error, EstimateCancelled)


class PanelEstimates:
    """It does one thing at a time: new work cancels the old. `on_change` comes from any thread."""

    def __init__(self, submission: Submission, on_change: Callable[[], None]) -> None:
        self._submission, self._on_change = submission, on_change
        self._work: Work | None = None
        self._had_estimate = False
        self._digest, self._digest_due, self._digest_cell = "", 0.0, 0

    def state(self, options: Options, plan: Plan | None) -> MemoryState:
        work = self._work
        estimates = known_estimates(self._submission, options, self._code_digest) if plan else ()
        if work and not work.activity and work.options != options:
            work = None
        known = estimate_at(estimates, plan) if estimates and plan else None
        if not known:
            cause = "The code" if estimates is None else "A setting"
            changed = f"{cause} has changed since the estimate, so the memory is not known."
            return MemoryState(None, changed * (self._had_estimate or estimates is None), work)
        self._had_estimate = True
        own = work if work and work.options == options else None
        return MemoryState(known, "", work, tuple(_problems(known, own)))

    def estimate(self, options: Options) -> Estimate:
        """Blocks. It goes on to the fixes, and to the batch sizes from which the bar follows."""
        with self._working(options, "Estimating") as cancel:
            estimate = estimate_for(self._submission, options, cancel)
            if estimate.fits is False and not options.auto_batch_size:
                self._update(cancel, activity="Estimating other settings")
                fixes: tuple[Fix, ...] = ()
                for fix in fixes_that_fit(self._submission, options, estimate, cancel):
                    self._update(cancel, fixes=(fixes := (*fixes, fix)))
            self._update(cancel, has_all_fixes=True)
            self._estimate_other_sizes(options, estimate, cancel)
            return estimate

    def search(self, options: Options) -> BatchSearch:
        """Blocks, for a launch with `auto`."""
        with self._working(options, "Finding the batch size") as cancel:
            self._update(cancel, search=BatchSearch(activity="Starting"))
            search = find_batch_size(
                self._submission, options, lambda s: self._update(cancel, search=s), cancel
            )
            self._update(cancel, search=None)  # the job's view has it
            return search

    def cancel(self) -> None:
        if self._work:
            self._work.cancel.set()

    def _code_digest(self, submission: Submission) -> str:
        """Not at each key if that would slow down typing, as when the cell uses a large list."""
        cell = getattr(get_ipython(), "execution_count", 0)
        if (began := time.monotonic()) >= self._digest_due or cell != self._digest_cell:
            self._digest, self._digest_cell = "", cell
            with contextlib.suppress(LaunchError):  # a value can no longer be shipped
                self._digest = code_digest(submission)
            cost = time.monotonic() - began
            self._digest_due = began + 20 * cost if cost > _UNNOTICED else 0.0
        return self._digest

    def _estimate_other_sizes(
        self, options: Options, own: Estimate, cancel: threading.Event
    ) -> None:
        plan = self._submission.plan(options)
        if options.auto_batch_size or not (size := plan.batch_size or own.batch_size):
            return
        total = options.global_batch_size
        for other in sizes_around(size, total and plan.dp and total // plan.dp):
            self._update(cancel, activity=f"Estimating batch size {other:,}")
            with contextlib.suppress(LaunchError):  # the bar then follows over a smaller range
                known_or_new(self._submission, options.changed({"batch_size": other}), cancel)
            if cancel.is_set():
                return

    @contextlib.contextmanager
    def _working(self, options: Options, activity: str) -> Iterator[threading.Event]:
        self.cancel()
        cancel, error = threading.Event(), ""
        self._work, self._digest_due = Work(options, cancel, activity), 0.0
        self._on_change()
        try:
            yield cancel
        except Exception as problem:
            error = "" if cancel.is_set() else error_text(problem)
            raise
        finally:
            self._update(cancel, activity="", error=error)

    def _update(self, cancel: threading.Event, **changes: object) -> None:
        """Work that newer work has replaced changes nothing."""
        if (work := self._work) and work.cancel is cancel:
            self._work = replace(work, **changes)  # type: ignore[arg-type]
            self._on_change()


def _problems(known: KnownEstimate, work: Work | None) -> Iterator[Problem]:
    """Only a warning: an estimate is no proof, and may be for another machine."""
    estimate = known.estimate
    if estimate.fits is not False:
        return
    needed, memory = estimate.peak_bytes + estimate.allowance_bytes, estimate.device_memory or 0
    about = "" if known.basis == "measured" else "about "
    rank = "With the allowance, a rank" if estimate.allowance_bytes else "A rank"
    text = f"{rank} needs {about}{format_size(needed)}, and a device has {format_size(memory)}."
    if work and work.fixes:
        advice = "These fit by their own estimates, with the same global batch:"
    elif work and work.has_all_fixes:
        advice = (
            "No fix was found among a smaller batch, FSDP and bf16. More ranks, shorter sequences "
            "or activation checkpointing also save memory."
        )
    else:
        advice = "" if work and work.activity else "Estimate looks for settings that fit."
    yield warning(f"{text} {advice}".strip(), "device_memory", *(work.fixes if work else ()))
