"""The files that a job's metrics come from, each followed through its rank's restarts."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nblaunch.readers.axis import Point
from nblaunch.readers.output import OutputReader
from nblaunch.readers.tensorboard import EventReader
from nblaunch.store.events import Life, Ranks
from nblaunch.store.files import Tail, size_of
from nblaunch.store.folder import RunFolder

_CHUNK = 1 << 14  # small, so that ranks are read nearly in step with each other


class Route(enum.IntEnum):
    """The ways by which a value can come, the most trusted first."""

    LOG = enum.auto()
    TENSORBOARD = enum.auto()
    RANK_OUTPUT = enum.auto()
    OTHER_OUTPUT = enum.auto()  # a script's or a launcher's, which may repeat the ranks'


class Source:
    route: Route

    def __init__(self, path: Path, rank: int) -> None:
        self.rank = rank
        self.launch = self.attempt = 0
        self.step: int | None = None  # the latest
        self.total: int | None = None
        self.counts_done = False  # `step` is a bar's count, not a number that may start at 0
        self.time: float | None = None  # of the latest step, if the file says
        self._tail = Tail(path)
        self._size = 0
        self._lives = 0  # how many have begun

    @property
    def behind(self) -> bool:
        return self._tail.offset < self._size

    @property
    def position(self) -> tuple[int, int, int]:
        return self.launch, self.attempt, self.step or 0

    def look(self) -> None:
        self._size = size_of(self._tail.path)

    def read(self, lives: Sequence[Life]) -> list[Point]:
        """The next few points, all of one life."""
        end = self._size
        if self._lives < len(lives):
            life = lives[self._lives]
            if self._start_of(life) <= self._tail.offset or not self._lives:
                return self._begin(life)
            end = min(end, self._start_of(life))
        data = self._tail.read(min(_CHUNK, end - self._tail.offset))
        if not data:
            self._size = 0  # it has been deleted, or cannot be read
        return self._parse(data)

    def finish(self) -> list[Point]:
        """What the process that has ended left unfinished."""
        return []

    def _begin(self, life: Life) -> list[Point]:
        if self._lives and (points := self.finish()):
            return points
        if life.launch != self.launch:
            self._start_afresh()
        self._lives += 1
        self.launch, self.attempt, self.step = life.launch, life.attempt, None
        return []

    def _start_afresh(self) -> None:
        """Forget the last launcher call, which ran another program."""

    def _start_of(self, life: Life) -> int:
        raise NotImplementedError

    def _parse(self, data: bytes) -> list[Point]:
        raise NotImplementedError


class LogSource(Source):
    route = Route.LOG

    def finish(self) -> list[Point]:
        return self._parse(b"\n")

    def _start_of(self, life: Life) -> int:
        return life.metrics_offset

    def _parse(self, data: bytes) -> list[Point]:
        records = [record for record in self._tail.parse(data) if _is_whole(record)]
        if records:
            self.step, self.time = records[-1]["step"], records[-1].get("time")
        return [Point(record["step"], record["values"]) for record in records]


class OutputSource(Source):
    def __init__(self, path: Path, rank: int, route: Route, patterns: Sequence[str]) -> None:
        super().__init__(path, rank)
        self.route, self._patterns = route, patterns
        self._start_afresh()

    def finish(self) -> list[Point]:
        return self._noted(self._reader.finish())

    def _start_afresh(self) -> None:
        self._reader = OutputReader(self._patterns, merged=self.route is Route.OTHER_OUTPUT)

    def _start_of(self, life: Life) -> int:
        return life.log_offset

    def _parse(self, data: bytes) -> list[Point]:
        return self._noted(self._reader.feed(data))

    def _noted(self, points: list[Point]) -> list[Point]:
        axis = self._reader.axis
        self.step, self.total, self.counts_done = axis.step, axis.total, axis.has_bar
        return points


class EventSource(Source):
    route = Route.TENSORBOARD

    def __init__(self, path: Path, life: Life) -> None:
        super().__init__(path, life.rank)
        self.launch, self.attempt = life.launch, life.attempt
        self._reader = EventReader(path.parent.name)

    def _parse(self, data: bytes) -> list[Point]:
        points = self._reader.feed(data)
        self.step = points[-1].step if points else self.step
        return points


class Sources:
    """Finds a run's sources as they appear, and reads them in turns."""

    def __init__(self, run: RunFolder, patterns: Sequence[str]) -> None:
        self.ranks = Ranks(run)
        self.all: dict[str, Source] = {}
        self._run, self._patterns = run, patterns

    def read(self, deadline: float = math.inf) -> Iterator[tuple[Source, list[Point]]]:
        """What is new, until the monotonic clock reaches the deadline."""
        self._look()
        while behind := [source for source in self.all.values() if source.behind]:
            for route in {source.route for source in behind}:
                source = min((s for s in behind if s.route is route), key=lambda s: s.position)
                has_lives = route in (Route.LOG, Route.RANK_OUTPUT)
                yield (
                    source,
                    source.read(self.ranks.lives.get(source.rank, ()) if has_lives else ()),
                )
            if time.monotonic() >= deadline:
                return

    def read_to_the_end(self) -> Iterator[tuple[Source, list[Point]]]:
        yield from self.read()
        yield from ((source, source.finish()) for source in self.all.values())

    def _look(self) -> None:
        for stream in self._run.streams():
            if stream not in self.all:
                kind, number = stream.split("-")
                route = Route.RANK_OUTPUT if kind == "rank" else Route.OTHER_OUTPUT
                path = self._run.log(stream)
                self.all[stream] = OutputSource(path, int(number), route, self._patterns)
        for rank in self._run.logging_ranks():
            if f"log-{rank}" not in self.all:
                self.all[f"log-{rank}"] = LogSource(self._run.metrics(rank), rank)
        # Sizes come before events, so that no byte is read before its life is known.
        for source in self.all.values():
            source.look()
        for lives in self.ranks.refresh().lives.values():
            for life in lives:
                for event in life.events:
                    if event["event"] == "tensorboard" and event["path"] not in self.all:
                        copy = self._run.copy_of(life.rank, event["path"])
                        path = copy if copy.exists() else Path(event["path"])
                        source = self.all[event["path"]] = EventSource(path, life)
                        source.look()


def _is_whole(record: dict[str, Any]) -> bool:
    return type(record.get("step")) is int and type(record.get("values")) is dict
