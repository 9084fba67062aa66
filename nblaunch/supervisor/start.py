"""Starts a job's supervisor: as a fork of the forkserver if it can, or else as a new process."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.registry import backend_for
from nblaunch.backends.warm.offers import IMPORT_TIMEOUT, IMPORTING, NOT_READY
from nblaunch.errors import LaunchError
from nblaunch.forkserver import client
from nblaunch.spec.codec import from_json, to_json
from nblaunch.spec.variables import check_timeouts
from nblaunch.store.folder import RunFolder
from nblaunch.store.job import StoredJob
from nblaunch.store.records import ENDED, Status
from nblaunch.store.requests import STOP
from nblaunch.supervisor.loop import Supervisor
from nblaunch.supervisor.state import StateMachine
from nblaunch.system import locks
from nblaunch.system.log import start_logging
from nblaunch.system.processes import ProcessId

_WAIT_IN_CELL = 0.25  # seconds, for a forkserver that is still importing
_MOST_ADOPTIONS = 5  # or a supervisor that cannot live here would be started without end
_adoptions: Counter[RunFolder] = Counter()


def start_supervisor(payload: JobPayload, lock: int) -> None:
    """Pass on the payload and the run folder's lock, so that the lock is never free."""
    check_timeouts(payload.job_environ)
    reason = payload.cold_because or client.why_never_warm(payload)
    if not reason:
        answer = client.offer(payload, lock, _WAIT_IN_CELL)
        if answer.taken_by:
            return
        if client.starts_ranks(payload):
            reason = answer.cold_because
        elif payload.group_folder:
            reason = "its ranks are running already"
    text = to_json(replace(payload, cold_because=reason))
    spawn_detached(str(__package__), text, payload.run, payload.environ, lock)


def supervise_cold(text: bytes, lock: int) -> None:
    """In the new process. Waiting for the forkserver is quicker than importing in every rank."""
    start_logging()
    payload = from_json(JobPayload, text)
    if not payload.cold_because and client.starts_ranks(payload):
        StateMachine(payload.run).set_state(
            "starting", detail=IMPORTING, supervisor=ProcessId.of(os.getpid())
        )
        answer = client.offer(payload, lock, IMPORT_TIMEOUT, lambda: STOP.is_made(payload.run))
        if answer.taken_by:
            return
        payload = replace(payload, cold_because=answer.cold_because or NOT_READY)
    Supervisor(payload).run()


def adopt(job: StoredJob) -> bool:
    """Start another supervisor for a Slurm job that has outlived its own. False if that fails.

    The new one needs no secret, since it starts nothing.
    """
    run, spec = job.run, job.manifest.spec
    if _adoptions[run] >= _MOST_ADOPTIONS or not shutil.which("squeue"):
        return False
    payload = JobPayload(
        path=str(run.path),
        spec=spec,
        plan=job.manifest.plan,
        environ=dict(os.environ),
        cold_because=backend_for(spec).cold_because,
    )
    try:
        with locks.acquire(run.lock_file, wait=False) as lock:
            if (run.status() or Status()).state not in ENDED:
                _adoptions[run] += 1
                start_supervisor(payload, lock.fileno())
    except (LaunchError, OSError) as error:
        return isinstance(error, BlockingIOError)  # another process is adopting it
    return True


def spawn_detached(
    package: str, payload: str, run: RunFolder, environ: Mapping[str, str], lock: int
) -> None:
    """Runs a package whose `__main__` reads the payload, and then forks."""
    log_file = run.supervisor_log
    with log_file.open("ab") as log:
        detached = subprocess.run(
            [sys.executable, "-m", package, str(lock)],
            input=payload.encode(),
            stdout=log,
            stderr=log,
            cwd=run.path,
            env=environment.inherited(environ),
            pass_fds=[lock],
            start_new_session=True,
        )
    if detached.returncode:
        raise LaunchError(f"The supervisor did not start:\n{log_file.read_text()}")
