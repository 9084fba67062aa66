"""The job's state machine. Nothing else writes status.json while the supervisor responds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, State, Status
from nblaunch.system.files import write_record
from nblaunch.system.log import log_failure, logger

# A job begins as "starting". "lost" is never written: a reader finds that the supervisor is gone.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    "queued": ("starting", "running", "succeeded", "failed", "stopped"),
    "starting": ("queued", "running", "succeeded", "failed", "stopped"),
    "running": ("queued", "succeeded", "failed", "stopped"),  # a script queues at each launch
    "succeeded": (),
    "failed": (),
    "stopped": (),
}


class StateMachine:
    """`mask` hides the job's secrets in all text that is written."""

    def __init__(self, run: RunFolder, mask: Callable[[str], str] = str) -> None:
        self._run, self._mask = run, mask
        self._written: Status | None = None
        self.status = run.status() or Status()  # an adopted job has one already

    def set_state(self, state: State, **details: Any) -> None:
        """A write that fails, as on a full disk, is tried again at the next call."""
        if state != (old := self.status.state):
            if state not in TRANSITIONS[old]:
                raise ValueError(f"A job cannot go from {old} to {state}.")
            logger.info("The job went from %s to %s.", old, state)
        self.status = replace(self.status, state=state, **details)
        if self.status != self._written:
            with log_failure("write the status"):
                if state in ENDED:
                    self._run.reserve.unlink(missing_ok=True)
                write_record(self._run.status_file, _masked(self.status, self._mask))
                self._written = self.status


def _masked(status: Status, mask: Callable[[str], str]) -> Status:
    return replace(
        status,
        detail=mask(status.detail),
        cold_because=mask(status.cold_because),
        notes=tuple(map(mask, status.notes)),
        hang=mask(status.hang),
        failure=status.failure and status.failure.masked(mask),
    )
