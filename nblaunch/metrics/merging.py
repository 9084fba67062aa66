"""Makes one curve of a metric that comes from several kinds of source or launcher calls."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nblaunch.metrics.axis import MetricPoint
from nblaunch.metrics.curves import MetricCurve
from nblaunch.metrics.names import STANDARD, identity, standard
from nblaunch.metrics.sources import MetricSource, SourceKind

MAX_NAMES = 48  # whose curves are kept up to date
_MAX_UNCHARTED = 100_000
_PROGRAMS_OWN = [kind for kind in SourceKind if kind is not SourceKind.STEPS]
# TensorBoard's writer holds values back for minutes. Until then, a chart shows the printed ones.
_DELAYED = SourceKind.TENSORBOARD, SourceKind.RANK_OUTPUT


class CurvePart(NamedTuple):
    """The points that one kind of source gives to a merged metric."""

    launch: int
    kind: SourceKind
    name: str
    shift: int = 0  # added to its steps
    end: float = math.inf  # its later points, after the shift, are of an attempt that crashed


@dataclass
class MergedMetric:
    points: dict[int, float]
    latest: int  # the newest step that all ranks have given; after a restart not the highest
    parts: list[CurvePart]  # the most trusted first
    thinned: bool
    reached: tuple[int, int] = (0, 0)  # the latest attempt that gave it, and its highest step there

    @property
    def last(self) -> float:
        return self.points[self.latest]


class MetricMerger:
    """Collects the points of all sources. If `bounded`, it limits the names and the points.

    The metrics with the identities in `wanted` are kept however many others there are.
    """

    def __init__(self, bounded: bool, wanted: Container[str] = ()) -> None:
        self.uncharted: dict[str, str] = {}  # the names beyond the limit, by their identities
        self._wanted = wanted
        self._bounded = bounded
        self._curves: dict[tuple[int, SourceKind], dict[str, MetricCurve]] = {}  # by launcher call
        self._charted: dict[SourceKind, set[str]] = {kind: set() for kind in SourceKind}

    def add(self, source: MetricSource, points: Iterable[MetricPoint]) -> None:
        curves = self._curves.setdefault((source.launch, source.kind), {})
        for step, values, _ in points:
            for name, value in values.items():
                curve = curves.get(name) or self._new_curve(source, name)
                if curve and isinstance(value, float | int):
                    curve.add(source.attempt, source.rank, step, value)

    def shifts(self) -> dict[int, int]:
        """Returns what to add to each launcher call's steps, so that it follows the one before."""
        shifts: dict[int, int] = {}
        reached = -math.inf
        launches = sorted({launch for (launch, _), curves in self._curves.items() if curves})
        for launch in launches if launches[1:] else ():
            curves = [c for k in _PROGRAMS_OWN for c in self._curves.get((launch, k), {}).values()]
            curves = curves or list(self._curves[launch, SourceKind.STEPS].values())
            steps = [end(c.points(), default=0) for c in curves for end in (min, max)]
            shifts[launch] = 0 if min(steps) > reached else int(reached) + max(0, 1 - min(steps))
            reached = max(steps) + shifts[launch]
        return shifts

    def merged(
        self, complete: bool, observed: bool, other_rate: Container[int] = ()
    ) -> dict[str, MergedMetric]:
        """Returns every metric, the standard ones first.

        With `observed`, `lr` has every step of the optimizer. Otherwise it is the program's own,
        corrected in the launcher calls `other_rate`.
        """
        shifts = self.shifts()
        result: dict[str, MergedMetric] = {}
        for launch in sorted({launch for launch, _ in self._curves}):
            shift = shifts.get(launch, 0)
            metrics = self._merge_launch(launch, complete)
            if observed or launch in other_rate:
                self._use_real_rate(launch, metrics, every_step=observed)
            _drop_crashed_ends(metrics)
            for name, metric in metrics.items():
                points = {step + shift: value for step, value in metric.points.items()}
                parts = [p._replace(shift=p.shift + shift, end=p.end + shift) for p in metric.parts]
                earlier = result.get(name) or MergedMetric({}, 0, [], False)
                result[name] = MergedMetric(
                    earlier.points | points,
                    metric.latest + shift,
                    parts + earlier.parts,
                    metric.thinned or earlier.thinned,
                )
        return {name: result[name] for name in sorted(result, key=_sort_key)}

    def _new_curve(self, source: MetricSource, name: str) -> MetricCurve | None:
        """Returns None if there are too many names to chart this one."""
        charted = self._charted[source.kind]
        is_full = len(charted) >= MAX_NAMES * (2 if identity(name) in STANDARD else 1)
        if self._bounded and is_full and name not in charted and identity(name) not in self._wanted:
            if len(self.uncharted) < _MAX_UNCHARTED:
                self.uncharted.setdefault(identity(name), name)
            return None
        charted.add(name)
        return self._curves[source.launch, source.kind].setdefault(name, MetricCurve(self._bounded))

    def _merge_launch(self, launch: int, complete: bool) -> dict[str, MergedMetric]:
        result: dict[str, MergedMetric] = {}
        trusted: dict[str, tuple[str, SourceKind, MetricCurve]] = {}  # the best, by identity
        for kind in _PROGRAMS_OWN:
            for name, curve in self._curves.get((launch, kind), {}).items():
                if not curve.points():
                    continue
                best_name, best_kind, best = trusted.setdefault(identity(name), (name, kind, curve))
                part = CurvePart(launch, kind, name)
                if best_kind is kind:
                    result[name] = self._from_curve(curve, part, complete)
                elif (best_kind, kind) == (SourceKind.LOG, SourceKind.TENSORBOARD):
                    _fill_gaps(result[best_name], best, curve, part)
                elif (best_kind, kind) == (SourceKind.FRAMEWORK, SourceKind.TENSORBOARD):
                    result[name] = result.pop(best_name)  # programs know it by this name
                    trusted[identity(name)] = name, best_kind, best
                elif (best_kind, kind) == _DELAYED and not complete:
                    _extend(result[best_name], curve, part)
        return result

    def _from_curve(self, curve: MetricCurve, part: CurvePart, complete: bool) -> MergedMetric:
        """While a job runs, its charts stop at the step that its slowest rank has reached."""
        points, latest = dict(curve.points()), curve.latest_mean(complete)
        if self._bounded and not complete and latest != curve.latest:
            points = {s: value for s, value in points.items() if not latest < s <= curve.latest}
        return MergedMetric(points, latest, [part], curve.thinned, _reached(curve))

    def _use_real_rate(
        self, launch: int, metrics: dict[str, MergedMetric], every_step: bool
    ) -> None:
        if not (curve := self._curves.get((launch, SourceKind.STEPS), {}).get("lr")):
            return
        real, lower = curve.points(), 0
        if metrics and (launch, SourceKind.FRAMEWORK) not in self._curves:
            # A program that counts from 0 gives each step a number that is one lower.
            lower = min(metrics[min(metrics, key=_sort_key)].points) == min(real) - 1
        points = {step - lower: rate for step, rate in real.items()}
        own = {name: metrics.pop(name).points for name in list(metrics) if identity(name) == "lr"}
        parts = [CurvePart(launch, SourceKind.STEPS, "lr", -lower)]
        reached = _reached(curve, -lower)
        if every_step:
            metrics["lr"] = MergedMetric(
                points, curve.latest - lower, parts, curve.thinned, reached
            )
            return
        for name, steps in own.items():
            counts_steps = 2 * max(steps) + 1 > max(points)  # and not epochs
            if counts_steps and (kept := {step: points[step] for step in steps if step in points}):
                metrics[name] = MergedMetric(kept, max(kept), parts, curve.thinned, reached)


def _reached(curve: MetricCurve, shift: int = 0) -> tuple[int, int]:
    return curve.attempt, (curve.end or 0) + shift


def _drop_crashed_ends(metrics: dict[str, MergedMetric]) -> None:
    """Drops the points that earlier attempts gave beyond the step that a later one has reached.

    Metrics may count in different ways, so each has its own end. One that the latest attempt has
    not given yet ends where the others do.
    """
    restarted = [metric for metric in metrics.values() if metric.reached[0]]
    behind = [metric for metric in restarted if metric.reached[1] < max(metric.points)]
    own = (metric.reached for metric in behind if metric.parts[0].kind is not SourceKind.STEPS)
    furthest = max(own, default=(0, 0))
    for name, metric in list(metrics.items()) if behind else ():
        if metric.parts[0].kind is SourceKind.OTHER_OUTPUT:  # a script is not restarted
            continue
        attempt, end = metric.reached
        end = min(end, furthest[1]) if attempt < furthest[0] else end
        metric.points = {step: value for step, value in metric.points.items() if step <= end}
        metric.parts = [part._replace(end=end) for part in metric.parts]
        if not metric.points:
            del metrics[name]
        elif metric.latest > end:
            metric.latest = max(metric.points)


def _extend(metric: MergedMetric, printed: MetricCurve, part: CurvePart) -> None:
    last = max(metric.points)
    metric.points |= {step: value for step, value in printed.points().items() if step > last}
    _add_part(metric, printed, part, last)


def _add_part(metric: MergedMetric, curve: MetricCurve, part: CurvePart, last: int) -> None:
    metric.parts.append(part)
    metric.thinned |= curve.thinned
    metric.reached = max(metric.reached, _reached(curve))
    if curve.latest > last:
        metric.latest = curve.latest


def _fill_gaps(
    metric: MergedMetric, best: MetricCurve, other: MetricCurve, part: CurvePart
) -> None:
    """Adds the steps that only a less trusted source has, if it counts steps in the same way."""
    own, more = best.points(), other.points()
    if _is_copy(own, more):
        return
    first, last = min(own), max(own)
    for step, value in more.items():
        if not first <= step <= last or not best.thinned:
            metric.points.setdefault(step, value)
    _add_part(metric, other, part, last)


def _is_copy(own: Mapping[int, float], more: Mapping[int, float]) -> bool:
    """Whether `more` has the last value of `own` at another step, as when it counts from 1."""
    last = max(own)
    return any(
        math.isclose(more[step], own[last], rel_tol=1e-3)
        for step in {last - 1, last + 1, max(more)} & more.keys()
        if step != last and more[step] != more.get(last)
    )


def _sort_key(name: str) -> int:
    match = standard(name)
    return 2 * STANDARD.index(match[1]) + (name != match[1]) if match else 2 * len(STANDARD)
