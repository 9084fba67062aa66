"""A driver whose work is one long story, told in a thread, since other machines answer slowly."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.order import Order


class Background:
    """Subclasses write `drive`. What they `tell` reaches the status in the supervisor's thread."""

    notes: Sequence[str] = ()

    def __init__(self, order: Order, update: Callable[..., None]) -> None:
        self.order, self.run = order, order.run
        self.stopping = threading.Event()
        self._update = update
        self._changes: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._work = ThreadPoolExecutor(1).submit(self.drive)

    def drive(self) -> Ending:
        """Start the job, follow it, and return once no process of it is left."""
        raise NotImplementedError

    def tell(self, **changes: Any) -> None:
        self._changes.put(changes)

    def poll(self) -> Ending | None:
        done = self._work.done()
        while not self._changes.empty():
            self._update(**self._changes.get())
        return self._work.result() if done else None

    def stop(self) -> None:
        self.stopping.set()
