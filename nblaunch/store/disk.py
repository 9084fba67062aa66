"""How much of the disk run folders take, and the warnings when that is much or the disk is low."""

import contextlib
import functools
import os
import shutil
import stat
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.store.folder import RunFolder
from nblaunch.system.blobs import BlobStore, size_on_disk
from nblaunch.system.files import stat_of

LARGE_HOME = 10 * 10**9
# A disk is low with less than the first free, or with less than both of the others.
_ALWAYS_LOW, _LOW_BYTES, _LOW_SHARE = 10**9, 10 * 10**9, 0.05
_TIME_PER_CALL, _MAX_AGE = 0.02, 5.0  # seconds
_FILES_PER_CALL, _SHARE_AT_FIRST = 100, 0.02  # at least; of the time since a measurement began
_CPU_SHARE = 0.005  # for measuring a folder again and again


@dataclass(frozen=True)
class DiskUsage:
    size: int  # the bytes of a run folder
    shared: int  # those of them that another job has too, so that deleting it does not free them

    def to_json(self) -> dict[str, int]:
        return {"size_bytes": self.size, "shared_bytes": self.shared}


def usages(runs: Iterable[RunFolder]) -> dict[RunFolder, DiskUsage]:
    blobs_of = functools.cache(lambda home: BlobStore.in_home(home).inodes())
    return {run: _usage(run, blobs_of(_home_of(run))) for run in runs}


def freed_by_deleting(run: RunFolder) -> int:
    """At once. Its blobs stay until `BlobStore.free_unused`."""
    usage = _usage(run, set())
    return usage.size - usage.shared


def describe_total(runs: Sequence[RunFolder]) -> str:
    total = format_size(sum(_sizes(run.path for run in runs)))
    return f"{total} on disk for {count(len(runs), 'job')}, with shared data counted once."


def disk_warnings(run: RunFolder) -> list[str]:
    """For a job's view, which may ask many times a second."""
    home, warnings = _home_of(run), []
    advice = "`nblaunch ls --all` shows each job's size, and `nblaunch clean` deletes ended jobs."
    if (in_home := _meter(home).size()) > LARGE_HOME:
        in_run = _meter(run.path).size()
        part = f" This job's run folder has {format_size(in_run)}." if in_run > in_home / 10 else ""
        warnings.append(f"{home} holds {format_size(in_home)} or more.{part} {advice}")
    if (free := _free_if_low(run.path, time.monotonic() // _MAX_AGE)) is not None:
        warnings.append(
            f"The disk that holds {home} has only {format_size(free)} free. Once it is full, jobs "
            f"lose their logs, metrics and results. {'' if warnings else advice}".strip()
        )
    return warnings


class _Meter:
    """Measures a folder a little at each call, since it may hold thousands of jobs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()  # each view has a thread
        self._measured = 0
        self._start()

    def size(self) -> int:
        """The last whole measurement, or what the next one has found so far if that is more."""
        with self._lock:
            began = time.monotonic()
            if self._expiry and (began > self._expiry or self._version != self._runs_version()):
                self._start()
            if not self._expiry:
                self._go_on(began)
            return max(self._measured, self._found)

    def _start(self) -> None:
        self._version = self._runs_version()
        self._rest = _sizes([self._folder / "runs", self._folder])  # the first may be a link
        self._found, self._seconds, self._started = 0, 0.0, time.monotonic()
        self._expiry: float | None = None  # while it measures

    def _go_on(self, began: float) -> None:
        """At first it takes little time, since a job that has just been added needs the cores."""
        seconds = min(_TIME_PER_CALL, _SHARE_AT_FIRST * (began - self._started))
        for number, size in enumerate(self._rest):
            self._found += size
            if number >= _FILES_PER_CALL and time.monotonic() > began + seconds:
                self._seconds += seconds
                return
        self._measured = self._found
        self._expiry = began + max(_MAX_AGE, self._seconds / _CPU_SHARE)

    def _runs_version(self) -> int:
        """It changes when a job is added or deleted."""
        return stat_of(self._folder / "runs").st_mtime_ns


_meter = functools.lru_cache(maxsize=64)(_Meter)


@functools.lru_cache(maxsize=64)
def _free_if_low(path: Path, period: float) -> int | None:
    with contextlib.suppress(OSError):
        total, _, free = shutil.disk_usage(path)
        # Some network file systems report a size of 0.
        if total and free < max(_ALWAYS_LOW, min(_LOW_BYTES, _LOW_SHARE * total)):
            return free
    return None


def _home_of(run: RunFolder) -> Path:
    return run.path.parent.parent


def _usage(run: RunFolder, blobs: set[int]) -> DiskUsage:
    found = list(walk(run.path))
    links = Counter(file.st_ino for file in found)
    size = shared = 0
    for inode, file in {file.st_ino: file for file in found}.items():
        size += size_on_disk(file)
        if stat.S_ISREG(file.st_mode) and file.st_nlink > links[inode] + (inode in blobs):
            shared += size_on_disk(file)
    return DiskUsage(size, shared)


def _sizes(folders: Iterable[Path]) -> Iterator[int]:
    """A size for each file. It is 0 for a further link to one."""
    seen: set[tuple[int, int]] = set()
    for folder in folders:
        for file in walk(folder):
            identity = file.st_dev, file.st_ino
            yield 0 if identity in seen else size_on_disk(file)
            seen.add(identity)


def walk(folder: Path | str) -> Iterator[os.stat_result]:
    """The folder and all below it, but for what cannot be read or is deleted meanwhile."""
    try:
        yield os.stat(folder)
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path)
            else:
                yield entry.stat(follow_symlinks=False)
