"""Processes as a run folder names them: by pid and start time, since a bare pid gets reused."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    born: float
    parent: int
    group: int
    cpu_seconds: float
    memory_bytes: int


def inspect(pid: int) -> Process | None:
    """The living process with this pid. Linux needs no psutil, which other hosts may lack."""
    return _from_proc(pid) if _HAS_PROC else _from_psutil(pid)


def is_alive(pid: int, born: float) -> bool:
    process = inspect(pid)
    return process is not None and process.born == born


def send(pid: int, born: float, signal: int) -> bool:
    """Signal that very process, if it still lives."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if is_alive(pid, born):
            os.kill(pid, signal)
            return True
    return False


def everyone() -> list[Process]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()] if _HAS_PROC else _pids()
    return [process for process in map(inspect, pids) if process]


def family(roots: Iterable[int], processes: Iterable[Process]) -> Iterator[Process]:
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
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
        return []
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def started_with(process: Process, name: str, value: str) -> bool:
    """Whether the process began with this variable. Known on Linux only."""
    try:
        with open(f"/proc/{process.pid}/environ", "rb") as file:
            return os.fsencode(f"{name}={value}") in file.read().split(b"\0")
    except OSError:
        return False


def _from_proc(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    # A process whose first thread has ended shows as a zombie while its others still hold files.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    cpu = (int(fields[11]) + int(fields[12])) / _TICKS
    return Process(
        pid, int(fields[19]), int(fields[1]), int(fields[2]), cpu, int(fields[21]) * _PAGE
    )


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


def _pids() -> list[int]:
    import psutil

    return psutil.pids()


_HAS_PROC = sys.platform == "linux"
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
