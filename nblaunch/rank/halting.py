"""Interrupts a group's cell on every rank at one point, so that their collectives stay in step.

A rank that was interrupted just before a collective would leave the others in it for good. So a
rank goes on until it has begun its next one, and waits there. One that finds another ahead of it
goes on again. When all wait at the same count, each raises KeyboardInterrupt.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from types import FrameType

from nblaunch.rank.events import report
from nblaunch.shipping.running import is_executing
from nblaunch.store.events import Ranks
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import HALT, Outcome, Position, positions

_SIGNAL = signal.SIGVTALRM  # training code has handlers of its own for SIGINT and SIGUSR1
_LOOK_EVERY = 0.05
_NEXT_COLLECTIVE = 2.0  # the seconds for which a rank looks out for one


class Halting:
    """Watches over one cell, from its creation until `finish`."""

    def __init__(self, run: RunFolder, world_size: int) -> None:
        self.interrupted = False
        self._run, self._ranks, self._world_size = run, Ranks(run), world_size
        self._before = _collectives()
        self._said: Position | None = None
        self._saying = threading.RLock()
        self._waiting = False
        self._passed: dict[str, int] | None = None  # it must get beyond this count before it waits
        self._deadline = 0.0
        self._over = threading.Event()
        signal.signal(_SIGNAL, self._on_signal)
        threading.Thread(target=self._watch, name="nblaunch-halting", daemon=True).start()

    def finish(self, outcome: Outcome) -> None:
        self._over.set()
        if self._passed is not None:
            sys.setprofile(None)
        self._say(outcome)

    def _watch(self) -> None:
        """In a thread, which can speak for the rank while that is inside a collective."""
        main = threading.main_thread().ident or 0
        while not self._over.wait(_LOOK_EVERY):
            if when := self._run.asked(HALT):
                self._say()
                if time.time() >= float(when) and not self.interrupted:
                    signal.pthread_kill(main, _SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._passed is None and not self._over.is_set():
            self._passed = self._count()
            communicates = self._world_size > 1 and any(self._passed.values())
            self._deadline = time.monotonic() + communicates * _NEXT_COLLECTIVE
            sys.setprofile(self._consider)  # the first call after a collective is one exact point
        self._consider(frame)

    def _consider(self, frame: FrameType | None, *_event: object) -> None:
        if self._waiting or self.interrupted or self._over.is_set():
            return
        count = self._count()
        if (count == self._passed and time.monotonic() < self._deadline) or not _may_raise(frame):
            return
        self._waiting = True
        try:
            self.interrupted = self._wait_for_the_others()
        finally:
            self._waiting = False
        if self.interrupted:
            sys.setprofile(None)
            raise KeyboardInterrupt
        self._passed, self._deadline = count, float("inf")

    def _wait_for_the_others(self) -> bool:
        """True once all wait here or have ended, and False if this rank has to catch up."""
        while True:
            own = self._say()
            everyone = positions(self._ranks).values()
            if any(other.is_ahead_of(own) for other in everyone):
                return False
            still = [o for o in everyone if o.outcome or (o.waits and not own.is_ahead_of(o))]
            if len(still) == self._world_size:
                return True
            time.sleep(_LOOK_EVERY / 5)

    def _count(self) -> dict[str, int]:
        return {group: n - self._before.get(group, 0) for group, n in _collectives().items()}

    def _say(self, outcome: Outcome | None = None) -> Position:
        with self._saying:
            position = Position(collectives=self._count(), waits=self._waiting, outcome=outcome)
            if position != self._said and not (self._said and self._said.outcome):
                report("position", **vars(position))
                self._said = position
            return position


def _collectives() -> dict[str, int]:
    """How many this process has begun in each process group. Making a group is one too."""
    counts = {"groups": 0}
    if world := getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None):
        counts["groups"] = world.group_count
        for group, name in list(world.pg_names.items()):
            with contextlib.suppress(RuntimeError):  # not every backend counts
                counts[name] = group._get_sequence_number_for_group()
    return counts


def _may_raise(frame: FrameType | None) -> bool:
    """Only within the cell's own code, and not in an import, which would stay half done."""
    while frame and frame.f_globals.get("__name__") not in (__name__, "importlib._bootstrap"):
        if is_executing(frame):
            return True
        frame = frame.f_back
    return False
