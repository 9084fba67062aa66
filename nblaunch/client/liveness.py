"""Tells a job that runs from one whose supervisor has died."""

from __future__ import annotations

import socket
import time
from dataclasses import replace

from nblaunch.store import locks
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, Manifest, Status
from nblaunch.supervisor.slurm.adoption import adopt

_HEARTBEAT_PATIENCE = 120.0  # NFS may show a file's time a minute late


def is_supervised(run: RunFolder, manifest: Manifest) -> bool:
    if locks.is_held(run.lock_file):
        return True
    elsewhere = manifest.host != socket.gethostname()  # where not every file system shares locks
    return elsewhere and time.time() - _last_heartbeat(run) < _HEARTBEAT_PATIENCE


def status_of(run: RunFolder, manifest: Manifest) -> Status:
    supervised = is_supervised(run, manifest)  # first: a supervisor writes, and then lets go
    status = run.status() or Status()
    if status.state == "starting" and run.ranks():  # their output shows before the next status does
        status = replace(status, state="running")
    if status.state in ENDED or supervised:
        return status
    if not run.manifest_file.exists():
        return replace(status, state="lost", detail="The run folder was deleted.")
    if status.slurm_job and adopt(run, manifest):
        return status
    detail = f"The job's supervisor on {manifest.host} is gone, and left no record of an end."
    return replace(status, state="lost", detail=detail, ended=_last_heartbeat(run), hang="")


def _last_heartbeat(run: RunFolder) -> float:
    try:
        return run.lock_file.stat().st_mtime
    except OSError:
        return 0.0
