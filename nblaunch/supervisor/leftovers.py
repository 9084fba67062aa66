"""Ends the processes of a job whose owner on this host has died."""

from __future__ import annotations

import shutil
import signal
import socket
import time

from nblaunch.spec import variables
from nblaunch.store import processes
from nblaunch.store.events import Ranks
from nblaunch.store.folder import RunFolder
from nblaunch.store.processes import Process


def end_leftovers(run: RunFolder, grace: float) -> None:
    """End what a lost job still runs on this host."""
    here = socket.gethostname()
    known = {(life.pid, life.born) for life in Ranks(run).refresh().latest() if life.host == here}
    nodes = {number: node for number, node in run.nodes().items() if node.host == here}
    known |= {process for node in nodes.values() for process in node.processes.items()}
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
    for link in map(run.stage_link, nodes):
        if link.is_symlink():  # of a bash script
            shutil.rmtree(link.readlink(), ignore_errors=True)


def _leftovers(run: RunFolder, known: set[tuple[int, float]]) -> list[Process]:
    everyone = processes.everyone()
    roots = [
        process.pid
        for process in everyone
        if (process.pid, process.born) in known
        or processes.started_with(process, variables.RUN, str(run.path))
    ]
    return list(processes.family(roots, everyone))
