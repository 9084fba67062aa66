"""The supervisor's loop: poll the driver, stop the job when that is due, and record its end."""

import os
import signal
import time
import traceback
from dataclasses import replace

from nblaunch.backends.driver import TICK, ExitStatus
from nblaunch.backends.local.launcher import LauncherStarter
from nblaunch.backends.notifying import notify_end
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.registry import driver_for
from nblaunch.errors import Failure, LaunchError
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.secrets import Masker
from nblaunch.store.job import Fingerprints
from nblaunch.store.liveness import HEARTBEAT_EVERY
from nblaunch.store.records import EXIT_STOPPED, EXIT_TIME_LIMIT
from nblaunch.store.requests import STOP, STOP_EVERY
from nblaunch.supervisor.state import StateMachine
from nblaunch.supervisor.time_limit import JobClock, TimeLimit
from nblaunch.system.log import log_failure, logger
from nblaunch.system.polling import CHANGES, Poller
from nblaunch.system.processes import ProcessId
from nblaunch.system.wakeup import WakeUpTimer

_EXIT_CODES = {"time-limit": EXIT_TIME_LIMIT, "hang": 1}  # whatever the launcher's was


class Supervisor:
    """Its process holds the run folder's lock, and keeps it until it ends."""

    def __init__(self, payload: JobPayload, launcher: LauncherStarter | None = None) -> None:
        os.umask(payload.umask)
        self._payload, self._run = payload, payload.run
        self._wake_up = WakeUpTimer()  # Stop and the time limit need this process to run
        self._id = ProcessId.of(os.getpid())
        self._mask = _masker(payload)
        self._machine, self._clock = StateMachine(payload.run, self._mask), JobClock()
        CHANGES.watch(self._run.active_folders(), remote_writers=payload.spec.options.slurm)
        self._for_stop = Poller(STOP_EVERY)
        self._driver = driver_for(payload, launcher)
        self._next_heartbeat = 0.0
        self._stopped_because = ""
        self._failure: Failure | None = None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        exit_status = self._poll()
        # Only now, so that the launcher does not wait for the metrics' readers to load.
        from nblaunch.supervisor.hang_timeout import HangTimeout
        from nblaunch.supervisor.observer import Observer
        from nblaunch.supervisor.trouble import TroubleReporter

        self._observer = Observer(self._payload)
        self._time_limit = TimeLimit(self._payload, self._observer.events)
        self._hang_timeout = HangTimeout(self._payload, self._observer, self._mask)
        self._trouble = TroubleReporter(self._payload, self._observer)
        while exit_status is None:
            began = time.process_time()
            self._update_status()
            self._heartbeat()
            caught_up = self._observer.read_output(self._machine.status, TICK)
            self._check_limits()
            if caught_up:
                # However many ranks there are to watch, leave the cores to them.
                time.sleep(min(1.0, max(TICK, 10 * (time.process_time() - began))))
            exit_status = self._poll()
        self._finish(exit_status)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._machine.status.slurm_job:  # a hub that ends idle servers must not cancel it
            os._exit(0)
        self._stopped_because = f"The supervisor received {signal.Signals(number).name}."

    def _check_limits(self) -> None:
        """The ranks end with the supervisor, so an error here must not end it."""
        if not self._stopped_because and not self._failure:
            with log_failure("check the job's limits", Exception):
                failure = self._time_limit.check(self._machine.status)
                self._failure = failure or self._hang_timeout.check()
                self._trouble.check(self._hang_timeout.restarts())

    def _read_stop_request(self) -> None:
        if STOP.is_made(self._run) or not self._run.lock_file.exists():
            self._stopped_because = STOP.read(self._run) or "Stopped on request."

    def _poll(self) -> ExitStatus | None:
        if self._for_stop.is_due():
            self._read_stop_request()
        if self._stopped_because or self._failure:
            self._driver.stop()
        try:
            return self._driver.poll()
        except Exception as error:
            logger.exception("The job's driver failed")
            if self._failure:  # it cannot even stop; what it started ends with this process
                return ExitStatus(1)
            trace = "" if isinstance(error, LaunchError) else traceback.format_exc()
            self._failure = Failure("launch-error", str(error), traceback=trace)
            return None

    def _update_status(self) -> None:
        """A driver knows that it has started a process, but only a rank shows that the job runs."""
        self._observer.read_events()
        progress, ranks = self._driver.progress(), self._observer.events.latest()
        if progress.state == "starting" and (ranks or self._machine.status.state == "running"):
            progress = replace(progress, state="running")
        if progress.state != self._machine.status.state:
            CHANGES.note()
        notes = (*progress.notes, *self._observer.notes(), *self._hang_timeout.notes())
        progress = replace(
            progress,
            started=self._clock.started(progress),
            detail=progress.detail or self._time_limit.detail,
            notes=tuple(dict.fromkeys(filter(None, notes))),
        )
        self._machine.set_state(
            **vars(progress),
            attempt=ranks[0].attempt if ranks else 0,
            hang=self._observer.activity.hang,
            supervisor=self._id,
        )

    def _heartbeat(self) -> None:
        """For readers on other hosts, which may not see the lock, and for whoever stops the job."""
        self._wake_up.renew()
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_EVERY
            with log_failure("touch the lock file"):
                os.utime(self._run.lock_file)

    def _finish(self, exit_status: ExitStatus) -> None:
        ended, code = time.time(), exit_status.code
        self._observer.events.refresh()
        stopped = exit_status.stopped or self._stopped_because
        failure = self._failure
        if not stopped and not failure:
            failure = self._hang_timeout.failure() if code else None
            failure = failure or exit_status.failure
        if code and not stopped and not failure:
            failure = self._observer.find_cause(code)
        if failure:
            code = _EXIT_CODES.get(failure.kind, code or 1)
        elif stopped:
            code = EXIT_STOPPED
        self._observer.check_for_losses()
        self._update_status()
        self._machine.set_state(
            "failed" if failure else "stopped" if stopped else "succeeded",
            detail="" if failure else stopped,
            ended=ended,
            exit_code=128 - code if code < 0 else code,
            failure=failure,
            hang="",
        )
        self._observer.finish()
        notify_end(self._payload, self._machine.status.state, failure)


def _masker(payload: JobPayload) -> Masker:
    """The payload of an adopted job has no secrets, so they are known by their fingerprints."""
    fingerprints: tuple[str, ...] = ()
    with log_failure("read the fingerprints of secrets", LaunchError):
        fingerprints = payload.run.manifest().fingerprints
    known = known_secrets(payload.spec, payload.environ)
    return Masker(known, Fingerprints(payload.run, fingerprints))
