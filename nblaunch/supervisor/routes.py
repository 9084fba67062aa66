"""Makes one curve of a metric that comes by several routes, or from several launcher calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nblaunch.readers.axis import Point
from nblaunch.readers.names import USUAL, identity, usual
from nblaunch.supervisor.curves import Curve
from nblaunch.supervisor.sources import Route, Source

MOST_NAMES = 48  # that are charted
_MOST_COUNTED = 100_000


@dataclass
class Metric:
    points: dict[int, float]
    last: float


class Metrics:
    def __init__(self, bounded: bool) -> None:
        self.uncharted: set[str] = set()
        self._bounded = bounded
        self._curves: dict[tuple[int, Route], dict[str, Curve]] = {}  # by launch and route
        self._charted: dict[Route, set[str]] = {route: set() for route in Route}

    def add(self, source: Source, points: Iterable[Point]) -> None:
        curves = self._curves.setdefault((source.launch, source.route), {})
        for step, values, exact in points:
            for name, value in values.items():
                curve = curves.get(name) or self._admit(curves, name, source.route)
                if curve and isinstance(value, float | int):
                    curve.add(source.rank, step, value)
                    curve.exact &= exact

    def shifts(self) -> dict[int, int]:
        """What to add to each launcher call's steps, for it to begin after the one before."""
        shifts: dict[int, int] = {}
        reached = None
        launches = sorted({launch for (launch, _), curves in self._curves.items() if curves})
        for launch in launches if launches[1:] else ():
            curves = [
                c for key, own in self._curves.items() if key[0] == launch for c in own.values()
            ]
            steps = [end(c.points(), default=0) for c in curves for end in (min, max)]
            goes_on = reached is None or min(steps) > reached
            shifts[launch] = 0 if reached is None or goes_on else reached + max(0, 1 - min(steps))
            reached = max(steps) + shifts[launch]
        return shifts

    def merged(self, complete: bool) -> dict[str, Metric]:
        """Every metric, the usual ones first."""
        shifts = self.shifts()
        result: dict[str, Metric] = {}
        for launch in sorted({launch for launch, _ in self._curves}):
            shift = shifts.get(launch, 0)
            for name, metric in self._of_launch(launch, complete).items():
                points = (
                    {s + shift: v for s, v in metric.points.items()} if shift else metric.points
                )
                earlier = result[name].points if name in result else {}
                result[name] = Metric(earlier | points, metric.last)
        return {name: result[name] for name in sorted(result, key=_precedence)}

    def _admit(self, curves: dict[str, Curve], name: str, route: Route) -> Curve | None:
        charted = self._charted[route]
        is_full = len(charted) >= MOST_NAMES * (2 if identity(name) in USUAL else 1)
        if self._bounded and is_full and name not in charted:
            if len(self.uncharted) < _MOST_COUNTED:
                self.uncharted.add(identity(name))
            return None
        charted.add(name)
        return curves.setdefault(name, Curve(self._bounded))

    def _of_launch(self, launch: int, complete: bool) -> dict[str, Metric]:
        result: dict[str, Metric] = {}
        leaders: dict[str, tuple[str, Route, Curve]] = {}  # by identity
        for route in Route:
            for name, curve in self._curves.get((launch, route), {}).items():
                if not (points := curve.points()):
                    continue
                leader, its_route, best = leaders.setdefault(identity(name), (name, route, curve))
                if its_route is route:
                    result[name] = Metric(dict(points), points[curve.latest])
                elif route is not Route.OTHER_OUTPUT:
                    # TensorBoard's writer holds values back for minutes, and a chart cannot wait.
                    awaited = its_route is Route.TENSORBOARD and not complete
                    _fill(result[leader], best, curve, awaited)
        return result


def _fill(metric: Metric, best: Curve, other: Curve, awaited: bool) -> None:
    """Add the steps that only a less trusted route has, if it counts steps in the same way."""
    own, more = best.points(), other.points()
    first, last = min(own), max(own)
    comparable = best.exact and other.exact and not _is_copy(own, more)
    for step, value in more.items():
        is_new = step > last or (comparable and (step < first or not best.thinned))
        if is_new and (comparable or awaited):
            metric.points.setdefault(step, value)
    if other.latest > last and other.latest in metric.points:
        metric.last = metric.points[other.latest]


def _is_copy(own: Mapping[int, float], more: Mapping[int, float]) -> bool:
    """Whether a route has the other's last value at another step, as when it counts from 1."""
    last = max(own)
    return any(
        math.isclose(more[step], own[last], rel_tol=1e-3)
        or any(more[step] == round(own[last], digits) for digits in (2, 3, 4))
        for step in {last - 1, last + 1, max(more)} & more.keys()
        if step != last and more[step] != more.get(last)
    )


def _precedence(name: str) -> int:
    claim = usual(name)
    return 2 * USUAL.index(claim[1]) + (name != claim[1]) if claim else 2 * len(USUAL)
