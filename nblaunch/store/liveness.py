"""Lost jobs, whose supervisor died before it recorded an end: how to know one, and to end it."""

import os
import shutil
import socket
import time
from dataclasses import replace

from nblaunch.spec import variables
from nblaunch.store.events import RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, Status
from nblaunch.system import locks
from nblaunch.system.files import stat_of
from nblaunch.system.processes import ProcessId, all_processes, started_with, subtrees
from nblaunch.system.termination import terminate

HEARTBEAT_EVERY = 5.0  # seconds
HEARTBEAT_TIMEOUT = 120.0  # NFS may show a file's time a minute late


def is_supervised(run: RunFolder, host: str) -> bool:
    """`host` is the supervisor's. Its heartbeat counts where its lock may not be visible.

    Not every file system shows a lock to other hosts, and some have no locks at all.
    """
    held = locks.query(run.lock_file)
    if held or (held is not None and host == socket.gethostname()):
        return held
    return time.time() - stat_of(run.lock_file).st_mtime < HEARTBEAT_TIMEOUT


def is_waiting(run: RunFolder) -> bool:
    """Whether it is a point that has no supervisor yet. Its lock is then a link to its sweep's."""
    return os.path.islink(run.lock_file)


def current_status(run: RunFolder, host: str) -> Status:
    supervised = is_supervised(run, host)  # first: a supervisor writes, and then frees its lock
    status = run.status() or Status()
    if status.state in ENDED:
        return status
    if supervised:
        running = status.state == "starting" and run.ranks()  # they print before the next status
        return replace(status, state="running") if running else status
    if not run.manifest_file.exists():
        return replace(status, state="lost", detail="The run folder was deleted.")
    detail = f"The job's supervisor on {host} is gone, and left no record of an end."
    if is_waiting(run):
        detail = f"The process of its sweep on {host} is gone, so the job has never started."
    return replace(
        status, state="lost", detail=detail, ended=stat_of(run.lock_file).st_mtime, hang=""
    )


def end_leftovers(run: RunFolder, grace: float) -> None:
    """End what a job still runs on this host, after its supervisor or node agent has died."""
    host = socket.gethostname()
    nodes = {number: node for number, node in run.nodes().items() if node.host == host}
    known = {rank.id for rank in RankEvents(run).refresh().latest() if rank.host == host}
    known |= {ProcessId(*process) for node in nodes.values() for process in node.processes.items()}

    def find() -> list[ProcessId]:
        processes = all_processes()
        roots = (
            process.pid
            for process in processes
            if process.id in known or started_with(process, variables.RUN, str(run.path))
        )
        found = [process.id for process in subtrees(roots, processes)]
        known.update(found)  # a child stays known when its parent ends first
        return found

    terminate(find, grace)
    for link in map(run.runtime_link, nodes):
        if link.is_symlink():  # of a bash script
            shutil.rmtree(link.readlink(), ignore_errors=True)
