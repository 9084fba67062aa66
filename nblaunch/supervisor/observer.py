"""Keeps a job's status and summary current with what its ranks write."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator, Sequence

from nblaunch.errors import Failure
from nblaunch.store.events import Ranks
from nblaunch.store.files import write_record
from nblaunch.store.records import Summary
from nblaunch.supervisor import unread, verdict
from nblaunch.supervisor.activity import Activity
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.digest import Digest
from nblaunch.supervisor.order import Order

_SUMMARY_EVERY = 0.4
_UNTIL_RUNNING = 10.0  # seconds after which a script that has called no launcher counts as running


class Observer:
    def __init__(self, order: Order, board: Board) -> None:
        self._order, self._run, self._board = order, order.run, board
        self._ranks = Ranks(order.run)
        self._digest = Digest(order.run, order.spec.options.metric, order.plan.steps)
        self._activity = Activity(order.run, {**order.environ, **order.plan.env})
        self._summary = Summary()
        self._next_summary = 0.0
        self._trouble = ""

    def observe(self, notes: Sequence[str], seconds: float) -> bool:
        """Read output for about this long at most. Whether all of it has been read."""
        status, caught_up = self._board.status, True
        if status.started is None:
            return True
        self.update_status(notes)
        with self._harmless():
            # A group's ranks are silent between cells, and each cell has its own watch.
            self._activity.look(running=status.state == "running" and not self._order.spec.is_group)
            caught_up = self._digest.advance(seconds)
            if time.monotonic() >= self._next_summary:
                began = time.process_time()
                self._write_summary()
                rest = max(_SUMMARY_EVERY, 50 * (time.process_time() - began))
                self._next_summary = time.monotonic() + rest
        return caught_up

    def update_status(self, notes: Sequence[str], succeeded: bool = False) -> None:
        lives, state = self._ranks.refresh().latest(), self._board.status.state
        notes = [*notes, *(event["text"] for event in self._ranks.events("note")), self._trouble]
        if succeeded or self._summary.series:  # by then a program has read its options
            read = {name for event in self._ranks.events("read") for name in event["names"]}
            notes.append(unread.note(self._order.spec, self._order.plan, read))
        self._board.update(
            state="running" if state == "starting" and (lives or self._runs_alone()) else state,
            attempt=lives[0].attempt if lives else 0,
            notes=tuple(dict.fromkeys(filter(None, notes))),
            hang=self._activity.hang,
        )

    def cause(self, exit_code: int) -> Failure:
        return verdict.cause(self._run, self._run.launched_plan() or self._order.plan, exit_code)

    def finish(self) -> None:
        with self._harmless():
            self._digest.finish()
        self._write_summary(complete=True)

    def _runs_alone(self) -> bool:
        age = time.time() - (self._board.status.started or time.time())
        is_script = self._order.spec.target.form == "shell"
        return is_script and age > _UNTIL_RUNNING and self._run.launched_plan() is None

    def _write_summary(self, complete: bool = False) -> None:
        if plan := self._run.launched_plan():
            self._digest.total = plan.steps
        summary = self._digest.summary(complete)
        if summary != self._summary:
            with contextlib.suppress(OSError):
                write_record(self._run.summary_file, summary)
                self._summary = summary

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """The ranks end with the supervisor, and no fault in drawing a chart is worth a job."""
        try:
            yield
        except Exception:
            if not self._trouble:
                with contextlib.suppress(OSError):
                    traceback.print_exc()
            self._trouble = (
                "Some output could not be read, so the charts may lack points. The job and its "
                f"logs are unharmed. The error is in {self._run.supervisor_log}."
            )
