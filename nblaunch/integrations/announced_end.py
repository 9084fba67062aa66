"""A rank's side of an announced end: it learns of it, reports its checkpoint, and waits."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from nblaunch.compat.stdlib import run_exit_functions
from nblaunch.integrations.context import RankContext
from nblaunch.spec import variables
from nblaunch.spec.options import Options
from nblaunch.store.events import CanSave, Note, SavedBeforeEnd, report, run_folder
from nblaunch.store.requests import END, EndRequest

if TYPE_CHECKING:
    from nblaunch.integrations.steering import Steering

SAVING = "saving before the job's end"  # the purpose of the hooks
_OF_THE_END = ("slurm", "requeue", "time_limit", "group")
_POLL_INTERVAL = 0.05  # seconds


class AnnouncedEnd:
    def __init__(self, context: RankContext, flush: Callable[[], None]) -> None:
        """`flush` writes the metrics that the rank still holds."""
        self._context, self._flush = context, flush
        self._run = None if os.environ.get(variables.TRIAL) else run_folder()
        self._steering: Steering[EndRequest] | None = None
        self.is_announced = False  # it becomes true at the same step on every rank
        self.reported: CanSave | None = None

    @property
    def can_come(self) -> bool:
        return self._run is not None

    def options(self) -> Options:
        """Those that bear on the job's end, or the defaults on a host that does not have them.

        To decode the whole manifest would delay the first step.
        """
        with contextlib.suppress(OSError, ValueError, KeyError):
            if self._run:
                saved = json.loads(self._run.manifest_file.read_bytes())["spec"]["options"]
                return Options(**{name: saved[name] for name in _OF_THE_END if name in saved})
        return Options()

    def report_can_save(self, resumes: bool = True) -> None:
        if self._run and self.reported != CanSave(resumes):
            self.reported = CanSave(resumes)
            report(self.reported)

    def note(self, text: str) -> None:
        if self._context.rank == 0:
            report(Note(text))

    def count_step(self) -> bool:
        """Every rank must call it equally often. Returns `is_announced`."""
        if self._run and not self.is_announced:
            if self._steering is None:
                from nblaunch.integrations.steering import open_hook_steering

                self._steering = open_hook_steering(self._context, END)
            self.is_announced = bool(self._steering and self._steering.step())
        return self.is_announced

    def is_requested(self) -> bool:
        """What this rank sees now, which another rank may not."""
        return self._run is not None and END.is_made(self._run)

    def answer(self, step: int, error: str = "") -> NoReturn:
        """Reports the checkpoint, and waits for SIGTERM. Then only the exit functions run.

        After an exit of its own, torchrun would restart the rank, or a bash script would go on.
        An exception would run the program's `finally` blocks, which may save again.
        """
        received: list[int] = []
        with contextlib.suppress(ValueError):  # it is not the main thread
            signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's raises when a worker ends
        self._flush()
        _flush_output()
        report(SavedBeforeEnd(step, error))
        while not received:
            time.sleep(_POLL_INTERVAL)
        run_exit_functions()  # in which trackers send what they hold
        _flush_output()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # a container's first process ignores it


def first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).partition("\n")[0][:300]


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
