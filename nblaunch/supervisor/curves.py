"""One metric's values by step: the mean over ranks, exact or thinned to a bounded size."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping

MOST_POINTS = 1000
_OPEN = 1500  # the newest steps, which stay whole so that every rank's value can still join them
_FULL = MOST_POINTS + 2 * _OPEN


class Curve:
    def __init__(self, bounded: bool) -> None:
        self.exact = True  # the program named every step
        self.thinned = False
        self.latest = 0  # after a restart this is not the highest step
        self._limit = _FULL if bounded else math.inf
        self._ranks: dict[int, dict[int, float]] = {}
        self._reached: dict[int, int] = {}  # by rank
        self._means: dict[int, float] = {}  # in order of arrival
        self._stale: set[int] = set()
        self._closed = -math.inf  # steps up to this one have been thinned

    def add(self, rank: int, step: int, value: float) -> None:
        if step < self._reached.get(rank, step):
            self._closed = min(self._closed, step - 1)
            self.latest = step
        self._reached[rank] = step
        if step in self._means:
            self._stale.add(step)
        elif step <= self._closed and math.isfinite(value):
            return  # the other ranks' values are gone, and this one alone is not the mean
        else:
            self._means[step] = value
        if step > self.latest or len(self._means) == 1:
            self.latest = step
        self._ranks.setdefault(rank, {})[step] = value
        if len(self._means) > self._limit:
            self._thin()

    def points(self) -> Mapping[int, float]:
        for step in self._stale:
            values = [own[step] for own in self._ranks.values() if step in own]
            same = values.count(values[0]) == len(values)  # dividing could change the last digit
            self._means[step] = values[0] if same else sum(values) / len(values)
        self._stale.clear()
        return self._means

    def _thin(self) -> None:
        points = self.points()
        items = list(points.items())
        old, recent = dict(items[:-_OPEN]), dict(items[-_OPEN:])
        self._means = thin(old, MOST_POINTS) | recent | {self.latest: points[self.latest]}
        for rank, own in self._ranks.items():
            self._ranks[rank] = {step: own[step] for step in own.keys() & self._means.keys()}
        self._closed, self.thinned = min(recent) - 1, True


def thin(points: Mapping[int, float], most: int) -> dict[int, float]:
    """At most `most` points in order: both ends, and the low and high of each span of steps.

    Spans are a power of two wide, so that thinning again later keeps the same lows and highs. In
    a span that has a NaN or an infinity, the first of them takes the place of the low.
    """
    steps = sorted(points)
    if len(steps) > most:
        width, spans = 1, max(2, most // 2 - 1)
        while steps[-1] // width - steps[0] // width >= spans:
            width *= 2
        values = [points[step] for step in steps]
        edges = range((steps[0] // width + 1) * width, steps[-1] + 1, width)
        bounds = [0, *(bisect.bisect_left(steps, edge) for edge in edges), len(steps)]
        kept = {0, len(steps) - 1}
        for start, end in itertools.pairwise(bounds):
            kept.update(start + index for index in _extremes(values[start:end]))
        steps = [steps[index] for index in sorted(kept)]
    return {step: points[step] for step in steps}


def _extremes(values: list[float]) -> list[int]:
    if not math.isfinite(sum(values)):
        bad = [index for index, value in enumerate(values) if not math.isfinite(value)]
        finite = list(filter(math.isfinite, values))
        return bad[:1] + ([values.index(max(finite))] if finite else [])
    return [values.index(min(values)), values.index(max(values))] if values else []
