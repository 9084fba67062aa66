"""The record of each hang that `--hang-timeout` has found, in hangs/hang-N.json."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from nblaunch.store.events import RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import read_record, write_record


@dataclass(frozen=True, kw_only=True)
class Hang:
    time: float
    launch: int
    attempt: int
    step: int | None  # the last one that was seen
    seconds: float  # without progress
    diagnosis: str
    stacks: dict[int, str]  # by rank, as `job.stacks()` gives them

    def was_restarted(self, ranks: RankEvents) -> bool:
        later = (p for each in ranks.processes.values() for p in each if p.attempt > self.attempt)
        return any(process.launch == self.launch for process in later)


def record_hang(run: RunFolder, number: int, hang: Hang) -> None:
    _file(run, number).parent.mkdir(exist_ok=True)
    write_record(_file(run, number), hang)


def recorded_hangs(run: RunFolder) -> list[Hang]:
    records = (read_record(_file(run, number), Hang) for number in itertools.count())
    return list(filter(None, itertools.takewhile(bool, records)))


def _file(run: RunFolder, number: int) -> Path:
    return run.path / "hangs" / f"hang-{number}.json"
