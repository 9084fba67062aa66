"""Run folders that hold no job: their launch was killed, or their job.json is damaged."""

import os
import re
import socket
import time

from nblaunch.errors import LaunchError
from nblaunch.store.disk import walk
from nblaunch.store.events import RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, FORMAT, Status
from nblaunch.system import locks
from nblaunch.system.files import bytes_of

_JOB_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_FORMAT = re.compile(rb'"format":\s*(\d{1,9})')  # it can be read in a file that was cut short
_QUIET_SECONDS = 120.0  # a supervisor touches its lock far more often, but NFS may show that late


def holds_no_job(run: RunFolder) -> bool:
    """Never for a folder that nblaunch did not make, may not read, or made in a newer format."""
    if not (_JOB_ID.fullmatch(run.path.name) and os.path.isdir(run.path)):
        return False
    try:
        found = _FORMAT.search(run.manifest_file.read_bytes())
        if not found or int(found[1]) <= FORMAT:
            run.manifest()
    except (FileNotFoundError, LaunchError):
        return True
    except OSError:
        pass
    return False


def why_in_use(run: RunFolder) -> str:
    """For a folder that holds no job. Empty if it is known that no process uses it."""
    held, host = locks.query(run.lock_file), socket.gethostname()
    status = run.status() or Status()
    if held:
        return "its job is being launched, or is running"
    if status.state in ENDED:
        return ""
    if status.slurm_job:
        return f"Slurm job {status.slurm_job} may still use it"
    if any(rank.host == host and rank.id.is_alive() for rank in RankEvents(run).refresh().latest()):
        return "its ranks are still running"
    # A launch takes the lock, and then writes its host's name there.
    is_free = held is False and bytes_of(run.lock_file) == host.encode()
    if is_free or time.time() - last_change(run) > _QUIET_SECONDS:
        return ""
    return "it has changed in the last two minutes, so a process may still use it"


def last_change(run: RunFolder) -> float:
    return max((file.st_mtime for file in walk(run.path)), default=0.0)
