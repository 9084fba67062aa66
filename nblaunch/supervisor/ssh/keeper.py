"""The process that owns a host's ranks. It outlives a connection, but not a long silence."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nblaunch.store import processes
from nblaunch.store.files import open_for_append, read_record, write_record
from nblaunch.store.processes import Process
from nblaunch.supervisor.member import run_node
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.ssh.workplace import Copy


@dataclass(frozen=True)
class Keeper:
    run: str
    pid: int
    born: float
    grace: float


@dataclass(frozen=True)
class Lodging:
    """The folder of one visit to a host: our library, the run folder, and these."""

    path: Path

    @property
    def heartbeat(self) -> Path:
        """Touched whenever the supervisor calls."""
        return self.path / "heartbeat"

    @property
    def keeper_file(self) -> Path:
        return self.path / "keeper.json"

    @property
    def copy_file(self) -> Path:
        return self.path / "copy.json"

    def take_over(self) -> None:
        """End the last connection's process, which may not notice for hours that it is cut off."""
        file, me = self.path / "visitor.json", processes.inspect(os.getpid())
        if (last := read_record(file, Process)) and last.pid != os.getpid():
            processes.send(last.pid, last.born, signal.SIGKILL)
        with contextlib.suppress(OSError):
            write_record(file, me)

    def clear(self) -> str:
        """Remove every trace of the visit. Gives the folder with what the job wrote, if any."""
        self.take_over()
        copy = read_record(self.copy_file, Copy)
        kept = copy.path if copy and copy.clear() else ""
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.parent.rmdir()
        return kept


def start(order: Order, lodging: Lodging, patience: float) -> Keeper:
    lodging.heartbeat.touch()
    log = open_for_append(order.run.log(f"launcher-{order.node}"))
    if pid := os.fork():
        process = processes.inspect(pid)
        return Keeper(order.path, pid, process.born if process else 0, order.grace)
    try:
        os.setsid()
        for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, stream)
        abandoned = _silence(lodging.heartbeat, patience)
        run_node(order, lambda: order.run.asked("stop") is not None or abandoned())
        while not abandoned():  # the supervisor fetches the rest, and then ends us
            time.sleep(0.5)
        lodging.clear()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _silence(heartbeat: Path, patience: float) -> Callable[[], bool]:
    """By our own clock, since a file server's may differ."""
    stamp, since = 0, time.monotonic()

    def has_lasted() -> bool:
        nonlocal stamp, since
        with contextlib.suppress(OSError):
            if (latest := heartbeat.stat().st_mtime_ns) != stamp:
                stamp, since = latest, time.monotonic()
        return time.monotonic() - since > patience

    return has_lasted
