"""The one thread that keeps every view up to date."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Protocol

TICK = 0.1  # seconds
MOST_MESSAGES = 16  # a second, from all views together


class Ticking(Protocol):
    @property
    def needs_ticks(self) -> bool: ...

    def tick(self) -> int:
        """Do what is due, and give the number of messages that this sent."""


class Ticker:
    """Gives the views turns, and ends its thread when none needs any."""

    def __init__(self) -> None:
        self._views: deque[Ticking] = deque()
        self._lock = threading.Lock()
        self._running = False

    def add(self, view: Ticking) -> None:
        with self._lock:
            if view not in self._views:
                self._views.append(view)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="nblaunch-views", daemon=True).start()

    def _run(self) -> None:
        sent = 0
        while turns := self._turns():
            time.sleep(max(TICK, sent / MOST_MESSAGES))
            for _ in range(turns):
                with self._lock:
                    view = self._views[0]
                    self._views.rotate(-1)
                if sent := view.tick():
                    break

    def _turns(self) -> int:
        with self._lock:
            self._views = deque(view for view in self._views if view.needs_ticks)
            self._running = bool(self._views)
            return len(self._views)


TICKER = Ticker()
