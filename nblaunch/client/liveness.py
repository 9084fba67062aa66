"""Tells a job that runs from one whose supervisor has died, and clears up after the second."""

from __future__ import annotations

import signal
import socket
import time
from dataclasses import replace

from nblaunch.spec import variables
from nblaunch.store import locks, processes
from nblaunch.store.events import Ranks
from nblaunch.store.folder import RunFolder
from nblaunch.store.processes import Process
from nblaunch.store.records import ENDED, Manifest, Status

_HEARTBEAT_PATIENCE = 120.0  # NFS may show a file's time a minute late


def is_supervised(run: RunFolder, manifest: Manifest) -> bool:
    if locks.is_held(run.lock_file):
        return True
    elsewhere = manifest.host != socket.gethostname()  # where not every file system shares locks
    return elsewhere and time.time() - _last_heartbeat(run) < _HEARTBEAT_PATIENCE


def status_of(run: RunFolder, manifest: Manifest) -> Status:
    supervised = is_supervised(run, manifest)  # first: a supervisor writes, and then lets go
    status = run.status() or Status()
    if status.state in ENDED or supervised:
        return status
    if not run.manifest_file.exists():
        return replace(status, state="lost", detail="The run folder was deleted.")
    detail = f"The job's supervisor on {manifest.host} is gone, and left no record of an end."
    return replace(status, state="lost", detail=detail, ended=_last_heartbeat(run), hang="")


def end_leftovers(run: RunFolder, grace: float) -> None:
    """End what a lost job still runs on this host."""
    here = socket.gethostname()
    known = {(life.pid, life.born) for life in Ranks(run).refresh().latest() if life.host == here}
    for node in run.nodes().values():
        known |= node.processes.items() if node.host == here else set()
    deadline, warned = time.monotonic() + grace, False
    while left := _leftovers(run, known):
        known |= {(process.pid, process.born) for process in left}
        late = time.monotonic() > deadline
        sent = [
            processes.send(process.pid, process.born, signal.SIGKILL if late else signal.SIGTERM)
            for process in (left if late or not warned else ())
        ]
        if late and not any(sent):
            break  # they are another user's now
        warned = True
        time.sleep(0.05)


def _leftovers(run: RunFolder, known: set[tuple[int, float]]) -> list[Process]:
    everyone = processes.everyone()
    roots = [
        process.pid
        for process in everyone
        if (process.pid, process.born) in known
        or processes.started_with(process, variables.RUN, str(run.path))
    ]
    return list(processes.family(roots, everyone))


def _last_heartbeat(run: RunFolder) -> float:
    try:
        return run.lock_file.stat().st_mtime
    except OSError:
        return 0.0
