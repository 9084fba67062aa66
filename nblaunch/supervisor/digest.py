"""Keeps a bounded summary of a job's metrics and progress, from all that the job writes."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from nblaunch.readers.axis import Point
from nblaunch.readers.names import identity
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Mark, Series, Summary
from nblaunch.supervisor.curves import MOST_POINTS, thin
from nblaunch.supervisor.routes import MOST_NAMES, Metric, Metrics
from nblaunch.supervisor.sources import Route, Source, Sources

POINT_BUDGET = 3600  # in one summary, whose JSON is then about 100 KB
_LONGEST_NAME = 200
_MOST_MARKS = 100
_LATELY = 30.0  # seconds
# TensorBoard comes last: it is written late, and DeepSpeed counts samples there.
_PROGRESS = (Route.LOG, Route.RANK_OUTPUT, Route.OTHER_OUTPUT, Route.TENSORBOARD)


class Digest:
    def __init__(
        self, run: RunFolder, patterns: Sequence[str] = (), total: int | None = None
    ) -> None:
        self.total = total
        self._sources = Sources(run, patterns)
        self._metrics = Metrics(bounded=True)
        self._first_steps: dict[tuple[int, int], dict[Route, int]] = {}  # by launch and attempt
        self._paces = {route: _Pace() for route in Route}
        self._charts: dict[bool, tuple[tuple[Series, ...], int]] = {}  # until something is new

    def advance(self, seconds: float) -> bool:
        """Read what is new, for about this long at most. True if that was all of it."""
        for source, points in self._sources.read(time.monotonic() + seconds):
            self._add(source, points)
        return not any(source.behind for source in self._sources.all.values())

    def finish(self) -> None:
        """The job has ended: read to the end, unfinished lines included."""
        for source, points in self._sources.read_to_the_end():
            self._add(source, points)

    def summary(self, complete: bool = False) -> Summary:
        if complete not in self._charts:
            metrics = self._metrics.merged(complete)
            charted = dict(itertools.islice(metrics.items(), MOST_NAMES))
            others = self._metrics.uncharted.difference(map(identity, metrics))
            more = len(others) + len(metrics) - len(charted)
            self._charts[complete] = tuple(_thinned(charted)), more
        series, more_names = self._charts[complete]
        leader = self._leader(*_PROGRESS)
        step, total = self._progress(leader, series) if leader else (None, self.total)
        return Summary(
            series=series,
            more_names=more_names,
            step=step,
            total=total,
            rate=self._paces[leader.route].rate if leader else None,
            marks=tuple(sorted(set(self._marks()), key=lambda m: (m.step, m.label))[-_MOST_MARKS:]),
            complete=complete,
        )

    def _add(self, source: Source, points: list[Point]) -> None:
        if points:
            self._charts.clear()
            self._metrics.add(source, points)
            first = self._first_steps.setdefault((source.launch, source.attempt), {})
            first.setdefault(source.route, points[0].step)
        if source.step is not None and (source.time or not source.behind):
            self._paces[source.route].note(source.position, source.time or time.time())

    def _leader(self, *routes: Route) -> Source | None:
        """The source that has come furthest, of the newest attempt and the first route there."""
        counting = [
            s for s in self._sources.all.values() if s.route in routes and s.step is not None
        ]
        return max(
            counting,
            key=lambda s: (s.launch, s.attempt, -routes.index(s.route), s.step),
            default=None,
        )

    def _progress(self, leader: Source, series: Sequence[Series]) -> tuple[int, int | None]:
        step = leader.step or 0
        total = self.total or leader.total
        if total is None and (printer := self._leader(Route.RANK_OUTPUT)):
            same_count = abs((printer.step or 0) - step) <= 10 + step / 4
            total = printer.total if same_count else None
        from_zero = series and series[0].steps[0] == 0
        if from_zero and step != total and not leader.counts_done:
            step += 1
        return step, total if total and step <= total else self.total

    def _marks(self) -> Iterator[Mark]:
        shifts = self._metrics.shifts()
        for (launch, attempt), first in self._first_steps.items():
            if attempt or launch > min(self._first_steps)[0]:
                label = f"restart {attempt}" if attempt else f"launch {launch + 1}"
                yield Mark(first[min(first)] + shifts.get(launch, 0), label)
        for lives in self._sources.ranks.lives.values():
            for life in lives:
                for event in life.events:
                    if event["event"] == "changed":
                        label = ", ".join(f"{k} {v}" for k, v in event["values"].items())
                        step = event["step"] + shifts.get(life.launch, 0)
                        yield Mark(step, label[:_LONGEST_NAME])


def all_points(run: RunFolder, patterns: Sequence[str] = ()) -> dict[str, dict[int, float]]:
    """Every value of every metric, by name and then by step."""
    metrics = Metrics(bounded=False)
    sources = Sources(run, patterns)
    ended = (status := run.status()) is None or status.state not in ("starting", "running")
    for source, points in sources.read_to_the_end() if ended else sources.read():
        metrics.add(source, points)
    merged = metrics.merged(complete=ended)
    return {name: dict(sorted(metric.points.items())) for name, metric in merged.items()}


class _Pace:
    """Steps a second, over the last half minute or the last two steps."""

    def __init__(self) -> None:
        self._life = (0, 0)
        self._samples: collections.deque[tuple[int, float]] = collections.deque(maxlen=1000)

    def note(self, position: tuple[int, int, int], when: float) -> None:
        life, step, samples = position[:2], position[2], self._samples
        if life > self._life:
            self._life = life
            samples.clear()
        if life == self._life and (not samples or step > samples[-1][0]):
            samples.append((step, when))
        while len(samples) > 2 and when - samples[1][1] > _LATELY:
            samples.popleft()

    @property
    def rate(self) -> float | None:
        if len(self._samples) < 2:
            return None
        (first, began), (last, ended) = self._samples[0], self._samples[-1]
        return (last - first) / (ended - began) if ended > began else None


def _thinned(metrics: dict[str, Metric]) -> Iterator[Series]:
    """The first metric gets all the points that it can use, and the others share the rest."""
    shares, left = {}, POINT_BUDGET
    first = next(iter(metrics), "")
    queue = sorted(metrics, key=lambda name: (name != first, len(metrics[name].points)))
    for index, name in enumerate(queue):
        share = min(MOST_POINTS, left // (len(queue) - index) if index else left)
        shares[name] = thin(metrics[name].points, share)
        left -= len(shares[name])
    for name, metric in metrics.items():
        points = shares[name]
        yield Series(
            name=name[:_LONGEST_NAME],
            steps=list(points),
            values=list(points.values()),
            last=metric.last,
            first_bad_step=next((s for s, v in points.items() if not math.isfinite(v)), None),
        )
