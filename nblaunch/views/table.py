"""The live table of jobs."""

import time
from collections.abc import Iterator, Mapping, Sequence

from ipywidgets import VBox

from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.store import disk
from nblaunch.store.folder import RunFolder
from nblaunch.views.cards import badge, stop_button
from nblaunch.views.columns import NO_JOBS, JobColumn, job_columns
from nblaunch.views.markup import Content, Html, button, join, message, table, tag
from nblaunch.views.monitor import Monitor
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import jobs_text
from nblaunch.views.view import Action, Query, SlotDrawer, Slots, View

PAGE_SIZE = 20
_MEASURE_EVERY = 10.0  # seconds
_SHOWN_SHARED = 2**20  # nearly every job shares a few kilobytes
_SHARED = "Other jobs have this data too. It is stored once, and freed with the last of them."


class JobRowsView(View):
    """A view with a row for each job, and room below for the one that the user opens."""

    def __init__(
        self,
        drawers: Sequence[SlotDrawer],
        actions: Mapping[str, Action],
        queries: Mapping[str, Query],
    ) -> None:
        self._snapshots: list[JobSnapshot] = []
        self._opened: Monitor | None = None
        actions = {"stop": self._stop, "open": self._toggle_open, **actions}
        super().__init__(drawers, actions, queries)
        self.root = VBox([self.widget])

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        super().close()
        self.root.close()

    def _table(self, columns: Sequence[JobColumn], live: bool) -> Html:
        """A row for each job: its name, its state, `columns`, and its buttons if `live`."""
        name = JobColumn("Job", self._name)
        state = JobColumn("State", lambda s: self._state(s, live))
        buttons = JobColumn("", lambda s: self._buttons(s) if live else "", True)
        columns = [name, state, *columns, buttons]
        rows = ([column.cell(snapshot) for column in columns] for snapshot in self._snapshots)
        numbers = [index for index, column in enumerate(columns) if column.numeric]
        return tag("div.jobs", table([column.title for column in columns], rows, numbers))

    def _name(self, snapshot: JobSnapshot) -> Html:
        suffix = self._suffix(snapshot)
        return tag(
            "span", snapshot.name, suffix and tag("span.muted", " ", suffix), title=snapshot.job.id
        )

    def _state(self, snapshot: JobSnapshot, live: bool) -> Html:
        return badge(snapshot.state, live)

    def _suffix(self, snapshot: JobSnapshot) -> str:
        """The end of the job's id, if another job has the same name."""
        shared = sum(other.job.name == snapshot.job.name for other in self._snapshots) > 1
        return snapshot.job.id[-6:] if shared else ""

    def _buttons(self, snapshot: JobSnapshot) -> Html:
        job_id = snapshot.job.id
        label = "Close" if self._opened and self._opened.first_job.id == job_id else "Open"
        return join(snapshot.alive and stop_button(snapshot), " ", button(label, "open", job_id))

    def _job(self, job_id: str) -> Job:
        return next(snapshot.job for snapshot in self._snapshots if snapshot.job.id == job_id)

    def _stop(self, job_id: str) -> None:
        self._job(job_id).request_stop()

    def _toggle_open(self, job_id: str) -> None:
        old = self._opened
        self._opened = None if old and old.first_job.id == job_id else Monitor(self._job(job_id))
        if self._opened:
            self._opened.widget.reveals = True
        self.root.children = [view.widget for view in (self, self._opened) if view]
        if old:
            old.close()


class JobTable(JobRowsView):
    """The view of `nblaunch.jobs()`. It is never final, since a new job may start at any time."""

    def __init__(self, jobs: JobList) -> None:
        self._jobs = jobs
        self._limit = PAGE_SIZE
        self._usages: dict[RunFolder, disk.DiskUsage] = {}
        self._measured: object = None  # the jobs, their states and the time that those are for
        drawer = SlotDrawer(self._draw_rows, 1.0, cpu_share=0.01)
        super().__init__([drawer], {}, {"more": self._show_more})

    def source_code(self) -> str:
        return "nblaunch.jobs()" if self._jobs.folder else "nblaunch.jobs(all=True)"

    def static_omissions(self) -> Iterator[str]:
        if (older := len(self._jobs) - self._limit) > 0:
            yield count(older, "older job")
        yield "any job that was launched since"

    def static_content(self) -> tuple[Content, str]:
        return self._rows(live=False), jobs_text(self._snapshots, clock=False)

    def _draw_rows(self) -> Slots:
        self._jobs = self._jobs.refreshed()
        self._snapshots = [JobSnapshot(job) for job in self._jobs[: self._limit]]
        older = len(self._jobs) - self._limit
        more = older > 0 and tag("div.row", button(f"Older jobs ({older:,})", "more"))
        damaged = (message("warning", text) for text in self._jobs.unreadable[:PAGE_SIZE])
        return {"head": self._rows(live=True), "controls": join(more), "details": join(damaged)}

    def _rows(self, live: bool) -> Html:
        if not self._snapshots:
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
