"""Follows the files that a job's metrics come from, also through the restarts of its ranks."""

import enum
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nblaunch.metrics.axis import MetricPoint
from nblaunch.metrics.counting import StepCounter
from nblaunch.metrics.names import standardized
from nblaunch.metrics.output import OutputReader
from nblaunch.metrics.patterns import MetricPattern
from nblaunch.metrics.tensorboard import TensorBoardReader
from nblaunch.spec.codec import decode
from nblaunch.store.events import (
    Exited,
    Observation,
    Raised,
    RankEvents,
    RankProcess,
    TensorBoardOpened,
)
from nblaunch.store.folder import RunFolder
from nblaunch.store.steps import Step
from nblaunch.system.files import Tail, size_of

_CHUNK = 1 << 14  # small, so that ranks are read nearly in step with each other


class SourceKind(enum.IntEnum):
    """Where a value can come from, the most trusted first."""

    LOG = enum.auto()
    FRAMEWORK = enum.auto()  # what Trainer or Lightning logs, by a callback
    TENSORBOARD = enum.auto()
    WANDB = enum.auto()
    MLFLOW = enum.auto()
    RANK_OUTPUT = enum.auto()
    OTHER_OUTPUT = enum.auto()  # a script's or a launcher's, which may repeat the ranks'
    STEPS = enum.auto()  # the optimizer's, which give the progress and the real learning rate


class TextRules:
    """What to read from printed text. `patterns` are the user's `--metric` expressions."""

    def __init__(self, patterns: Sequence[str], only_patterns: bool) -> None:
        self.patterns = [MetricPattern(pattern) for pattern in patterns]
        self.only_patterns = only_patterns

    @property
    def names(self) -> set[str] | None:
        """The names to keep, or None for all."""
        groups = (name for pattern in self.patterns for name in pattern.names)
        return set(groups) if self.only_patterns else None


class MetricSource:
    """One growing file. A rank that is restarted has several processes, which append to it."""

    kind: SourceKind

    def __init__(self, path: Path, rank: int) -> None:
        self.rank = rank
        self.launch = self.attempt = 0
        self.step: int | None = None  # the latest
        self.total: int | None = None
        self.counts_done = False  # `step` is a bar's count, not a number that may start at 0
        self.from_start = True  # `step` includes the steps before a resume
        self.time: float | None = None  # of the latest step, if the file has it
        self.first: tuple[int, float] | None = None  # the first step and its time, likewise
        self._tail = Tail(path)
        self._first_steps: list[int] = []  # the first two
        self._size = 0
        self._started = 0  # how many of the rank's processes the reading has reached

    @property
    def has_unread(self) -> bool:
        return self._tail.offset < self._size

    @property
    def position(self) -> tuple[int, int, int]:
        return self.launch, self.attempt, self.step or 0

    def update_size(self) -> None:
        self._size = size_of(self._tail.path)

    def read(self, processes: Sequence[RankProcess]) -> list[MetricPoint]:
        """Returns the next few points, which all come from one of the rank's processes."""
        end = self._size
        if self.kind in (SourceKind.LOG, SourceKind.RANK_OUTPUT) and self._started < len(processes):
            process = processes[self._started]
            start = process.metrics_offset if self.kind is SourceKind.LOG else process.log_offset
            if start <= self._tail.offset or not self._started:
                return self._switch_to(process)
            end = min(end, start)
        data = self._tail.read(min(_CHUNK, end - self._tail.offset))
        if not data:
            self._size = 0  # it has been deleted, or cannot be read
        points = self._parse(data)
        if len(self._first_steps) < 2:
            steps = dict.fromkeys([*self._first_steps, *(point.step for point in points)])
            self._first_steps = list(steps)[:2]
        return points

    def count_last_step(self, total: int | None) -> None:
        """For a process that ended with no error: a loop from 0 to `total` - 1 is complete."""
        if total and self.step == total - 1 and self._first_steps != [1, 2]:
            self.step, self.counts_done = total, True

    def finish(self) -> list[MetricPoint]:
        """Returns the points that an ended process left unfinished."""
        return []

    def _switch_to(self, process: RankProcess) -> list[MetricPoint]:
        """Goes on to the next process, unless the one before it still has points to return."""
        if self._started and (points := self.finish()):
            return points
        if process.launch != self.launch:
            self._enter(process.launch)
        self._started += 1
        self.launch, self.attempt, self.step = process.launch, process.attempt, None
        return []

    def _enter(self, launch: int) -> None:
        """Each launcher call runs another program. A requeued script makes its calls again."""

    def _parse(self, data: bytes) -> list[MetricPoint]:
        raise NotImplementedError


class LogSource(MetricSource):
    """The values that a rank passed to `log()`."""

    kind = SourceKind.LOG

    def finish(self) -> list[MetricPoint]:
        return self._parse(b"\n")

    def _parse(self, data: bytes) -> list[MetricPoint]:
        records = [record for record in self._tail.parse(data) if _is_valid(record)]
        if records:
            self.step, self.time = records[-1]["step"], records[-1].get("time")
        return [MetricPoint(r["step"], r["values"], r.get("time")) for r in records]


class LibrarySource(LogSource):
    """What a hook has taken from a framework's logs, or from the calls to a tracker."""

    def __init__(self, kind: SourceKind, path: Path, rank: int) -> None:
        super().__init__(path, rank)
        self.kind, self.counts_done = kind, kind is SourceKind.FRAMEWORK
        self._owners: dict[str, str] = {}  # by standard name: the first that it was given to

    def _parse(self, data: bytes) -> list[MetricPoint]:
        return [p._replace(values=self._renamed(p.values)) for p in super()._parse(data)]

    def _renamed(self, values: dict[str, float]) -> dict[str, float]:
        return {
            new if self._owners.setdefault(new, old) == old else old: values[old]
            for old, new in zip(values, standardized(tuple(values)), strict=True)
        }


class StepSource(MetricSource):
    """The optimizer's steps, as rank 0's hooks have recorded them."""

    kind = SourceKind.STEPS

    def __init__(self, path: Path, rank: int) -> None:
        super().__init__(path, rank)
        self.counts_done = True

    def _parse(self, data: bytes) -> list[MetricPoint]:
        steps = [record for record in self._tail.parse(data) if type(record.get("step")) is int]
        if steps:
            first, last = decode(Step, steps[0]), decode(Step, steps[-1])
            self.first = self.first or (first.step, first.time)
            self.step, self.time, self.total = last.step, last.time, last.total
            self.from_start = last.from_start
        with_rate = (step for step in steps if step["lr"] is not None)
        return [MetricPoint(s["step"], {"lr": s["lr"]}, s["time"]) for s in with_rate]


class OutputSource(MetricSource):
    """The text that a rank, a script or a launcher printed."""

    def __init__(self, path: Path, rank: int, kind: SourceKind, rules: TextRules) -> None:
        super().__init__(path, rank)
        self.kind, self._patterns, self._names = kind, rules.patterns, rules.names
        self._readers: dict[int, OutputReader] = {}
        self._enter(0)

    def finish(self) -> list[MetricPoint]:
        return self._with_progress(self._reader.finish())

    def _enter(self, launch: int) -> None:
        reader = OutputReader(self._patterns, merged=self.kind is SourceKind.OTHER_OUTPUT)
        self._reader = self._readers.setdefault(launch, reader)

    def _parse(self, data: bytes) -> list[MetricPoint]:
        return self._with_progress(self._reader.feed(data))

    def _with_progress(self, points: list[MetricPoint]) -> list[MetricPoint]:
        axis = self._reader.axis
        self.step, self.total, self.counts_done = axis.step, axis.total, axis.has_bar
        if (names := self._names) is None:
            return points
        kept = ((p.step, {n: p.values[n] for n in names & p.values.keys()}) for p in points)
        return [MetricPoint(step, values) for step, values in kept if values]


class TensorBoardSource(MetricSource):
    kind = SourceKind.TENSORBOARD

    def __init__(self, path: Path, process: RankProcess) -> None:
        super().__init__(path, process.rank)
        self.launch, self.attempt = process.launch, process.attempt
        self._reader = TensorBoardReader(path.parent.name)
        self._counter = StepCounter()

    def _parse(self, data: bytes) -> list[MetricPoint]:
        place = self._counter.place
        points = [p._replace(step=place(p.step, p.values)) for p in self._reader.feed(data)]
        self.step = points[-1].step if points else self.step
        return points


_HOOK_SOURCES: dict[str, Callable[[Path, int], MetricSource]] = {
    "steps": StepSource,
    "framework": partial(LibrarySource, SourceKind.FRAMEWORK),
    "wandb": partial(LibrarySource, SourceKind.WANDB),
    "mlflow": partial(LibrarySource, SourceKind.MLFLOW),
}


class SourceSet:
    """Finds a job's sources as they appear, and reads them in turns."""

    def __init__(self, run: RunFolder, rules: TextRules) -> None:
        self.ranks = RankEvents(run)
        self._by_name: dict[str, MetricSource] = {}
        self._run, self._rules = run, rules
        self.starts: list[tuple[int, int]] = []  # the launcher calls and attempts, as they began

    def __iter__(self) -> Iterator[MetricSource]:
        return iter(self._by_name.values())

    def read(self, deadline: float = math.inf) -> Iterator[tuple[MetricSource, list[MetricPoint]]]:
        """Yields the new points, until the monotonic clock reaches the deadline."""
        self._refresh()
        while unread := [source for source in self if source.has_unread]:
            for kind in {source.kind for source in unread}:
                source = min((s for s in unread if s.kind is kind), key=lambda s: s.position)
                yield source, source.read(self.ranks.processes.get(source.rank, ()))
            if time.monotonic() >= deadline:
                return

    def read_to_the_end(self) -> Iterator[tuple[MetricSource, list[MetricPoint]]]:
        yield from self.read()
        yield from ((source, source.finish()) for source in self)

    def turn_of(self, source: MetricSource) -> int:
        """The place of its attempt in `starts`."""
        start = source.launch, source.attempt
        return self.starts.index(start) if start in self.starts else -1

    def launches_with_other_rate(self) -> set[int]:
        """The launcher calls in which a hook has overridden the rate that the program knows."""
        return {
            process.launch for process, seen in self.ranks.every(Observation) if seen.overrides_lr
        }

    def count_last_steps(self, planned: int | None) -> None:
        ranks = self.ranks.latest()
        if ranks and all(rank.last(Exited) and not rank.last(Raised) for rank in ranks):
            total = planned or next((source.total for source in self if source.total), None)
            for source in self:
                if source.kind not in (
                    SourceKind.STEPS,
                    SourceKind.FRAMEWORK,
                ):  # which count from 1
                    source.count_last_step(total)

    def _refresh(self) -> None:
        reads_text = self._rules.patterns or not self._rules.only_patterns
        for stream in self._run.streams() if reads_text else ():
            if stream not in self._by_name:
                writer, number = stream.split("-")
                kind = SourceKind.RANK_OUTPUT if writer == "rank" else SourceKind.OTHER_OUTPUT
                path = self._run.log(stream)
                self._by_name[stream] = OutputSource(path, int(number), kind, self._rules)
        for rank in self._run.logging_ranks():
            self._by_name.setdefault(f"log-{rank}", LogSource(self._run.metrics(rank), rank))
        for library, launch, attempt, rank in self._run.hook_files():
            path = self._run.hook_metrics(library, launch, attempt, rank)
            if path.name not in self._by_name:
                hooked = self._by_name[path.name] = _HOOK_SOURCES[library](path, rank)
                hooked.launch, hooked.attempt = launch, attempt
        # Sizes come before events, so that no byte is read before its process is known.
        for source in self:
            source.update_size()
        self.starts = list(attempts_in_order(self.ranks.refresh()))
        for process, opened in self.ranks.every(TensorBoardOpened):
            if opened.path not in self._by_name:
                copy = self._run.copy_of(process.rank, opened.path)
                path = copy if copy.exists() else Path(opened.path)
                source = self._by_name[opened.path] = TensorBoardSource(path, process)
                source.update_size()


def attempts_in_order(ranks: RankEvents) -> dict[tuple[int, int], list[RankProcess]]:
    """The processes by launcher call and attempt. After a requeue, those numbers can go back."""
    starts: dict[tuple[int, int], list[RankProcess]] = {}
    for rank in sorted(ranks.processes):
        for process in ranks.processes[rank]:
            starts.setdefault((process.launch, process.attempt), []).append(process)
    return dict(sorted(starts.items(), key=lambda start: min(p.time for p in start[1])))


def _is_valid(record: dict[str, Any]) -> bool:
    return type(record.get("step")) is int and type(record.get("values")) is dict
