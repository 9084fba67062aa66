"""The live view of a comparison or a sweep: overlaid curves, and what differs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.store.records import Series
from nblaunch.views import units
from nblaunch.views.charts import COLOURS, Chart, Curve, chart_data, chart_images
from nblaunch.views.markup import Content, Html, button, fold, join, tag
from nblaunch.views.rows import comparison_columns
from nblaunch.views.scene import Scene
from nblaunch.views.table import JobRows
from nblaunch.views.text import comparison_text
from nblaunch.views.view import Part, Slots

MOST_CHARTS = 4
MOST_POINTS = 4000  # in one chart, shared among its curves
_DIFF_LOOKS = {"+": "span.added", "-": "span.removed", "@": "span.muted"}


class Overlay(JobRows):
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._best: str | None = None
        self._thinned: dict[tuple[int, str], tuple[Series, Curve]] = {}
        self._code = _diff(comparison.code_differences())
        super().__init__(Part(self._draw_all, 1.0, share=0.02))

    def subjects(self) -> list[Job]:
        return self._comparison.jobs

    def picture(self) -> tuple[Content, str]:
        html = join(self._head(), chart_images(self._charts()), self._rows(live=False), self._code)
        return html, comparison_text(self._comparison, self._scenes)

    def _draw_all(self) -> Slots:
        self._scenes = [Scene.of(job) for job in self._comparison.jobs]
        best = self._comparison.best
        self._best = best.id if best else None
        alive = any(scene.alive for scene in self._scenes)
        return {
            "head": self._head(alive and button("Stop all", "stop_all")),
            "charts": chart_data(self._charts()),
            "controls": self._rows(live=True),
            "details": self._code,
        }

    def _head(self, buttons: Content = None) -> Html:
        states = Counter(scene.status.state for scene in self._scenes)
        tally = " · ".join(f"{number} {state}" for state, number in states.items())
        title = tag("b.name", f"{len(self._scenes)} jobs")
        return tag("div.row.title", title, " ", tag("span.muted.grow", tally), buttons)

    def _rows(self, live: bool) -> Html:
        extreme = "lowest" if self._comparison.mode == "min" else "highest"
        best = tag("span.best", "best", title=f"The {extreme} {self._comparison.metric}")
        names = [
            join(
                tag("i.swatch", style=f"background: {_colour(index)}"),
                self._name(scene),
                scene.job.id == self._best and join(" ", best),
            )
            for index, scene in enumerate(self._scenes)
        ]
        return self._table(names, comparison_columns(self._comparison, self._scenes), live)

    def _charts(self) -> list[Chart]:
        """The metric that is compared, then those that the most jobs have."""
        shared = Counter(series.name for scene in self._scenes for series in scene.summary.series)
        names = sorted(shared, key=lambda name: (name != self._comparison.metric, -shared[name]))
        return [
            Chart(
                self._scenes[0].label(name),
                [
                    self._curve(index, scene, series)
                    for index, scene in enumerate(self._scenes)
                    if (series := scene.series(name))
                ],
            )
            for name in names[:MOST_CHARTS]
        ]

    def _curve(self, index: int, scene: Scene, series: Series) -> Curve:
        source, curve = self._thinned.get((index, series.name), (None, None))
        if curve is None or source is not series:
            curve = Curve(series.steps, series.values, scene.name, _colour(index))
            curve = curve.thinned(max(20, MOST_POINTS // len(self._scenes)))
            self._thinned[index, series.name] = series, curve
        return replace(curve, bold=scene.job.id == self._best)

    def do_stop_all(self, _: None) -> None:
        for scene in reversed(self._scenes):  # the queued ones first, or they would start
            if scene.alive:
                scene.job.request_stop()


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _diff(text: str) -> Html:
    lines = units.clip(text, 40_000).splitlines(keepends=True)
    marked = (tag(_DIFF_LOOKS.get(line[:1], "span"), line) for line in lines)
    return fold("Code that differs", tag("pre.scroll", marked), open=True) if lines else Html()
