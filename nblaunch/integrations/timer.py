"""Times a rank's steps, and keeps its file in timing/ up to date."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Sized
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from nblaunch.integrations.clocks import Clock
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.step_statistics import summarize
from nblaunch.integrations.timeline import Draws, MeasuredStep, Timeline
from nblaunch.spec import variables
from nblaunch.store.folder import RunFolder
from nblaunch.store.timing import PeakMemory
from nblaunch.system.files import write_record

RECENT_STEPS = 200
_WRITE_EVERY = 2.0  # seconds
_MAX_PREFETCHED = 4096  # batches


class BatchSizes:
    """Of one iterator. Workers get a batch's indices some steps before the program gets the batch.

    Those of the first batches were sent before the timing began, so the last ones run out.
    """

    def __init__(self) -> None:
        self._ahead: deque[int | None] = deque(maxlen=_MAX_PREFETCHED)
        self._latest: int | None = None

    def add(self, indices: Any) -> None:
        self._ahead.append(len(indices) if isinstance(indices, Sized) else None)

    def take(self) -> int | None:
        if self._ahead:
            self._latest = self._ahead.popleft()
        return self._latest


class StepTimer:
    """It is made at the end of the first step, in the thread that trains."""

    def __init__(
        self, context: RankContext, run: RunFolder, clock: Clock, earlier_peak: PeakMemory | None
    ) -> None:
        """`earlier_peak` is what the earlier cells of a group had reached."""
        self._context, self._file, self.clock = context, run.timing(context.rank), clock
        self._launch = int(os.environ.get(variables.LAUNCH, 0))
        self._thread = threading.get_ident()
        self._timeline = Timeline(clock, clock.mark())
        self._unread: deque[Timeline] = deque(maxlen=RECENT_STEPS)
        self._recent: deque[MeasuredStep] = deque(maxlen=RECENT_STEPS)
        self._count, self._next_write = 0, 0.0
        self._earlier_peak = self.peak = earlier_peak
        self.draws: WeakKeyDictionary[Any, Draws] = WeakKeyDictionary()  # by iterator, in this step
        self.batch_sizes: WeakKeyDictionary[Any, BatchSizes] = WeakKeyDictionary()
        self.counts_samples = True
        self.write()

    @property
    def timeline(self) -> Timeline | None:
        """None in another thread: the training does not wait for what that one does."""
        return self._timeline if threading.get_ident() == self._thread else None

    def end_step(self) -> None:
        """Of very short steps, only enough are timed to fill the next record."""
        if len(self._unread) == RECENT_STEPS and time.monotonic() < self._next_write:
            self.leave_out_step()
            return
        ended, self._timeline = self._timeline, self._timeline.end()
        self.draws.clear()
        if not ended.is_spoiled:
            self._unread.append(ended)
            self._count += 1
        has_doubled = self._count.bit_count() == 1 and not ended.is_spoiled
        if has_doubled or time.monotonic() >= self._next_write:
            self.write()

    def leave_out_step(self) -> None:
        self._timeline.is_spoiled = True

    def write(self) -> None:
        while self._unread and self._unread[0].has_passed:
            self._recent.append(self._unread.popleft().measure())
        # The program may reset torch's own record of the peak.
        peaks = filter(None, (self.peak, self.clock.peak_memory()))
        self.peak = max(peaks, key=lambda peak: (peak.kind == "allocated", peak.bytes))
        timing = replace(
            summarize(self._recent),
            launch=self._launch,
            attempt=self._context.attempt,
            memory=None if self.peak == self._earlier_peak else self.peak,
            card=self.clock.card,
        )
        if not self.counts_samples:
            timing = replace(timing, samples=None, tokens=None)
        with contextlib.suppress(OSError):  # the supervisor reports a full disk
            self._file.parent.mkdir(exist_ok=True)
            write_record(self._file, timing)
        self._next_write = time.monotonic() + _WRITE_EVERY
