"""Reads what a job's ranks write: their events for the status, and their output for the summary."""

import contextlib
import errno
import itertools
import shutil
import time
from collections.abc import Iterator, Mapping

from nblaunch.backends.base import TICK
from nblaunch.backends.payload import JobPayload
from nblaunch.diagnosis.collectives import explain_hang
from nblaunch.diagnosis.evidence import find_cause
from nblaunch.errors import Failure
from nblaunch.metrics.aggregator import MetricsAggregator
from nblaunch.spec import variables
from nblaunch.store.events import Note, RankEvents, RankProcess
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.store.records import Status, Summary
from nblaunch.store.requests import received_stacks, request_stacks
from nblaunch.system.files import append_line, size_of, write_record, write_text
from nblaunch.system.log import log_failure, logger

_SUMMARY_EVERY = 0.4
_BLOCK_BYTES = 4096


class Observer:
    def __init__(self, payload: JobPayload) -> None:
        self._spec, self._plan, self._run = payload.spec, payload.plan, payload.run
        self._events = RankEvents(self._run)
        self._metrics = MetricsAggregator.of_job(self._run, self._spec.options, self._plan.steps)
        self._activity = ActivityWatch(self._run, payload.job_environ)
        self._summary = Summary()
        self._next_summary = 0.0
        self._printed: tuple[int, int] | None = None
        self._next_print_time = 0.0
        self._error_note = ""

    @property
    def hang(self) -> str:
        return self._activity.hang

    def ranks(self) -> list[RankProcess]:
        return self._events.refresh().latest()

    def notes(self) -> Iterator[str]:
        yield from (note.text for _, note in self._events.every(Note))
        yield self._error_note

    def read_output(self, status: Status, seconds: float) -> bool:
        """Read for about this long at most. Returns whether all output has been read."""
        caught_up = True
        if status.started is None:
            return caught_up
        with self._noting_errors():
            # A group's ranks are silent between cells, and each cell has its own supervisor.
            self._activity.check(running=status.state == "running" and not self._spec.is_group)
            caught_up = self._metrics.advance(seconds)
            self._record_losses()
            self._record_print_time(status.started)
            if time.monotonic() >= self._next_summary:
                began = time.process_time()
                self._write_summary()
                pause = max(_SUMMARY_EVERY, 50 * (time.process_time() - began))
                self._next_summary = time.monotonic() + pause
        return caught_up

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
        if summary != self._summary:
            with log_failure("write the summary"):
                write_record(self._run.summary_file, summary)
                self._summary = summary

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


class ActivityWatch:
    """Records how the logs interleave as they grow, and notices a long silence."""

    def __init__(self, run: RunFolder, environ: Mapping[str, str]) -> None:
        self._run, self._silence = run, variables.seconds(environ, variables.SILENCE)
        self._timeout = self._silence
        self._sizes: dict[str, int] = {}
        self._metrics_size = 0
        self._writer: str | None = None  # the stream that grew last
        self._began = self._last_activity = time.monotonic()
        self._next_check = 0.0
        self._request: str | None = None
        self.hang = ""

    def check(self, running: bool) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        # A coarser order later on keeps a week's record small.
        self._next_check = now + min(2.0, (now - self._began) / 500)
        if self._record_log_order() | self._metrics_grew() or not running:
            self._last_activity, self._timeout = now, self._silence
            self._request, self.hang = None, ""
        elif now - self._last_activity > self._timeout:
            with log_failure("ask for the ranks' stacks"):
                self._request = self._request or request_stacks(self._run)
                if stacks := received_stacks(self._run, self._request):
                    self.hang, self._request = explain_hang(stacks), None
                    self._timeout = 2 * (now - self._last_activity)  # a quiet job may yet move on

    def _record_log_order(self) -> bool:
        """Add a line whenever another stream begins to write. Returns whether any has grown."""
        sizes = {stream: size_of(self._run.log(stream)) for stream in self._run.streams()}
        grown = [stream for stream, size in sizes.items() if size > self._sizes.get(stream, 0)]
        for stream in sorted(grown, key=lambda stream: stream != self._writer):
            if self._writer not in (None, stream):
                turn = {"stream": self._writer, "size": self._sizes[str(self._writer)]}
                with log_failure("record the order of the logs"):
                    append_line(self._run.log_order, turn)
            self._writer, self._sizes[stream] = stream, sizes[stream]
        return bool(grown)

    def _metrics_grew(self) -> bool:
        before = self._metrics_size
        logged = map(self._run.metrics, self._run.ranks())
        observed = itertools.starmap(self._run.hook_metrics, self._run.hook_files())
        self._metrics_size = sum(map(size_of, (*logged, *observed)))
        return self._metrics_size > before
