"""What each rank uses of the node: CPU, memory and GPU."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from nblaunch.store.processes import Process
from nblaunch.store.records import Usage


class Meter:
    def __init__(self) -> None:
        self._before: dict[int, tuple[float, float]] = {}

    def read(self, pid: int, processes: Sequence[Process], gpu: str | None) -> Usage:
        """The use of a rank's processes since the last reading."""
        now, seconds = time.monotonic(), sum(process.cpu_seconds for process in processes)
        then, before = self._before.get(pid, (now, seconds))
        self._before[pid] = now, seconds
        gpu_percent, gpu_memory = _gpu_use(gpu) if gpu else (None, None)
        return Usage(
            cpu_percent=round(100 * max(0, seconds - before) / (now - then)) if now > then else 0,
            memory_bytes=sum(process.memory_bytes for process in processes),
            gpu_percent=gpu_percent,
            gpu_memory_bytes=gpu_memory,
        )


def oom_kills() -> int:
    """How often the kernel's OOM killer has struck in our cgroup, or else on this machine."""
    counters = [Path("/proc/vmstat")]
    for line in _lines(Path("/proc/self/cgroup")):
        if line.startswith("0::"):
            counters.insert(0, Path(f"/sys/fs/cgroup{line[3:]}/memory.events"))
    counts = (line for path in counters for line in _lines(path) if line.startswith("oom_kill "))
    return int(next(counts, "oom_kill 0").split()[1])


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _gpu_use(gpu: str) -> tuple[float | None, int | None]:
    try:
        import pynvml
    except ImportError:  # a host that has no nblaunch of its own
        return None, None
    try:
        pynvml.nvmlInit()
        if gpu.isdigit():
            card = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        else:
            card = pynvml.nvmlDeviceGetHandleByUUID(gpu)
        busy = pynvml.nvmlDeviceGetUtilizationRates(card).gpu
        return busy, pynvml.nvmlDeviceGetMemoryInfo(card).used
    except pynvml.NVMLError:
        return None, None
