"""The supervisor's life: drive the job, keep its status and summary current, and conclude."""

from __future__ import annotations

import contextlib
import os
import signal
import time
import traceback

from nblaunch.errors import Failure, LaunchError
from nblaunch.store.events import Ranks
from nblaunch.store.files import write_record
from nblaunch.store.records import Summary
from nblaunch.supervisor import unread, verdict
from nblaunch.supervisor.activity import DEFAULT_SILENCE, Activity
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.digest import Digest
from nblaunch.supervisor.driver import Driver, Ending
from nblaunch.supervisor.group import Cell
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.shell import node_for

TICK = 0.1
_SUMMARY_EVERY = 0.4
_HEARTBEAT_EVERY = 5.0
_EXIT_TIME_LIMIT, _EXIT_STOPPED = 124, 143  # as `timeout` and a shell report them


def supervise(order: Order) -> None:
    """The caller holds the run folder's lock, and keeps it until this process ends."""
    os.umask(order.umask)
    Supervisor(order).run()


def driver_for(order: Order, board: Board) -> Driver:
    if order.spec.options.hosts:
        from nblaunch.supervisor.ssh.driver import SshDriver

        return SshDriver(order, board.update)
    if order.spec.options.slurm:
        from nblaunch.supervisor.slurm.driver import SlurmDriver

        return SlurmDriver(order, board.update)
    if order.group:
        return Cell(order, board.update)
    return node_for(order, board.update)


class Supervisor:
    def __init__(self, order: Order) -> None:
        self._order, self._run = order, order.run
        self._board = Board(order.run)
        self._driver = driver_for(order, self._board)
        self._ranks = Ranks(order.run)
        self._digest = Digest(order.run, order.spec.options.metric, order.plan.steps)
        silence = {**order.environ, **order.plan.env}.get("NBLAUNCH_SILENCE", DEFAULT_SILENCE)
        self._activity = Activity(order.run, float(silence))
        self._summary = Summary()
        self._next_summary = self._next_heartbeat = 0.0
        self._stopped = ""  # why
        self._failure: Failure | None = None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        while (ending := self._poll()) is None:
            began = time.process_time()
            if self._observe():
                # However many ranks there are to watch, leave the cores to them.
                time.sleep(min(1.0, max(TICK, 10 * (time.process_time() - began))))
        self._conclude(ending)

    def _on_signal(self, number: int, frame: object) -> None:
        self._stopped = f"The supervisor received {signal.Signals(number).name}."

    def _poll(self) -> Ending | None:
        status, limit = self._board.status, self._order.spec.options.time_limit
        started = status.state != "queued" and status.started  # a script queues in mid-run
        if self._run.asked("stop") is not None or not self._run.lock_file.exists():
            self._stopped = self._run.asked("stop") or "Stopped on request."
        elif started and limit and time.time() - started > limit and not self._stopped:
            self._failure = Failure(
                kind="time-limit",
                message=f"The job reached its time limit of {limit:g} s.",
                advice="Raise --time-limit, or go on from the last checkpoint with --resume.",
            )
        if self._stopped or self._failure:
            self._driver.stop()
        try:
            return self._driver.poll()
        except Exception as error:
            if self._failure:  # it cannot even stop; what it started ends with this process
                return Ending(1)
            trace = "" if isinstance(error, LaunchError) else traceback.format_exc()
            self._failure = Failure(kind="launch-error", message=str(error), traceback=trace)
            return None

    def _observe(self) -> bool:
        """Bring the status and summary up to date. Whether all output has been read."""
        now, status = time.monotonic(), self._board.status
        if now >= self._next_heartbeat:  # for readers on other hosts, which may not see the lock
            self._next_heartbeat = now + _HEARTBEAT_EVERY
            with contextlib.suppress(OSError):
                os.utime(self._run.lock_file)
        if status.started is None:
            return True
        lives = self._ranks.refresh().latest()
        # A group's ranks are silent between cells, and each cell has its own watch.
        self._activity.look(running=status.state == "running" and not self._order.spec.is_group)
        self._board.update(
            state="running" if lives and status.state == "starting" else status.state,
            attempt=lives[0].attempt if lives else 0,
            notes=self._notes(judge_unread=bool(self._summary.series)),
            hang=self._activity.hang,
        )
        caught_up = self._digest.advance(TICK)
        if now >= self._next_summary:
            self._write_summary()
            self._next_summary = now + max(_SUMMARY_EVERY, 50 * (time.monotonic() - now))
        return caught_up

    def _notes(self, judge_unread: bool) -> tuple[str, ...]:
        notes = [*self._driver.notes, *(event["text"] for event in self._ranks.events("note"))]
        if judge_unread and not self._order.group:  # a later cell of a group may read them
            read = {name for event in self._ranks.events("read") for name in event["names"]}
            if flags := unread.unread(self._order.spec, self._order.plan, read):
                notes.append(unread.sentence(flags))
        return tuple(dict.fromkeys(notes))

    def _write_summary(self, complete: bool = False) -> None:
        if plan := self._run.launched_plan():
            self._digest.total = plan.steps
        summary = self._digest.summary(complete)
        if summary != self._summary:
            with contextlib.suppress(OSError):
                write_record(self._run.summary_file, summary)
                self._summary = summary

    def _conclude(self, ending: Ending) -> None:
        ended, code = time.time(), ending.exit_code
        stopped = ending.stopped or self._stopped
        failure = self._failure or (None if stopped else ending.failure)
        if code and not stopped and not failure:
            failure = verdict.cause(self._run, self._run.launched_plan() or self._order.plan, code)
        if failure:
            code = _EXIT_TIME_LIMIT if failure.kind == "time-limit" else code or 1
        elif stopped:
            code = _EXIT_STOPPED
        lives = self._ranks.refresh().latest()
        self._board.update(
            state="failed" if failure else "stopped" if stopped else "succeeded",
            detail="" if failure else stopped,
            ended=ended,
            exit_code=128 - code if code < 0 else code,
            failure=failure,
            attempt=lives[0].attempt if lives else 0,
            notes=self._notes(judge_unread=not code or bool(self._summary.series)),
            hang="",
        )
        self._digest.finish()
        self._write_summary(complete=True)
