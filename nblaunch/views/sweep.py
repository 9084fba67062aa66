"""The live view of a sweep: the best point so far, the metric against each setting, and curves."""

import math
import time
from collections.abc import Iterator

from nblaunch.client.job import Job
from nblaunch.client.sweeps import Sweep
from nblaunch.spec.problems import count
from nblaunch.views import cards, units
from nblaunch.views.chart_board import ChartBoard, ChartedJob
from nblaunch.views.charts import COLOURS, GREY, chart_images
from nblaunch.views.columns import JobColumn
from nblaunch.views.job_rows import JobRowsView
from nblaunch.views.markup import Content, Html, button, join, message, tag
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.sweep_plots import PlottedPoint, sweep_plots
from nblaunch.views.sweep_points import PointState, SweepPoints
from nblaunch.views.sweep_report import PAGE_SIZE, SweepReport
from nblaunch.views.text import sweep_text
from nblaunch.views.view import SlotDrawer, Slots

FIRST_CHARTS = 4
_CURVES = COLOURS[:-1]  # the last is nearly the grey of pruned points
_READ_SECONDS = 0.3  # at a time, so that the other views are not held up


class SweepView(JobRowsView):
    """Its curves and its table have one page of the points. Its plots have all that have ended."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._points = sweep, SweepPoints(sweep)
        self._board = ChartBoard(FIRST_CHARTS, lead=sweep.metric)
        self._page, self._is_stopping = 0, False
        self._kept: dict[Job, JobSnapshot] = {}  # of the page's points that do not change
        self._plotted: object = None
        self._plots = Html()
        drawers = [
            SlotDrawer(self._draw_all, 1.0, cpu_share=0.02),
            SlotDrawer(self._go_on_reading, 0.0, cpu_share=1.0),
            self._board.reader,
        ]
        queries = {"page": self._turn, **self._board.queries}
        super().__init__(drawers, {"stop_all": self._stop_all}, queries)

    def jobs(self) -> list[SweepPoints]:
        return [self._points]

    def source_code(self) -> str:
        if self._sweep.stored:
            return f'nblaunch.attach("{self._sweep.id}")'
        return "The cell that showed this sweep"

    @property
    def is_reading(self) -> bool:
        return self._board.is_reading or self._points.is_reading

    def static_content(self) -> tuple[Content, str]:
        charts = chart_images(self._board.first_charts())
        html = join(self._head(live=False), self._plots, charts, self._rows(live=False))
        return html, sweep_text(self._report, self._snapshots)

    def static_omissions(self) -> Iterator[str]:
        if self._board.hidden:
            yield count(self._board.hidden, "chart")
        if others := len(self._points.points) - len(self._snapshots):
            yield f"the rows and curves of {count(others, 'point')}"

    def _draw_all(self) -> Slots:
        self._points.refresh()
        self._report = SweepReport(self._points, self._points.ranking(_READ_SECONDS))
        page = self._report.in_order()[self._page * PAGE_SIZE :][:PAGE_SIZE]
        self._snapshots = [self._snapshot(point) for point in page]
        pairs = zip(page, self._snapshots, strict=True)
        self._kept = {p.job: s for p, s in pairs if p.is_waiting or s.summary.complete}
        self._draw_plots()
        charted = [self._charted(snapshot) for snapshot in self._snapshots]
        return {
            "head": self._head(live=True),
            "notices": self._plots,
            **(self._board.draw(charted) if charted else {}),
            "controls": join(self._board.more_button(), self._rows(live=True), self._pager()),
        }

    def _go_on_reading(self) -> Slots:
        if not self._points.is_reading:
            return {}
        self._points.ranking(_READ_SECONDS)
        return {} if self._points.is_reading else self._draw_all()

    def _snapshot(self, point: PointState) -> JobSnapshot:
        kept = self._kept.get(point.job)
        return kept if kept and kept.shown_state == point.state else JobSnapshot(point.job)

    def _draw_plots(self) -> None:
        report, sweep = self._report, self._sweep
        if self._points.is_reading:
            return
        ended = (p for p in self._points.points if p.ended is not None and p.has_started)
        points = [self._plotted_point(p) for p in sorted(ended, key=lambda p: p.ended or 0)]
        if points != self._plotted:
            titles = {key: report.safe_name(key) for key in sweep.settings}
            metric = report.safe_name(sweep.metric)
            self._plotted = points
            self._plots = sweep_plots(points, metric, sweep.mode, titles, sweep.logarithmic)

    def _plotted_point(self, point: PointState) -> PlottedPoint:
        is_finished = point.state == "succeeded"
        has_value = is_finished or point.state in ("pruned", "stopped")
        value = self._sweep.result(point.job).value if has_value else math.nan
        is_best = is_finished and point is self._report.best
        return PlottedPoint(point.values, value, is_finished, is_best)

    def _head(self, live: bool) -> Html:
        report, points = self._report, self._points
        state, (ended, total) = points.status().state, points.progress()
        as_of = points.is_alive and not live and f" · as of {units.full_date(time.time())}"
        stop = (
            tag("span.muted", "Stopping…") if self._is_stopping else button("Stop all", "stop_all")
        )
        name = tag("b.name", report.name, title=self._sweep.id or None)
        subtitle = points.describe(), as_of
        figures = [cards.figure(label, value) for label, value in report.best_figures()]
        best = report.best is not None and tag(
            "div.figures.winner",
            tag("span.best", report.best_title),
            " ",
            figures,
            tag("span.muted", f"point {report.best.number:,}"),
        )
        return join(
            cards.title_row(
                cards.badge(state, live), name, subtitle, live and points.is_alive and stop
            ),
            cards.progress_bar(state, round(100 * ended / max(total, 1), 1)),
            best,
            (message(level, text) for level, text in report.messages()),
        )

    def _rows(self, live: bool) -> Html:
        if not self._snapshots:
            return tag("p.muted", "It has no points.") if not self._points.is_alive else Html()
        report = self._report
        columns: list[JobColumn] = [*report.result_columns()[::-1], *report.setting_columns()]
        return self._table(columns, live, first="Point")

    def _pager(self) -> Content:
        first, total = self._page * PAGE_SIZE, len(self._points.points)
        if total <= PAGE_SIZE:
            return None
        last = first + len(self._snapshots)
        text = f"{first + 1:,} to {last:,} of {total:,}. The best and the running ones come first."
        return tag(
            "div.row",
            button("Previous", "page", -1, aria_disabled=str(not first).lower()),
            button("Next", "page", 1, aria_disabled=str(last == total).lower()),
            tag("span.muted", text),
        )

    def _turn(self, direction: int) -> None:
        last = max(0, len(self._points.points) - 1) // PAGE_SIZE
        self._page = min(max(0, self._page + direction), last)

    def _name(self, snapshot: JobSnapshot) -> Html:
        point = self._report.point_of(snapshot)
        swatch = tag("i.swatch", style=f"background: {self._colour(snapshot)}")
        best = point is self._report.best and (" ", tag("span.best", "best"))
        return join(swatch, tag("span", f"{point.number:,}", title=snapshot.name), best)

    def _buttons(self, snapshot: JobSnapshot) -> Html:
        if self._report.point_of(snapshot).is_waiting:  # which spares a file call for each
            return join(button("Stop", "stop", snapshot.job.id), " ", self._opener(snapshot.job.id))
        return super()._buttons(snapshot)

    def _stop(self, job_id: str) -> None:
        super()._stop(job_id)
        self._points.watch(self._job(job_id))

    def _colour(self, snapshot: JobSnapshot) -> str:
        number = self._report.point_of(snapshot).number
        return GREY if snapshot.shown_state == "pruned" else _CURVES[number % len(_CURVES)]

    def _charted(self, snapshot: JobSnapshot) -> ChartedJob:
        point = self._report.point_of(snapshot)
        label = f"point {point.number:,}{', pruned' * (point.state == 'pruned')}"
        return ChartedJob(snapshot, label, self._colour(snapshot), point is self._report.best)

    def _stop_all(self, _: None) -> None:
        self._sweep.request_stop()
        self._is_stopping = True
