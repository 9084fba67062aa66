"""The supervisor's loop: poll the driver, stop the job when that is due, and record its end."""

import os
import signal
import time
import traceback
from dataclasses import replace

from nblaunch.backends.base import TICK, Backend, ExitStatus
from nblaunch.backends.payload import JobPayload
from nblaunch.errors import Failure, LaunchError
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.secrets import Masker
from nblaunch.store.job import Fingerprints
from nblaunch.store.records import EXIT_STOPPED, EXIT_TIME_LIMIT
from nblaunch.store.requests import STOP
from nblaunch.supervisor.state import StateMachine
from nblaunch.system.log import log_failure, logger
from nblaunch.system.processes import ProcessId
from nblaunch.system.wakeup import WakeUpTimer

_HEARTBEAT_EVERY = 5.0


class Supervisor:
    """Its process holds the run folder's lock, and keeps it until it ends."""

    def __init__(self, payload: JobPayload, backend: Backend) -> None:
        os.umask(payload.umask)
        self._payload, self._run = payload, payload.run
        self._wake_up = WakeUpTimer()  # Stop and the time limit need this process to run
        self._id = ProcessId.of(os.getpid())
        self._machine = StateMachine(payload.run, _masker(payload))
        self._driver = backend.drive(payload)
        self._next_heartbeat = 0.0
        self._stopped_because = ""
        self._failure: Failure | None = None
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        exit_status = self._poll()
        # Only now, so that the launcher does not wait for the metrics' readers to load.
        from nblaunch.supervisor.observer import Observer

        self._observer = Observer(self._payload)
        while exit_status is None:
            began = time.process_time()
            self._update_status()
            self._heartbeat()
            if self._observer.read_output(self._machine.status, TICK):
                # However many ranks there are to watch, leave the cores to them.
                time.sleep(min(1.0, max(TICK, 10 * (time.process_time() - began))))
            exit_status = self._poll()
        self._finish(exit_status)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._machine.status.slurm_job:  # a hub that ends idle servers must not cancel it
            os._exit(0)
        self._stopped_because = f"The supervisor received {signal.Signals(number).name}."

    def _poll(self) -> ExitStatus | None:
        status, limit = self._machine.status, self._payload.spec.options.time_limit
        started = status.state != "queued" and status.started  # a script queues in mid-run
        if STOP.is_made(self._run) or not self._run.lock_file.exists():
            self._stopped_because = STOP.read(self._run) or "Stopped on request."
        elif started and limit and time.time() - started > limit and not self._stopped_because:
            self._failure = Failure(
                kind="time-limit",
                message=f"The job reached its time limit of {limit:g} s.",
                advice="Raise --time-limit, or go on from the last checkpoint with --resume.",
            )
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
        progress, ranks = self._driver.progress(), self._observer.ranks()
        if progress.state == "starting" and (ranks or self._machine.status.state == "running"):
            progress = replace(progress, state="running")
        notes = dict.fromkeys(filter(None, (*progress.notes, *self._observer.notes())))
        self._machine.set_state(
            **vars(replace(progress, notes=tuple(notes))),
            attempt=ranks[0].attempt if ranks else 0,
            hang=self._observer.hang,
            supervisor=self._id,
        )

    def _heartbeat(self) -> None:
        """For readers on other hosts, which may not see the lock, and for whoever stops the job."""
        self._wake_up.renew()
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY
            with log_failure("touch the lock file"):
                os.utime(self._run.lock_file)

    def _finish(self, exit_status: ExitStatus) -> None:
        ended, code = time.time(), exit_status.code
        stopped = exit_status.stopped or self._stopped_because
        failure = self._failure or (None if stopped else exit_status.failure)
        if code and not stopped and not failure:
            failure = self._observer.find_cause(code)
        if failure:
            code = EXIT_TIME_LIMIT if failure.kind == "time-limit" else code or 1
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


def _masker(payload: JobPayload) -> Masker:
    """The payload of an adopted job has no secrets, so they are known by their fingerprints."""
    fingerprints: tuple[str, ...] = ()
    with log_failure("read the fingerprints of secrets", LaunchError):
        fingerprints = payload.run.manifest().fingerprints
    known = known_secrets(payload.spec, payload.environ)
    return Masker(known, Fingerprints(payload.run, fingerprints))
