"""What the supervisor needs from a way of running a job: here, over ssh, or through Slurm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from nblaunch.errors import Failure


@dataclass(frozen=True)
class Ending:
    exit_code: int
    failure: Failure | None = None  # one that the logs cannot show
    stopped: str = ""  # who stopped the job, if that was not done through us


class Driver(Protocol):
    """No call may block for long: the supervisor has one thread."""

    @property
    def notes(self) -> Sequence[str]:
        """Sentences for the view."""

    def poll(self) -> Ending | None:
        """Do what is due, starting the job first. An ending means that no process is left."""

    def stop(self) -> None:
        """Begin to end the job. It is called again on every tick until the job has ended."""
