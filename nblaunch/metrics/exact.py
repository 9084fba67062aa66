"""Every point of a few metrics, in arrays, for what a thinned summary cannot show."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nblaunch.metrics.axis import MetricPoint
from nblaunch.metrics.merging import CurvePart, MergedMetric, MetricMerger
from nblaunch.metrics.names import identity
from nblaunch.metrics.sources import MetricSource, SourceKind, SourceSet, TextRules
from nblaunch.spec.options import Options
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import Tail

_PRINTED = (SourceKind.RANK_OUTPUT, SourceKind.OTHER_OUTPUT)


class ExactCurve(NamedTuple):
    steps: NDArray[np.int64]  # rising
    values: NDArray[np.float64]
    seconds: NDArray[np.float32]  # since the job started; NaN where that is not known

    def at(self, indexes: Any) -> "ExactCurve":
        return ExactCurve(self.steps[indexes], self.values[indexes], self.seconds[indexes])


class _Columns:
    """One rank's points of one metric, in the order of their writing."""

    def __init__(self) -> None:
        self.size = 0
        self._arrays = [np.empty(0, kind) for kind in (np.int64, np.float64, np.float32)]

    def extend(self, steps: list[int], values: list[float], seconds: list[float]) -> None:
        start, self.size = self.size, self.size + len(steps)
        columns: tuple[Sequence[float], ...] = steps, values, seconds
        for index, new in enumerate(columns):
            if len(old := self._arrays[index]) < self.size:  # room that is not used takes no memory
                self._arrays[index] = np.empty(8 * self.size, old.dtype)
                self._arrays[index][:start] = old[:start]
            self._arrays[index][start : self.size] = new

    def curve(self) -> ExactCurve:
        """A step that was written again has its later value."""
        curve = ExactCurve(*self._arrays).at(slice(self.size))  # type: ignore[arg-type]
        if (curve.steps[1:] > curve.steps[:-1]).all():
            return curve
        return _first_at_each_step(curve.at(slice(None, None, -1)))


class ExactMetrics:
    """Follows a job's files. A bounded merger decides which sources make up each metric."""

    def __init__(
        self, run: RunFolder, options: Options, started: float, names: Iterable[str]
    ) -> None:
        self.is_behind = True
        self._started, self._wanted = started, set(map(identity, names))
        self._sources = SourceSet(run, TextRules(options.metric, options.no_log_parsing))
        self._merger = MetricMerger(bounded=True, wanted=self._wanted)
        # By launcher call, kind and name, and then by attempt and rank.
        self._columns: dict[tuple[int, SourceKind, str], dict[tuple[int, int], _Columns]] = {}
        self._print_times = Tail(run.print_times)
        self._printed: dict[int, list[tuple[int, float]]] = {}  # steps and seconds, by launch
        self._merged: dict[str, MergedMetric] = {}
        self._complete = False

    @property
    def names(self) -> list[str]:
        """Those of the metrics that have points, as the job spells them."""
        return list(self._merged)

    def has(self, names: Iterable[str]) -> bool:
        return self._wanted.issuperset(map(identity, names))

    def advance(self, ended: bool, seconds: float = math.inf) -> None:
        """Reads for about this long at most."""
        if self._complete:
            return
        for source, points in self._sources.read(time.monotonic() + seconds):
            self._add(source, points)
        self.is_behind = any(source.has_unread for source in self._sources)
        if self.is_behind:
            return
        self._complete = ended
        for source, points in self._sources.read_to_the_end() if ended else ():
            self._add(source, points)
        for record in self._print_times.records():
            known = self._printed.setdefault(record["launch"], [])
            while known and known[-1][0] >= record["step"]:  # the ranks have been restarted
                known.pop()
            known.append((record["step"], record["time"] - self._started))
        self._merged = self._merger.merged(ended, observed=True)

    def ranks(self, name: str) -> list[int]:
        """Those that have given the metric."""
        parts = self._merged[name].parts if name in self._merged else []
        return sorted({rank for part in parts for _, rank in self._columns.get(part[:3], ())})

    def curve(self, name: str, rank: int | None = None) -> ExactCurve | None:
        """One rank's points, or the mean over the ranks. None if there are none."""
        if not (metric := self._merged.get(name)):
            return None
        curves: list[ExactCurve] = []
        for part in metric.parts:
            if curve := self._part(part, rank):
                # Printed values only stand in for those that TensorBoard has yet to write.
                extends = curves and part.kind in _PRINTED and part.launch == metric.parts[0].launch
                curves.append(curve.at(curve.steps > curves[0].steps[-1]) if extends else curve)
        if not curves:
            return None
        curve = _overlaid(curves)
        if rank is None and not self._complete:  # as far as the slowest rank has come
            return _up_to(curve, max(metric.points))
        return curve

    def _add(self, source: MetricSource, points: list[MetricPoint]) -> None:
        self._merger.add(source, points)
        kept: dict[str, _Columns] = {}
        for name in {name for point in points for name in point.values}:
            if identity(name) in self._wanted:
                by_process = self._columns.setdefault((source.launch, source.kind, name), {})
                kept[name] = by_process.setdefault((source.attempt, source.rank), _Columns())
        for name, columns in kept.items():
            own = [point for point in points if isinstance(point.values.get(name), float | int)]
            columns.extend(
                [max(-(2**62), min(point.step, 2**62)) for point in own],
                [point.values[name] for point in own],
                [(point.time or math.nan) - self._started for point in own],
            )

    def _part(self, part: CurvePart, rank: int | None) -> ExactCurve | None:
        by_attempt: dict[int, list[ExactCurve]] = {}
        for (attempt, own_rank), columns in self._columns.get(part[:3], {}).items():
            if rank in (None, own_rank) and columns.size:
                by_attempt.setdefault(attempt, []).append(columns.curve())
        if not by_attempt:
            return None
        latest_first = [_mean(by_attempt[attempt]) for attempt in sorted(by_attempt, reverse=True)]
        steps, values, seconds = _overlaid(latest_first)
        if part.kind in _PRINTED and (known := self._printed.get(part.launch)):
            seconds = np.interp(steps, *np.array(known).T).astype(np.float32)
        curve = ExactCurve(steps + part.shift if part.shift else steps, values, seconds)
        curve = curve if part.end == math.inf else _up_to(curve, int(part.end))
        return curve if len(curve.steps) else None


def _up_to(curve: ExactCurve, step: int) -> ExactCurve:
    return curve.at(slice(int(np.searchsorted(curve.steps, step, side="right"))))


def _overlaid(curves: Sequence[ExactCurve]) -> ExactCurve:
    """Each step has the value of the first curve that has it."""
    if not curves[1:]:
        return curves[0]
    return _first_at_each_step(ExactCurve(*map(np.concatenate, zip(*curves, strict=True))))


def _first_at_each_step(curve: ExactCurve) -> ExactCurve:
    return curve.at(np.unique(curve.steps, return_index=True)[1])


def _mean(curves: Sequence[ExactCurve]) -> ExactCurve:
    """It adds one rank at a time, so that it needs little memory."""
    if not curves[1:]:
        return curves[0]
    steps = curves[0].steps
    for curve in curves[1:]:
        steps = steps if np.array_equal(steps, curve.steps) else np.union1d(steps, curve.steps)
    totals, counts = np.zeros(len(steps)), np.zeros(len(steps), np.int32)
    seconds = np.full(len(steps), np.nan, np.float32)
    last, differ = np.zeros(len(steps)), np.zeros(len(steps), bool)
    for curve in curves:
        where = slice(None) if len(curve.steps) == len(steps) else steps.searchsorted(curve.steps)
        with np.errstate(all="ignore"):  # infinities are values like any other
            totals[where] += curve.values
        differ[where] |= (counts[where] > 0) & (last[where] != curve.values)
        last[where] = curve.values
        counts[where] += 1
        seconds[where] = np.fmax(seconds[where], curve.seconds)
    np.divide(totals, counts, out=last, where=differ)  # dividing could change an equal value
    return ExactCurve(steps, last, seconds)
