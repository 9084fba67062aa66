"""Chooses a view's charts and their points, as the user has set the charts' controls."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from nblaunch.client.job import Job, Join
from nblaunch.metrics.curves import MAX_POINTS
from nblaunch.metrics.names import find_name
from nblaunch.store.records import Mark
from nblaunch.views import units
from nblaunch.views.charts import COLOURS, Chart, ChartCurve, UnknownAxis, chart_data, is_noisy
from nblaunch.views.markup import Content, button, join, tag
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.view import Query, SlotDrawer, Slots

if TYPE_CHECKING:  # it loads NumPy, which a view needs only once a control is used
    from nblaunch.metrics.exact_history import ExactHistory

MORE_CHARTS = 12  # for each click
MAX_CHARTS = 48
MAX_MARKS = 20
SHARED_POINTS = 4000  # for the curves of one chart
_READ_SECONDS = 0.2  # at a time, so that the other views are not held up


@dataclass(frozen=True)
class ChartSettings:
    """The state of the controls in charts.js, which names a chart by the HTML of its title."""

    smoothing: float = 0.0
    log: bool = False
    axis: str = "step"  # or "time" or "tokens"
    by_rank: bool = False
    filter: str = ""
    group: str | None = None
    zoom: dict[str, list[float]] = field(default_factory=dict)  # the ends of a chart's x axis
    enlarged: list[str] = field(default_factory=list)


class ChartedJob(NamedTuple):
    snapshot: JobSnapshot
    label: str = ""  # empty in the view of one job
    colour: str = COLOURS[0]
    bold: bool = False
    joins: Sequence[Join] = ()  # its snapshot's summary then begins with the earlier jobs' curves


class ChartBoard:
    """It draws from the jobs' summaries, and reads all points only when those are not enough."""

    def __init__(self, first_charts: int, lead: str = "") -> None:
        self._first_charts, self._lead = first_charts, lead
        self._limit, self._settings = first_charts, ChartSettings()
        self._jobs: Sequence[ChartedJob] = ()
        self._groups: dict[str, str] = {}  # of each metric, in the order of the charts
        self._exact: dict[Job, ExactHistory] = {}
        self._writers: object = None  # the earlier jobs that those read
        self._drawn: object = None
        self.queries: dict[str, Query] = {"charts": self._change, "more_charts": self._show_more}
        self.reader = SlotDrawer(self._go_on_reading, 0.0, cpu_share=1.0)

    @property
    def is_reading(self) -> bool:
        return any(exact.is_behind for exact in self._exact.values())

    @property
    def hidden(self) -> int:
        """The number of metrics that the first charts leave out."""
        return max(0, len(self._groups) - self._first_charts)

    def draw(self, jobs: Sequence[ChartedJob]) -> Slots:
        self._jobs = jobs
        inputs = [(job.snapshot.summary, *job[1:]) for job in jobs], self._settings, self._limit
        if inputs == self._drawn:
            return {}
        self._drawn, self._groups = inputs, _grouped(self._names(), self._first_charts)
        if (writers := [join.writer for job in jobs for join in job.joins]) != self._writers:
            self._exact, self._writers = {}, writers
        self._exact = dict(self._readers(self._matching()[: self._limit]))
        self._read()
        return self._slots()

    def first_charts(self) -> list[Chart]:
        """As they are before the user sets anything."""
        known = [name for name in self._groups if any(j.snapshot.series(name) for j in self._jobs)]
        first = known[: self._first_charts]
        return [self._chart(name, ChartSettings(), large=name is first[0]) for name in first]

    def more_button(self) -> Content:
        left = len(self._matching()) - self._limit
        if left > 0 and self._limit < MAX_CHARTS:
            return tag("div.row", button(f"More charts ({left:,})", "more_charts"))
        return left > 0 and tag("p.muted", f"Filter the metrics to see the other {left:,}.")

    def _change(self, settings: dict[str, Any]) -> None:
        old, new = self._settings, ChartSettings(**settings)
        if (old.filter, old.group) != (new.filter, new.group):
            is_narrowed = new.filter or new.group is not None
            self._limit = 1 + MORE_CHARTS if is_narrowed else self._first_charts
        self._settings = new

    def _show_more(self, _: None) -> None:
        self._limit = min(self._limit + MORE_CHARTS, MAX_CHARTS)

    def _names(self) -> list[str]:
        """The lead metric, and then those that the most jobs have."""
        summaries = [job.snapshot.summary for job in self._jobs]
        counts = Counter(series.name for summary in summaries for series in summary.series)
        counts.update(name for summary in summaries for name in summary.other_names)
        lead = find_name(self._lead, counts)
        return sorted(counts, key=lambda name: (name != lead, -counts[name]))

    def _matching(self) -> list[str]:
        words, group = self._settings.filter.lower().split(), self._settings.group
        return [
            name
            for name, own in self._groups.items()
            if group in (None, own) and all(word in name.lower() for word in words)
        ]

    def _masked(self, name: str) -> str:
        return self._jobs[0].snapshot.job.mask(name)

    def _go_on_reading(self) -> Slots:
        if not self.is_reading:
            return {}
        self._read()
        return {} if self.is_reading else self._slots()

    def _read(self) -> None:
        for job, exact in self._exact.items():
            exact.advance(job.settled, _READ_SECONDS / len(self._exact))

    def _slots(self) -> Slots:
        shown, first = self._matching()[: self._limit], self._jobs[0]
        charts = [self._chart(name, self._settings, large=name is shown[0]) for name in shown]
        sizes = Counter(group for group in self._groups.values() if group)
        menu = {
            "settings": asdict(self._settings),
            "has_many": self.hidden > 0,
            "groups": [
                [name, n] for name, n in sizes.most_common(12) if self._masked(name) == name
            ],
            "has_ranks": not first.label and first.snapshot.plan.world_size != 1,
        }
        return {"charts": chart_data(charts), "chart_menu": menu}

    def _readers(self, shown: Sequence[str]) -> Iterator[tuple[Job, ExactHistory]]:
        for snapshot, *_, joins in self._jobs:
            if names := [n for n in shown if self._needs_exact(snapshot, n, self._settings)]:
                from nblaunch.views.exact_curves import TOKEN_COUNTS, exact_history

                names += TOKEN_COUNTS if self._settings.axis == "tokens" else ()
                exact = self._exact.get(job := snapshot.job)
                yield job, exact if exact and exact.has(names) else exact_history(job, joins, names)

    def _needs_exact(self, snapshot: JobSnapshot, name: str, settings: ChartSettings) -> bool:
        if not (series := snapshot.series(name)):
            return name in snapshot.summary.other_names
        key = join(self._masked(name))
        is_close = key in settings.zoom or key in settings.enlarged
        is_smoothed = bool(settings.smoothing) and is_noisy(name)
        needs_all = series.thinned and (is_close or is_smoothed)
        return needs_all or settings.by_rank or settings.axis != "step"

    def _chart(self, name: str, settings: ChartSettings, large: bool) -> Chart:
        try:
            curves, notes = self._curves(name, settings)
        except UnknownAxis as reason:  # all curves of a chart have the same axis
            curves, notes = self._curves(name, replace(settings, axis="step"))
            notes.append(f"by step, as {reason}")
        title, smoothing = self._masked(name), settings.smoothing * is_noisy(name)
        limit = max(20, min(MAX_POINTS, SHARED_POINTS // max(1, len(curves))))
        zoom = settings.zoom.get(join(title), ())
        chart = Chart(
            title,
            [curve.downsampled(limit, smoothing, zoom) for curve in curves],
            group=self._masked(self._groups[name]) if self._limit > self._first_charts else "",
            note="; ".join(dict.fromkeys(filter(None, notes))),
            axis=settings.axis if curves and curves[0].positions else "step",
            smoothing=smoothing,
        )
        if self._jobs[0].label or not curves:
            return chart
        snapshot = self._jobs[0].snapshot
        own_last = "" if curves[0].label else units.number(curves[0].values[-1])
        marks = [_on_axis(mark, curves[0]) for mark in _marks(snapshot, name, with_labels=large)]
        return replace(chart, latest=snapshot.last_value(name) or own_last, marks=marks)

    def _curves(self, name: str, settings: ChartSettings) -> tuple[list[ChartCurve], list[str]]:
        """The curves with all the points that are at hand, and notes on them."""
        curves, notes = [], []
        for snapshot, label, colour, bold, _ in self._jobs:
            own: list[ChartCurve] = []
            series, needs_exact = snapshot.series(name), self._needs_exact(snapshot, name, settings)
            if needs_exact and self.is_reading:
                notes.append("reading all points…")
            elif needs_exact and (exact := self._exact.get(snapshot.job)):
                from nblaunch.views.exact_curves import exact_curves

                own, more = exact_curves(snapshot, exact, name, settings.axis, settings.by_rank)
                if series and not own and settings.axis != "step":
                    raise UnknownAxis("its points are no longer in the run folder")
                notes += more
            if series and not own:
                own = [ChartCurve(series.steps, series.values, whole=not series.thinned)]
            curves += [
                replace(c, label=label, colour=colour, bold=bold) if label else c for c in own
            ]
        return curves, notes


def _marks(snapshot: JobSnapshot, name: str, with_labels: bool) -> list[Mark]:
    recent, series = snapshot.summary.marks[-MAX_MARKS:], snapshot.series(name)
    marks = [Mark(m.step, snapshot.safe_name(m.label) if with_labels else "") for m in recent]
    if series and series.first_bad_step is not None:
        marks.append(Mark(series.first_bad_step, "NaN or inf"))
    return marks


def _on_axis(mark: Mark, curve: ChartCurve) -> Mark:
    if not curve.positions:
        return mark
    index = min(bisect.bisect_left(curve.steps, mark.step), len(curve.steps) - 1)
    return replace(mark, step=curve.positions[index])  # type: ignore[arg-type]


def _grouped(names: Sequence[str], few: int) -> dict[str, str]:
    """Each name's prefix, with those of a prefix together. A few names need no groups."""
    if len(names) <= few:
        return dict.fromkeys(names, "")
    prefixes = {name: re.split("/" if "/" in name else "[._ ]", name)[0] for name in names}
    sizes = Counter(prefixes.values())
    groups = {n: p if "/" in n or (sizes[p] > 2 and p != n) else "" for n, p in prefixes.items()}
    groups[names[0]] = groups[names[0]] if "/" in names[0] else ""
    order = {
        group: n for n, group in enumerate(dict.fromkeys([groups[names[0]], "", *groups.values()]))
    }
    return dict(sorted(groups.items(), key=lambda item: order[item[1]]))
