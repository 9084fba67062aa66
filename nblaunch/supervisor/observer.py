"""Reads what a job's ranks write: their events for the status, and their output for the summary."""

import contextlib
import errno
import shutil
import time
from collections.abc import Iterator

from nblaunch.backends.driver import TICK
from nblaunch.backends.payload import JobPayload
from nblaunch.diagnosis.evidence import find_cause
from nblaunch.errors import Failure
from nblaunch.metrics.aggregator import MetricsAggregator
from nblaunch.store.events import Note, RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.store.records import Status, Summary
from nblaunch.supervisor.activity import ActivityWatch
from nblaunch.system.files import append_line, write_record, write_text
from nblaunch.system.log import log_failure, logger
from nblaunch.system.polling import Poller

_SUMMARY_EVERY = 0.4
_BLOCK_BYTES = 4096


class Observer:
    def __init__(self, payload: JobPayload) -> None:
        self._spec, self._plan, self._run = payload.spec, payload.plan, payload.run
        self.events = RankEvents(self._run)
        self._metrics = MetricsAggregator.of_job(self._run, self._spec.options, self._plan.steps)
        self.activity = ActivityWatch(self._run, self.events, payload.job_environ)
        self._for_events, self._for_output = Poller(), Poller()
        self._caught_up, self._has_read = True, False  # the second, since the last summary
        self._stage: object = None
        self.summary = Summary()  # as last written
        self._next_summary = 0.0
        self._printed: tuple[int, int] | None = None
        self._next_print_time = 0.0
        self._error_note = ""

    def read_events(self) -> None:
        if self._for_events.is_due():
            self.events.refresh()

    def notes(self) -> Iterator[str]:
        yield from (note.text for _, note in self.events.every(Note))
        yield self._error_note

    def read_output(self, status: Status, seconds: float) -> bool:
        """Read for about this long at most. Returns whether all output has been read."""
        stage = status.state, [rank.id for rank in self.events.latest()]
        if stage != self._stage or status.state == "queued" or status.started is None:
            self._stage = stage
            self.activity.reset()
        if status.started is None:
            return True
        with self._noting_errors():
            # A group's ranks are silent between cells, and each cell has its own supervisor.
            self.activity.check(running=status.state == "running" and not self._spec.is_group)
            if self._for_output.is_due() or not self._caught_up:
                self._caught_up = self._has_read = True  # also after an error
                self._caught_up = self._metrics.advance(seconds)
                self._record_losses()
            self._record_print_time(status.started)
            if self._has_read and time.monotonic() >= self._next_summary:
                began, self._has_read = time.process_time(), False
                self._write_summary()
                pause = max(_SUMMARY_EVERY, 50 * (time.process_time() - began))
                self._next_summary = time.monotonic() + pause
        return self._caught_up

    def find_cause(self, exit_code: int) -> Failure:
        return find_cause(self._run, self._run.launched_plan() or self._plan, exit_code)

    def check_for_losses(self) -> None:
        """Before the job's end is recorded, so that whoever waits for it finds the notices."""
        with self._noting_errors():
            if self._spec.options.metric:
                self._metrics.advance(TICK)
            self._record_losses()

    def finish(self) -> None:
        with self._noting_errors():
            self._metrics.finish()
            self._record_losses()
            self._record_print_time()
        self._write_summary(complete=True)

    def _record_losses(self) -> None:
        for index in self._metrics.slow_patterns():
            record_loss(self._run, "pattern", index)
        # Nothing reports a write that fails in native code, in a launcher or in a subprocess.
        if error := _error_of_full_disk(self._run):
            record_loss(self._run, "space", error.errno)

    def _record_print_time(self, started: float | None = None) -> None:
        """Printed metrics have no times of their own. These are good to 0.1% of the job's age."""
        now, position = time.time(), self._metrics.printed_position()
        if position and position != self._printed and (not started or now >= self._next_print_time):
            self._printed, self._next_print_time = position, now + (now - (started or now)) / 1000
            with log_failure("record the time of a printed step"):
                record = {"launch": position[0], "step": position[1], "time": now}
                append_line(self._run.print_times, record)

    def _write_summary(self, complete: bool = False) -> None:
        if plan := self._run.launched_plan():
            self._metrics.total = plan.steps
        summary = self._metrics.summary(complete)
        if summary != self.summary:
            with log_failure("write the summary"):
                write_record(self._run.summary_file, summary)
                self.summary = summary

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """The ranks end with the supervisor, and no fault in drawing a chart is worth a job."""
        try:
            yield
        except Exception:
            if not self._error_note:
                logger.exception("Could not read the job's output")
            self._error_note = (
                "Some output could not be read, so the charts may lack points. The job and its "
                f"logs are unharmed. The error is in {self._run.supervisor_log}."
            )


def _error_of_full_disk(run: RunFolder) -> OSError | None:
    """It tries a write, since root may use reserved blocks, and some file systems report none."""
    try:
        if not shutil.disk_usage(run.path).free:
            write_text(trial := run.path / ".trial", "x" * _BLOCK_BYTES)
            trial.unlink()
    except OSError as error:
        return error if error.errno in (errno.ENOSPC, errno.EDQUOT) else None
    return None
