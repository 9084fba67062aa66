"""The interface of the part of a backend that the supervisor polls."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.errors import Failure
from nblaunch.store.records import Progress

TICK = 0.1  # seconds between two polls of a driver


@dataclass(frozen=True)
class ExitStatus:
    code: int  # negative for a signal
    failure: Failure | None = None  # one that the logs cannot show
    stopped: str = ""  # who stopped the job, if that was not done through nblaunch


class Driver(ABC):
    """Runs one job. The supervisor's loop polls it, so no method may block for long."""

    _progress = Progress()

    @abstractmethod
    def poll(self) -> ExitStatus | None:
        """Do what is due, starting the job first. An exit status means that no process is left."""

    @abstractmethod
    def stop(self) -> None:
        """Begin to end the job. It is called again before each poll, until the job has ended."""

    def progress(self) -> Progress:
        """The supervisor takes the job's state from this. No driver writes a state itself."""
        return self._progress

    def report(self, **changes: Any) -> None:
        self._progress = replace(self._progress, **changes)

    def note(self, text: str) -> None:
        if text not in self._progress.notes:
            self.report(notes=(*self._progress.notes, text))

    def report_start(self, cold_because: str) -> None:
        """The job has left the queue. With no reason to start cold, it has started warm."""
        now, how = time.time(), "cold" if cold_because else "warm"
        self.report(state="starting", detail="", started=now, start=how, cold_because=cold_because)
