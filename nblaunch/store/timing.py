"""timing/rank-N.json: how long a rank's recent steps took, and its peak memory."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nblaunch.store.folder import RunFolder
from nblaunch.system.files import read_record, stat_of


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """The seconds of one optimizer step, and of its parts. None means not seen."""

    step: float
    data: float | None = None  # waiting for the DataLoader
    optimizer: float | None = None
    communication: float = 0.0  # waiting in collectives, as far as the hooks see it
    preempted: float = 0.0  # ready to run while other processes had the CPU, outside collectives

    @property
    def work(self) -> float:
        """The time that the rank would need if it waited neither for others nor for a CPU."""
        return self.step - self.communication - self.preempted


@dataclass(frozen=True)
class PeakMemory:
    bytes: int
    kind: Literal["allocated", "resident"]  # a GPU's tensors, or all of a CPU rank's process


@dataclass(frozen=True, kw_only=True)
class RankTiming:
    """The rank's hooks replace it every few seconds, so it does not grow with the run."""

    launch: int = 0
    attempt: int = 0
    steps: int = 0  # that the figures come from
    median: StepTime | None = None
    mean: StepTime | None = None
    halves: tuple[StepTime, ...] = ()  # the means of the earlier steps, and of the later ones
    work_deviation: float = 0.0  # the standard deviation of a step's `work`
    samples: float | None = None  # in a mean step
    tokens: float | None = None
    memory: PeakMemory | None = None
    card: str = ""  # the name of its GPU


def read_timings(run: RunFolder) -> dict[int, RankTiming]:
    """By rank, of the newest attempt that has made a step."""
    found = {rank: timing for rank in run.timed_ranks() if (timing := _read(run.timing(rank)))}
    newest = max(((timing.launch, timing.attempt) for timing in found.values()), default=None)
    return {rank: each for rank, each in found.items() if (each.launch, each.attempt) == newest}


def peak_memory(run: RunFolder) -> PeakMemory | None:
    """The highest over the ranks. None until one of them has made an optimizer step."""
    return highest_memory(read_timings(run).values())


def highest_memory(timings: Iterable[RankTiming]) -> PeakMemory | None:
    """If only some ranks train on a GPU, it is the highest of those."""
    peaks = (timing.memory for timing in timings if timing.memory)
    return max(peaks, key=lambda peak: (peak.kind == "allocated", peak.bytes), default=None)


def _read(path: Path) -> RankTiming | None:
    stat = stat_of(path)
    return _read_version(path, stat.st_ino, stat.st_mtime_ns, stat.st_size)


@functools.lru_cache(maxsize=4096)  # a view asks several times a second
def _read_version(path: Path, *_version: int) -> RankTiming | None:
    return read_record(path, RankTiming)
