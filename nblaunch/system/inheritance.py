"""What a new process gets from its parent, besides its environment variables and its files."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal
from dataclasses import dataclass

from nblaunch.system.files import bytes_of

_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
# Those that a shell or `nohup` may ignore, and those that our own processes handle.
_SIGNALS = [signal.Signals[f"SIG{n}"] for n in "HUP INT QUIT TERM USR1 USR2 URG CONT".split()]  # noqa: SIM905
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """The part that a process can change, so that a fork of one process can stand for another's."""

    cwd: str
    umask: int
    limits: dict[int, tuple[int, int]]
    ignored_signals: tuple[int, ...]

    @staticmethod
    def current(cwd: str | None = None) -> Inheritance:
        return Inheritance(
            cwd=cwd or os.getcwd(),
            umask=current_umask(),
            limits=resource_limits(),
            ignored_signals=tuple(n for n in _SIGNALS if signal.getsignal(n) is signal.SIG_IGN),
        )

    def adopt(self) -> None:
        """The signals must have been reset."""
        os.chdir(self.cwd)
        os.umask(self.umask)
        for kind, limit in self.limits.items() - resource_limits().items():
            resource.setrlimit(kind, limit)
        for number in self.ignored_signals:
            signal.signal(number, signal.SIG_IGN)


def reset_signals() -> None:
    """As they are in a new Python whose parent ignores none."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def current_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def resource_limits() -> dict[int, tuple[int, int]]:
    return {kind: resource.getrlimit(kind) for kind in _LIMITS}


def fixed_context(pid: int) -> dict[str, object]:
    """The part that a fork cannot take on, or that libraries read as they load. Linux only."""
    status, folder = bytes_of(f"/proc/{pid}/status"), f"/proc/{pid}"
    return {
        "user or group": re.findall(rb"^(?:Uid|Gid|Groups):.*", status, re.MULTILINE),
        "set of CPUs": sorted(os.sched_getaffinity(pid)),
        "NUMA policy": _numa_policy(folder),
        "priority": (os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid)),
        "stack size": re.findall(rb"stack size +(\w+)", bytes_of(f"{folder}/limits")),
        "namespace": [os.readlink(f"{folder}/ns/{name}") for name in ("mnt", "net", "pid")],
        "cgroup": bytes_of(f"{folder}/cgroup"),
    }


def _numa_policy(folder: str) -> list[bytes]:
    """It reads no more than the first line, since Linux walks a mapping's pages for each."""
    with contextlib.suppress(OSError), open(f"{folder}/numa_maps", "rb", buffering=0) as file:
        return file.read(40).split()[1:2]
    return []


def memory_limit() -> int:
    """In bytes: that of the container, or else the machine's memory."""
    limits = (int(text) for text in map(bytes_of, _MEMORY_LIMITS) if text.strip().isdigit())
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
