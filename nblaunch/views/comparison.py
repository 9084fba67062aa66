"""The live view of a comparison: overlaid curves, and what differs."""

import time
from collections import Counter
from collections.abc import Iterator

from nblaunch.client.comparison import Comparison, Ranking
from nblaunch.client.job import Job
from nblaunch.spec.problems import count
from nblaunch.views import units
from nblaunch.views.cards import title_row
from nblaunch.views.chart_board import ChartBoard, ChartedJob
from nblaunch.views.charts import COLOURS, chart_images
from nblaunch.views.columns import option_columns, result_columns
from nblaunch.views.job_rows import JobRowsView
from nblaunch.views.markup import Content, Html, button, fold, join, message, tag
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import comparison_text
from nblaunch.views.view import Action, SlotDrawer, Slots

_DIFF_TAGS = {"+": "span.added", "-": "span.removed", "@": "span.muted"}


class ComparisonView(JobRowsView):
    first_charts = 4
    opens_diff = True

    def __init__(self, comparison: Comparison, **actions: Action) -> None:
        self._comparison, self._ranking = comparison, Ranking(None, {})
        self._board = ChartBoard(self.first_charts, lead=comparison.metric)
        self._diff = _diff_section(comparison.code_differences(), self.opens_diff)
        drawers = [SlotDrawer(self._draw_all, 1.0, cpu_share=0.02), self._board.reader]
        super().__init__(drawers, {"stop_all": self._stop_all, **actions}, self._board.queries)

    def jobs(self) -> list[Job]:
        return self._comparison.jobs

    def source_code(self) -> str:
        comparison = self._comparison
        arguments = [f'"{job.id[-6:]}"' for job in comparison.jobs]
        arguments += [f"metric={comparison.metric!r}"] * (comparison.metric != "loss")
        arguments += ['mode="max"'] * (comparison.mode == "max")
        return f"nblaunch.compare({', '.join(arguments)})"

    @property
    def is_reading(self) -> bool:
        return self._board.is_reading

    def static_content(self) -> tuple[Content, str]:
        charts = chart_images(self._board.first_charts())
        html = join(self._head(live=False), charts, self._rows(live=False), self._diff)
        return html, comparison_text(self._comparison, self._snapshots)

    def static_omissions(self) -> Iterator[str]:
        if self._board.hidden:
            yield count(self._board.hidden, "chart")

    def _draw_all(self) -> Slots:
        self._snapshots = [JobSnapshot(job) for job in self._comparison.jobs]
        self._ranking = self._rank()
        return {
            "head": self._head(live=True),
            **self._board.draw([self._charted(snapshot) for snapshot in self._snapshots]),
            "controls": join(self._board.more_button(), self._rows(live=True)),
            "details": self._diff,
        }

    def _rank(self) -> Ranking:
        return self._comparison.ranking()

    def _title(self) -> str:
        return count(len(self._snapshots), "job")

    def _head(self, live: bool) -> Html:
        states = Counter(snapshot.shown_state for snapshot in self._snapshots)
        counts = " · ".join(f"{number} {state}" for state, number in states.items())
        alive = any(snapshot.alive for snapshot in self._snapshots)
        as_of = alive and not live and f" · as of {units.full_date(time.time())}"
        stop = alive and live and button("Stop all", "stop_all")
        title = title_row(None, tag("b.name", self._title()), (counts, as_of), stop)
        note = self._snapshots[0].safe_text(self._ranking.note)
        return join(title, note and message("info" if self._ranking.best else "warning", note))

    def _rows(self, live: bool) -> Html:
        results = result_columns(self._comparison, self._ranking)[::-1]  # the metric stays in sight
        return self._table([*results, *option_columns(self._comparison, self._snapshots)], live)

    def _name(self, snapshot: JobSnapshot) -> Html:
        """The job's name, after the colour of its curves. The best job is marked."""
        extreme = "lowest" if self._comparison.mode == "min" else "highest"
        best = tag("span.best", "best", title=f"The {extreme} {self._comparison.metric}")
        swatch = tag("i.swatch", style=f"background: {self._colour(snapshot)}")
        return join(
            swatch, super()._name(snapshot), snapshot.job == self._ranking.best and (" ", best)
        )

    def _colour(self, snapshot: JobSnapshot) -> str:
        return COLOURS[self._snapshots.index(snapshot) % len(COLOURS)]

    def _charted(self, snapshot: JobSnapshot) -> ChartedJob:
        label = f"{snapshot.name} {self._suffix(snapshot)}".rstrip()
        return ChartedJob(
            snapshot, label, self._colour(snapshot), snapshot.job == self._ranking.best
        )

    def _stop_all(self, _: None) -> None:
        for snapshot in reversed(self._snapshots):  # the queued ones first, or they would start
            if snapshot.alive:
                snapshot.job.request_stop()


def _diff_section(text: str, open: bool) -> Html:
    lines = units.clip(text, 40_000).splitlines(keepends=True)
    marked = (tag(_DIFF_TAGS.get(line[:1], "span"), line) for line in lines)
    return fold("Code that differs", tag("pre.scroll", marked), open=open) if lines else Html()
