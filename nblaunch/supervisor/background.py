"""A driver whose work is one long story, told in a thread, since other machines answer slowly."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nblaunch.store.records import Status
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.order import Order

_LOOK_EVERY = 1.0


class Background:
    """Subclasses write `drive`. What they `tell` reaches the status in the supervisor's thread."""

    remarks: Sequence[str] = ()  # the driver's own notes

    def __init__(self, order: Order, board: Board) -> None:
        self.order, self.run = order, order.run
        self.stopping = threading.Event()
        self._board = board
        self._nodes: list[Status] = []
        self._next_look = 0.0
        self._changes: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._work = ThreadPoolExecutor(1).submit(self.drive)

    @property
    def notes(self) -> Sequence[str]:
        return [*self.remarks, *(note for node in self._nodes for note in node.notes)]

    def drive(self) -> Ending:
        """Start the job, follow it, and return once no process of it is left."""
        raise NotImplementedError

    def tell(self, **changes: Any) -> None:
        self._changes.put(changes)

    def poll(self) -> Ending | None:
        done = self._work.done()
        while not self._changes.empty():
            self._board.update(**self._changes.get())
        if self._board.status.started and (done or time.monotonic() >= self._next_look):
            self._next_look = time.monotonic() + _LOOK_EVERY
            self._heed_nodes()
        return self._work.result() if done else None

    def stop(self) -> None:
        self.stopping.set()

    def _heed_nodes(self) -> None:
        """A shell script waits for GPUs only at its launcher call, and may run with no ranks."""
        self._nodes = self.run.node_statuses()
        if waiting := next((node for node in self._nodes if node.state == "queued"), None):
            self._board.update(state="queued", detail=waiting.detail)
        elif any(node.state == "running" for node in self._nodes):
            self._board.update(state="running", detail="")
        elif self._board.status.state == "queued":
            self._board.update(state="starting", detail="")
