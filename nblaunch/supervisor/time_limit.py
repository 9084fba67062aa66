"""`--time-limit`: counts a job's time outside queues, and lets its ranks save before the end."""

import time

from nblaunch.backends.payload import JobPayload
from nblaunch.errors import Failure, OptionError
from nblaunch.spec import variables
from nblaunch.store.announcing import announce_end, can_save, describe_save, last_save
from nblaunch.store.events import Exited, RankEvents
from nblaunch.store.records import Progress, Status
from nblaunch.system.log import log_failure

_FINISHING = 30.0  # seconds for a job to end by itself, once its ranks have
_ADVICE = "Raise --time-limit, or go on from the last checkpoint with --resume."


class JobClock:
    """Moves a job's start forward by the time that it has waited in a queue since then."""

    def __init__(self) -> None:
        self._reported: float | None = None
        self._waited = 0.0
        self._queued_since: float | None = None

    def started(self, progress: Progress) -> float | None:
        if progress.started != self._reported:  # a driver that moves it knows better
            self._reported, self._waited, self._queued_since = progress.started, 0.0, None
        if progress.state == "queued":
            self._queued_since = self._queued_since or time.time()
        elif self._queued_since:
            self._waited, self._queued_since = self._waited + time.time() - self._queued_since, None
        return progress.started and progress.started + self._waited


class TimeLimit:
    def __init__(self, payload: JobPayload, ranks: RankEvents) -> None:
        options = payload.spec.options
        self._payload, self._ranks, self._limit = payload, ranks, options.time_limit
        # A group's cell is only interrupted, and its ranks keep their variables.
        self._may_save = not options.group and variables.TRIAL not in options.env
        self._deadline: float | None = None  # of the wait for the last checkpoint
        self.detail = ""  # what the job waits for

    def check(self, status: Status) -> Failure | None:
        """A failure if the job has to be stopped."""
        started = status.state != "queued" and status.started
        if not (started and self._limit and time.time() - started > self._limit):
            return None
        ranks, now = self._ranks, time.monotonic()
        message = f"The job reached its time limit of {self._limit:g} s."
        if self._deadline is None:
            self._announce(message)
        if self._deadline is not None:
            if self._have_exited():
                self._deadline = min(self._deadline, now + _FINISHING)
            if now < self._deadline and can_save(ranks) and not last_save(ranks):
                return None
            if last_save(ranks) or not self._have_exited():
                message = f"{message} {describe_save(ranks)}".strip()
        return Failure("time-limit", message, _ADVICE)

    def _announce(self, message: str) -> None:
        if self._may_save and can_save(self._ranks.refresh()) and not self._have_exited():
            self._deadline = time.monotonic()
            with log_failure("announce the end", OSError, OptionError):
                timeout = variables.seconds(self._payload.job_environ, variables.SAVE_TIMEOUT)
                announce_end(self._payload.run)
                self._deadline += timeout
                self.detail = f"{message} It has up to {timeout:g} s to save a checkpoint."

    def _have_exited(self) -> bool:
        return all(rank.last(Exited) for rank in self._ranks.latest())
