"""What a sweep of 1,000 points costs while they wait for their devices."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import nblaunch
from benchmarks.rows import bound
from nblaunch.backends.queue import cores
from nblaunch.store import disk

POINTS, SETTLE, WINDOW = 1000, 8, 10  # the last two in seconds


def idle() -> None:
    nblaunch.config().params["number"]
    time.sleep(3600)


def waiting_points(folder: Path, repeats: int) -> Iterator[str]:
    """They cost the sweep's process and one queued supervisor. One more point holds all cores."""
    options = {"params": {"number": 0}, "nproc": cores(), "devices": "cpu", "prune": True}
    nblaunch.launch(print).wait()  # so that the forkserver's start is not measured
    began = time.perf_counter()
    runs = nblaunch.sweep(idle, {"number": range(POINTS + 1)}, **options)
    seconds = time.perf_counter() - began
    try:
        while not (runs[0].state == "running" and runs[1].status().supervisor):
            assert not runs[0].ended, runs[0].failure
            time.sleep(0.2)
        time.sleep(SETTLE)
        statuses = [runs.status(), *(job.status() for job in runs[1:])]
        assert [status.state for status in statuses[1:]] == ["queued"] * POINTS
        processes = [psutil.Process(each.supervisor[0]) for each in statuses if each.supervisor]
        shares = [_share_of_a_core(processes) for _ in range(repeats)]
        # The supervisor is a fork, and shares torch with the forkserver, which is there anyway.
        own, *forks = (process.memory_full_info() for process in processes)
        memory = own.rss + sum(fork.uss for fork in forks)
        usages = disk.usages(job.run for job in runs[1:]).values()
        on_disk = sum(each.size - each.shared for each in usages) + max(e.shared for e in usages)
    finally:
        runs.stop()
    yield bound(f"Memory for {POINTS:,} waiting points", [memory], "MB", 200)
    yield bound(f"CPU for {POINTS:,} waiting points", shares, "% of a core", 3)
    yield bound(f"Disk for {POINTS:,} waiting points", [on_disk], "MB", 50)
    yield bound(f"`sweep()` of {POINTS:,} points returns", [seconds], "s", 20)


def _share_of_a_core(processes: list[psutil.Process]) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, began = used(), time.monotonic()
    time.sleep(WINDOW)
    return (used() - before) / (time.monotonic() - began)
