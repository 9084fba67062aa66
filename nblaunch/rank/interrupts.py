"""Interrupts a group's cell at the same point on every rank, so that their collectives match.

A rank that was interrupted just before a collective would leave the others in it for ever. So a
rank continues until it has begun its next collective, and waits there. If it finds another rank
ahead of it, it continues again. When all wait at the same count, each raises KeyboardInterrupt.
"""

import functools
import importlib
import signal
import sys
import threading
import time
from collections import Counter
from types import FrameType

from nblaunch.compat import profiler
from nblaunch.compat.stdlib import after_import
from nblaunch.compat.torch import collective_counts, watch_transfers
from nblaunch.shipping.running import is_executing
from nblaunch.store.events import Outcome, Position, RankEvents, report
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import INTERRUPT

_SIGNAL = signal.SIGVTALRM  # training code has handlers of its own for SIGINT and SIGUSR1
_C10D = "torch.distributed.distributed_c10d"
_POLL_INTERVAL = 0.05  # seconds
_COLLECTIVE_TIMEOUT = 2.0  # seconds for which a rank continues in order to reach a collective
_IMPORT_SYSTEM = importlib.__import__.__globals__["__name__"]  # the module that runs imports
# An import would break, and so would DDP if its backward pass ended in the hook that times it.
_UNINTERRUPTED = (__name__, _IMPORT_SYSTEM, profiler.__name__)


class _Transfers:
    """This rank's sends and receives during the cell."""

    def __init__(self) -> None:
        self.reset()
        after_import(_C10D, lambda module: watch_transfers(module, self._add))

    def reset(self) -> None:
        self.counts: Counter[str] = Counter()
        self.unreceived = 0

    def _add(self, sent: int, counts: Counter[str]) -> None:
        self.counts = self.counts + counts  # a new one, as another thread may be reading it
        self.unreceived += sent


_transfers = functools.cache(_Transfers)  # one for all cells


class CellInterrupter:
    """Handles an interrupt request for one cell, from its own creation until `finish`."""

    def __init__(self, run: RunFolder, world_size: int) -> None:
        self.interrupted = False
        self._run, self._ranks, self._world_size = run, RankEvents(run), world_size
        self._initial = collective_counts()
        self._transfers = _transfers()
        self._transfers.reset()
        self._reported: Position | None = None
        self._report_lock = threading.RLock()
        self._waiting = False
        self._counts_to_pass: dict[str, int] | None = None  # the rank waits only beyond these
        self._deadline = 0.0
        self._finished = threading.Event()
        signal.signal(_SIGNAL, self._on_signal)
        threading.Thread(target=self._poll, name="nblaunch-interrupter", daemon=True).start()

    def finish(self, outcome: Outcome) -> None:
        self._finished.set()
        if self._counts_to_pass is not None:
            sys.setprofile(None)
        self._report_position(outcome)

    def _poll(self) -> None:
        """Runs in a thread, which can report the position while the rank is in a collective."""
        main = threading.main_thread().ident or 0
        while not self._finished.wait(_POLL_INTERVAL):
            if when := INTERRUPT.read(self._run):
                self._report_position()
                if time.time() >= when and not self.interrupted:
                    signal.pthread_kill(main, _SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._counts_to_pass is None and not self._finished.is_set():
            self._counts_to_pass = self._counts()
            communicates = self._world_size > 1 and any(self._counts_to_pass.values())
            self._deadline = time.monotonic() + communicates * _COLLECTIVE_TIMEOUT
            # The first call after a collective is the same point on every rank.
            sys.setprofile(self._interrupt_if_safe)
        self._interrupt_if_safe(frame)

    def _interrupt_if_safe(self, frame: FrameType | None, *_event: object) -> None:
        if self._waiting or self.interrupted or self._finished.is_set():
            return
        counts = self._counts()
        must_continue = counts == self._counts_to_pass and time.monotonic() < self._deadline
        if must_continue or not _may_raise(frame):
            return
        self._waiting = True
        try:
            self.interrupted = self._wait_for_other_ranks()
        finally:
            self._waiting = False
        if self.interrupted:
            sys.setprofile(None)
            raise KeyboardInterrupt
        self._counts_to_pass, self._deadline = counts, float("inf")

    def _wait_for_other_ranks(self) -> bool:
        """Returns True once all ranks wait here or have ended, or False if this one is behind."""
        while True:
            own = self._report_position()
            positions = self._ranks.refresh().last(Position).values()
            if any(other.is_ahead_of(own) for other in positions):
                return False
            stopped = [o for o in positions if o.outcome or (o.waits and not own.is_ahead_of(o))]
            if len(stopped) == self._world_size:
                return True
            time.sleep(_POLL_INTERVAL / 5)

    def _counts(self) -> dict[str, int]:
        """The collectives that this rank has begun during the cell, by process group."""
        return {name: n - self._initial.get(name, 0) for name, n in collective_counts().items()}

    def _report_position(self, outcome: Outcome | None = None) -> Position:
        with self._report_lock:
            transfers, unreceived = dict(self._transfers.counts), self._transfers.unreceived
            position = Position(self._counts(), self._waiting, outcome, transfers, unreceived)
            if position != self._reported and not (self._reported and self._reported.outcome):
                report(position)
                self._reported = position
            return position


def _may_raise(frame: FrameType | None) -> bool:
    """Whether the frame runs for the cell's code, and not for something that would break."""
    while frame and frame.f_globals.get("__name__") not in _UNINTERRUPTED:
        if is_executing(frame):
            return True
        frame = frame.f_back
    return False
