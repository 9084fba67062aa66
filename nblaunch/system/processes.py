"""Finds processes and signals them. A pid gets reused, so each is known by its start time too."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nblaunch.system.files import bytes_of

_HAS_PROC = sys.platform == "linux"  # there psutil is not needed, which other hosts may lack
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


class ProcessId(NamedTuple):
    pid: int
    start_time: float

    @staticmethod
    def of(pid: int) -> ProcessId:
        process = inspect(pid)
        return process.id if process else ProcessId(pid, 0)

    def is_alive(self) -> bool:
        process = inspect(self.pid)
        return process is not None and process.id == self

    def send(self, signal: int) -> bool:
        """Signal this very process. False if it has ended, or belongs to another user."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.is_alive():
                os.kill(self.pid, signal)
                return True
        return False


@dataclass(frozen=True)
class Process:
    pid: int
    start_time: float
    parent: int
    pgid: int
    cpu_seconds: float
    memory_bytes: int

    @property
    def id(self) -> ProcessId:
        return ProcessId(self.pid, self.start_time)


def inspect(pid: int) -> Process | None:
    """The living process with this pid."""
    return _from_proc(pid) if _HAS_PROC else _from_psutil(pid)


def listing() -> dict[int, int]:
    """Every pid, with a number that is new when the pid is used again, or else with 0."""
    if _HAS_PROC:
        return {int(e.name): e.inode() for e in os.scandir("/proc") if e.name.isdigit()}
    import psutil

    return dict.fromkeys(psutil.pids(), 0)


def all_processes() -> list[Process]:
    return list(filter(None, map(inspect, listing())))


def subtrees(roots: Iterable[int], processes: Iterable[Process]) -> Iterator[Process]:
    """Those of `processes` that are roots or descend from one."""
    children: dict[int, list[Process]] = {}
    seen = set(roots)
    pending = []
    for process in processes:
        children.setdefault(process.parent, []).append(process)
        if process.pid in seen:
            pending.append(process)
    while pending:
        yield (process := pending.pop())
        pending += [child for child in children.pop(process.pid, ()) if child.pid not in seen]


def command(pid: int) -> list[str]:
    """The words that a process was started with; none if it is gone."""
    if _HAS_PROC:
        return os.fsdecode(bytes_of(f"/proc/{pid}/cmdline")).split("\0")[:-1]
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def started_with(process: Process, name: str, value: str) -> bool:
    """Whether the process began with this environment variable. Known on Linux only."""
    variables = bytes_of(f"/proc/{process.pid}/environ").split(b"\0")
    return os.fsencode(f"{name}={value}") in variables


def _from_proc(pid: int) -> Process | None:
    fields = _stat_line(pid).rpartition(b")")[2].split()
    # A process whose first thread has ended shows as a zombie while its others still hold files.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    cpu = (int(fields[11]) + int(fields[12])) / _TICKS
    return Process(
        pid, int(fields[19]), int(fields[1]), int(fields[2]), cpu, int(fields[21]) * _PAGE
    )


def _stat_line(pid: int) -> bytes:
    """With a third of the system calls that `open` makes. Empty if the process is gone."""
    with contextlib.suppress(OSError):
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    return b""


def _from_psutil(pid: int) -> Process | None:
    import psutil

    try:
        p = psutil.Process(pid)
        if p.status() == psutil.STATUS_ZOMBIE:
            return None
        cpu = sum(p.cpu_times()[:2])
        return Process(pid, p.create_time(), p.ppid(), os.getpgid(pid), cpu, p.memory_info().rss)
    except (psutil.Error, OSError):
        return None
