"""Keeps one metric's values by step, as the mean over ranks, in full or thinned to a bound."""

import bisect
import itertools
import math
import time
from array import array
from collections.abc import Mapping, Sequence

MAX_POINTS = 1000
_RECENT = 1500  # the newest steps, which are not thinned, since more ranks may report them
_THIN_ABOVE = MAX_POINTS + 2 * _RECENT
# A rank is expected to catch up if it is at most so many points behind, or has just reported.
_LAG_POINTS, _LAG_SECONDS = 2, 3.0


class MetricCurve:
    """One metric from one kind of source. If `bounded`, old steps are thinned.

    A step has the mean over the ranks of the latest attempt that gave it.
    """

    def __init__(self, bounded: bool) -> None:
        self.thinned = False
        self.latest = 0  # after a restart this is not the highest step
        self.attempt = 0  # the latest that gave a value
        self.end: int | None = None  # the highest step of that attempt
        self._limit = _THIN_ABOVE if bounded else math.inf
        self._values: dict[tuple[int, int], dict[int, float]] = {}  # by attempt and rank, then step
        self._last_steps: dict[int, int] = {}  # each rank's latest step in the latest attempt
        self._last_times: dict[int, float] = {}  # when that was read
        self._means: dict[int, float] = {}  # in order of arrival
        self._stale: set[int] = set()  # steps whose mean must be computed again
        self._thinned_to = -math.inf  # steps up to this one have been thinned

    def add(self, attempt: int, rank: int, step: int, value: float) -> None:
        if attempt > self.attempt or self.end is None:
            self.attempt, self.end = attempt, step
            self._last_steps.clear()
            self._go_back_to(step)
        if is_live := attempt == self.attempt:
            if step < self._last_steps.get(rank, step):
                self._go_back_to(step)
            self._last_steps[rank], self._last_times[rank] = step, time.monotonic()
        if step in self._means:
            self._stale.add(step)
        elif step <= self._thinned_to and math.isfinite(value):
            return  # the other ranks' values are gone, and this one alone is not the mean
        else:
            self._means[step] = value
        if is_live and step > self.latest:
            self.latest, self.end = step, max(step, self.end)
        self._values.setdefault((attempt, rank), {})[step] = value
        if len(self._means) > self._limit:
            self._thin()

    def points(self) -> Mapping[int, float]:
        for step in self._stale:
            values = self._values_at(step)
            same = values.count(values[0]) == len(values)  # dividing could change the last digit
            self._means[step] = values[0] if same else sum(values) / len(values)
        self._stale.clear()
        return self._means

    def latest_mean(self, complete: bool) -> int:
        """The latest step that is not still missing the value of a slower rank."""
        newest = list(itertools.islice(reversed(self._means), _LAG_POINTS + 1))
        since = math.inf if complete else time.monotonic() - _LAG_SECONDS
        behind = (
            step
            for rank, step in self._last_steps.items()
            if step < self.latest and (step in newest or self._last_times[rank] > since)
        )
        step = min(behind, default=self.latest)
        has_more = len(self._values_at(step)) > len(self._values_at(self.latest))
        return step if has_more else self.latest

    def _go_back_to(self, step: int) -> None:
        self._thinned_to, self.latest = min(self._thinned_to, step - 1), step

    def _values_at(self, step: int) -> list[float]:
        given = [
            (key[0], by_step[step]) for key, by_step in self._values.items() if step in by_step
        ]
        latest = max(given)[0] if self.attempt and given else 0
        return [value for attempt, value in given if attempt == latest]

    def _thin(self) -> None:
        points = self.points()
        items = list(points.items())
        old, recent = dict(items[:-_RECENT]), dict(items[-_RECENT:])
        self._means = thin(old, MAX_POINTS) | recent | {self.latest: points[self.latest]}
        for key, by_step in self._values.items():
            self._values[key] = {s: value for s, value in by_step.items() if s in self._means}
        self._thinned_to, self.thinned = min(recent) - 1, True


def thin(points: Mapping[int, float], limit: int) -> dict[int, float]:
    """Returns at most `limit` points, in order."""
    steps = sorted(points)
    values = [points[step] for step in steps]
    return {steps[index]: values[index] for index in kept_indexes(steps, values, limit)}


def kept_indexes(steps: Sequence[int], values: Sequence[float], limit: int) -> Sequence[int]:
    """Chooses at most `limit` points: both ends, and each span's low and high.

    Spans are a power of two wide, so that thinning again later keeps the same lows and highs. In
    a span that has a NaN or an infinity, the first of them takes the place of the low.
    """
    if len(steps) <= limit:
        return range(len(steps))
    width, spans = 1, max(2, limit // 2 - 1)
    while steps[-1] // width - steps[0] // width >= spans:
        width *= 2
    edges = range((steps[0] // width + 1) * width, steps[-1] + 1, width)
    bounds = [0, *(bisect.bisect_left(steps, edge) for edge in edges), len(steps)]
    kept = {0, len(steps) - 1}
    for start, end in itertools.pairwise(bounds):
        kept.update(start + index for index in _extremes(list(values[start:end])))
    return sorted(kept)


def smoothed(values: Sequence[float], weight: float) -> Sequence[float]:
    """An exponential moving average, corrected for its start at zero, as TensorBoard's is."""
    result, total, mass = array("f", [0]) * len(values), 0.0, 0.0  # it is only for a chart
    for index, value in enumerate(values):
        if math.isfinite(value):
            total, mass = total * weight + value, mass * weight + 1
            value = total / mass
        result[index] = value
    return result


def _extremes(values: list[float]) -> list[int]:
    if not math.isfinite(sum(values)):
        bad = [index for index, value in enumerate(values) if not math.isfinite(value)]
        finite = list(filter(math.isfinite, values))
        return bad[:1] + ([values.index(max(finite))] if finite else [])
    return [values.index(min(values)), values.index(max(values))] if values else []
