"""The supervisor's life: drive the job, stop it when that is due, and say how it ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
import traceback

from nblaunch.errors import Failure, LaunchError
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.driver import Driver, Ending
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.shell import node_for

TICK = 0.1
_HEARTBEAT_EVERY = 5.0
_EXIT_TIME_LIMIT, _EXIT_STOPPED = 124, 143  # as `timeout` and a shell report them


def supervise(order: Order) -> None:
    """The caller holds the run folder's lock, and keeps it until this process ends."""
    os.umask(order.umask)
    Supervisor(order).run()


def driver_for(order: Order, board: Board) -> Driver:
    if order.spec.options.hosts:
        from nblaunch.supervisor.ssh.driver import SshDriver

        return SshDriver(order, board)
    if order.spec.options.slurm:
        from nblaunch.supervisor.slurm.driver import SlurmDriver

        return SlurmDriver(order, board)
    if order.group:
        from nblaunch.supervisor.group import Cell

        return Cell(order, board.update)
    return node_for(order, board.update)


class Supervisor:
    def __init__(self, order: Order) -> None:
        self._order, self._run = order, order.run
        self._board = Board(order.run)
        self._driver = driver_for(order, self._board)
        self._next_heartbeat = 0.0
        self._stopped = ""  # why
        self._failure: Failure | None = None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        ending = self._poll()
        # Only now, so that the launcher does not wait for the readers to load.
        from nblaunch.supervisor.observer import Observer

        self._observer = Observer(self._order, self._board)
        while ending is None:
            began = time.process_time()
            self._beat()
            if self._observer.observe(self._driver.notes, TICK):
                # However many ranks there are to watch, leave the cores to them.
                time.sleep(min(1.0, max(TICK, 10 * (time.process_time() - began))))
            ending = self._poll()
        self._conclude(ending)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._board.status.slurm_job:  # a hub that ends idle servers must not cancel it
            os._exit(0)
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

    def _beat(self) -> None:
        """For readers on other hosts, which may not see the lock."""
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY
            with contextlib.suppress(OSError):
                os.utime(self._run.lock_file)

    def _conclude(self, ending: Ending) -> None:
        ended, code = time.time(), ending.exit_code
        stopped = ending.stopped or self._stopped
        failure = self._failure or (None if stopped else ending.failure)
        if code and not stopped and not failure:
            failure = self._observer.cause(code)
        if failure:
            code = _EXIT_TIME_LIMIT if failure.kind == "time-limit" else code or 1
        elif stopped:
            code = _EXIT_STOPPED
        self._observer.update_status(self._driver.notes, succeeded=not code)
        self._board.update(
            state="failed" if failure else "stopped" if stopped else "succeeded",
            detail="" if failure else stopped,
            ended=ended,
            exit_code=128 - code if code < 0 else code,
            failure=failure,
            hang="",
        )
        self._observer.finish()
