"""The live table of jobs."""

import time
from collections.abc import Iterable, Iterator, Sequence

from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.client.sweeps import Sweep
from nblaunch.spec.problems import count
from nblaunch.spec.secrets import Masker
from nblaunch.spec.sizes import format_size
from nblaunch.store import disk
from nblaunch.store.folder import RunFolder
from nblaunch.views import units
from nblaunch.views.cards import badge
from nblaunch.views.columns import NO_JOBS, JobColumn, job_columns, sweep_cells
from nblaunch.views.job_rows import JobRowsView
from nblaunch.views.markup import Content, Html, button, join, message, tag
from nblaunch.views.snapshot import MAX_NAME_LENGTH, JobSnapshot
from nblaunch.views.sweep import SweepView
from nblaunch.views.sweep_points import SweepPoints
from nblaunch.views.sweep_report import setting_text
from nblaunch.views.text import jobs_text
from nblaunch.views.view import SlotDrawer, Slots, View

PAGE_SIZE = 20
_MEASURE_EVERY = 10.0  # seconds
_SHOWN_SHARED = 2**20  # nearly every job shares a few kilobytes
_SHARED = "Other jobs have this data too. It is stored once, and freed with the last of them."


class JobTable(JobRowsView):
    """The view of `nblaunch.jobs()`. It is never final, since a new job may start at any time."""

    def __init__(self, jobs: JobList) -> None:
        self._jobs = jobs
        self._limit, self._older = PAGE_SIZE, 0
        self._top: list[JobSnapshot | SweepPoints] = []  # the rows, but for those of points
        self._sweeps: dict[str, SweepPoints] = {}  # those among them, by id
        self._unfolded: set[str] = set()
        self._usages: dict[RunFolder, disk.DiskUsage] = {}
        self._measured: object = None  # the jobs, their states and the time that those are for
        drawer = SlotDrawer(self._draw_rows, 1.0, cpu_share=0.01)
        super().__init__([drawer], {}, {"more": self._show_more, "unfold": self._toggle_fold})

    def source_code(self) -> str:
        return "nblaunch.jobs()" if self._jobs.folder else "nblaunch.jobs(all=True)"

    def static_omissions(self) -> Iterator[str]:
        if self._older > 0:
            yield count(self._older, "older job")
        if self._sweeps.keys() - self._unfolded:
            yield "the points of sweeps"
        yield "any job that was launched since"

    def static_content(self) -> tuple[Content, str]:
        return self._rows(live=False), jobs_text(self._top, clock=False)

    def _draw_rows(self) -> Slots:
        self._jobs = self._jobs.refreshed()
        rows = self._jobs.top_level()
        self._top = [self._read(row) for row in rows[: self._limit]]
        self._sweeps = {row.sweep.id: row for row in self._top if isinstance(row, SweepPoints)}
        self._snapshots = [row for row in self._top if isinstance(row, JobSnapshot)]
        for sweep_id in self._unfolded & self._sweeps.keys():
            self._snapshots += map(JobSnapshot, _shown_points(self._sweeps[sweep_id]))
        older = self._older = len(rows) - self._limit
        more = older > 0 and tag("div.row", button(f"Older jobs ({older:,})", "more"))
        damaged = (message("warning", text) for text in self._jobs.unreadable[:PAGE_SIZE])
        return {"head": self._rows(live=True), "controls": join(more), "details": join(damaged)}

    def _read(self, row: Job | Sweep) -> JobSnapshot | SweepPoints:
        if isinstance(row, Job):
            return JobSnapshot(row)
        points = self._sweeps.get(row.id) or SweepPoints(row)
        points.refresh()
        return points

    def _cells(self, columns: Sequence[JobColumn], live: bool) -> Iterator[Iterable[Content]]:
        for row in self._top:
            if isinstance(row, JobSnapshot):
                yield [column.cell(row) for column in columns]
                continue
            yield self._sweep_cells(row, live)
            shown = [s for s in self._snapshots if s.job.manifest.sweep == row.sweep.id]
            for snapshot in shown:
                yield [_point_name(row.sweep, snapshot), *(c.cell(snapshot) for c in columns[1:])]
            if shown and (left := len(row.points) - len(shown)):
                text = tag("div.point.muted", f"{left:,} more, in the sweep's view")
                yield [text, *[""] * (len(columns) - 1)]

    def _sweep_cells(self, points: SweepPoints, live: bool) -> list[Content]:
        sweep, name = points.sweep, units.clip(Masker()(points.sweep.name), MAX_NAME_LENGTH)
        is_open = str(sweep.id in self._unfolded).lower()
        toggle = button(name, "unfold", sweep.id, "toggle", aria_expanded=is_open, title=sweep.id)
        state = tag("span", badge(points.status().state, live), title=points.describe())
        stop = points.is_alive and button("Stop all", "stop", sweep.id)
        first = join(toggle if live else name, tag("span.muted", " sweep"))
        buttons = live and join(stop, " ", self._opener(sweep.id))
        return [first, state, *sweep_cells(points, live), "", buttons]

    def _toggle_fold(self, sweep_id: str) -> None:
        self._unfolded ^= {sweep_id}

    def _stop(self, job_id: str) -> None:
        points = self._sweeps.get(job_id)
        (points.sweep if points else self._job(job_id)).request_stop()

    def _view_of(self, row_id: str) -> View:
        points = self._sweeps.get(row_id)
        return SweepView(points.sweep) if points else super()._view_of(row_id)

    def _rows(self, live: bool) -> Html:
        if not self._top:
            return tag("p.muted", NO_JOBS)
        self._measure()
        return self._table([*job_columns(live), JobColumn("Size", self._size, True)], live)

    def _measure(self) -> None:
        states = {snapshot.job.run: snapshot.state for snapshot in self._snapshots}
        now = states, len(self._jobs), time.monotonic() // _MEASURE_EVERY
        if now != self._measured:
            self._usages, self._measured = disk.usages(states), now

    def _size(self, snapshot: JobSnapshot) -> Html:
        usage = self._usages[snapshot.job.run]
        shared = tag("div.muted", f" {format_size(usage.shared)} shared", title=_SHARED)
        return join(format_size(usage.size), usage.shared >= _SHOWN_SHARED and shared)

    def _show_more(self, _: None) -> None:
        self._limit += PAGE_SIZE


def _point_name(sweep: Sweep, snapshot: JobSnapshot) -> Html:
    values = sweep.values_of(snapshot.job).items()
    text = snapshot.safe_name(" ".join(f"{key}={setting_text(key, v)}" for key, v in values))
    return tag("div.point", text or snapshot.name, title=snapshot.name)


def _shown_points(points: SweepPoints) -> list[Job]:
    """One page of them, in the sweep's order. Those that run are always among them."""
    first = sorted(points.points, key=lambda p: p.ended is not None or p.is_waiting)[:PAGE_SIZE]
    return [point.job for point in sorted(first, key=lambda point: point.number)]
