"""Asks a job to stop, and ends it without its supervisor if that has stopped responding."""

import signal
import socket
import threading
import time
from dataclasses import replace

from nblaunch.store.folder import RunFolder
from nblaunch.store.liveness import end_leftovers, is_waiting
from nblaunch.store.records import ENDED, EXIT_STOPPED, Manifest, Status
from nblaunch.store.requests import STOP
from nblaunch.system.files import stat_of, write_record
from nblaunch.system.log import log_failure
from nblaunch.system.processes import ProcessId

_SILENCE = 15.0  # seconds with no heartbeat, of which a supervisor gives one every five
_CHECK_EVERY = 0.5


def request_stop(run: RunFolder, manifest: Manifest, reason: str = "") -> None:
    """It does not wait. On the supervisor's host, a thread sees to it that the job ends."""
    status = run.status() or Status()
    is_here = manifest.host == socket.gethostname()
    supervisor = ProcessId(*status.supervisor) if status.supervisor and is_here else None
    try:
        STOP.write(run, reason)
    except OSError:
        # At this signal, the supervisor of a Slurm job would leave it running.
        if not supervisor or status.slurm_job or not supervisor.send(signal.SIGTERM):
            raise
    if is_waiting(run):  # only now: its sweep takes the link away, and then looks for a request
        end_waiting(run)
    elif supervisor and supervisor.send(signal.SIGCONT):
        threading.Thread(target=_enforce, args=(run, manifest, supervisor), daemon=True).start()


def end_waiting(run: RunFolder, reason: str = "Stopped on request.") -> None:
    """Stops a point of a sweep that has no supervisor to do that."""
    ended = Status(state="stopped", detail=reason, ended=time.time(), exit_code=EXIT_STOPPED)
    write_record(run.status_file, ended)
    run.lock_file.unlink(missing_ok=True)


def _enforce(run: RunFolder, manifest: Manifest, supervisor: ProcessId) -> None:
    heartbeat, since = 0, time.monotonic()
    while supervisor.is_alive() and (status := run.status()) and status.state not in ENDED:
        if (latest := stat_of(run.lock_file).st_mtime_ns) != heartbeat:
            heartbeat, since = latest, time.monotonic()
        elif time.monotonic() - since > _SILENCE:
            _end_without(supervisor, run, manifest, status)
            return
        supervisor.send(signal.SIGCONT)
        time.sleep(_CHECK_EVERY)


def _end_without(supervisor: ProcessId, run: RunFolder, manifest: Manifest, status: Status) -> None:
    """A job on other machines becomes lost: its hosts end it, or a new supervisor cancels it."""
    end_leftovers(run, manifest.spec.grace)
    is_local = not status.slurm_job and all(n.host == manifest.host for n in run.nodes().values())
    if is_local:
        reason = STOP.read(run) or "Stopped on request."
        detail = f"{reason} The supervisor did not respond, and was killed."
        ended = replace(
            status,
            state="stopped",
            detail=detail,
            ended=time.time(),
            exit_code=EXIT_STOPPED,
            hang="",
        )
        with log_failure("write the status"):  # before the kill, or readers would find it lost
            run.reserve.unlink(missing_ok=True)
            write_record(run.status_file, ended)
    supervisor.send(signal.SIGKILL)
