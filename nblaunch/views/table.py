"""The live table of jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ipywidgets import VBox

from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.views.cards import badge, stop_button
from nblaunch.views.markup import Content, Html, button, join, notice, table, tag
from nblaunch.views.monitor import Monitor
from nblaunch.views.rows import NO_JOBS, Column, job_columns
from nblaunch.views.scene import Scene
from nblaunch.views.text import jobs_text
from nblaunch.views.view import Part, Slots, View

PAGE = 20


class JobRows(View):
    """A view with a row for each job, and room below for the one that the user opens."""

    def __init__(self, *parts: Part) -> None:
        self._scenes: list[Scene] = []
        self._opened: Monitor | None = None
        super().__init__(*parts)
        self._box = VBox([self.widget])

    def root(self) -> Any:
        return self._box

    def _table(self, names: Sequence[Content], columns: Sequence[Column], live: bool) -> Html:
        rows = (
            [
                name,
                badge(scene.status.state),
                *(column.cells[index] for column in columns),
                live and self._buttons(scene),
            ]
            for index, (name, scene) in enumerate(zip(names, self._scenes, strict=True))
        )
        header = ["Job", "State", *(column.title for column in columns), ""]
        numbers = [2 + index for index, column in enumerate(columns) if column.numeric]
        return table(header, rows, [*numbers, len(header) - 1])

    def _name(self, scene: Scene) -> Html:
        """Jobs of one name are told apart by the end of the id, which `attach` takes too."""
        job = scene.job
        shared = sum(other.job.name == job.name for other in self._scenes) > 1
        return tag("span", scene.name, shared and tag("span.muted", " ", job.id[-6:]), title=job.id)

    def _buttons(self, scene: Scene) -> Html:
        job_id = scene.job.id
        label = "Close" if self._opened and self._opened.first.id == job_id else "Open"
        return join(scene.alive and stop_button(scene), " ", button(label, "open", job_id))

    def _job(self, job_id: str) -> Job:
        return next(scene.job for scene in self._scenes if scene.job.id == job_id)

    def do_stop(self, job_id: str) -> None:
        self._job(job_id).request_stop()

    def do_open(self, job_id: str) -> None:
        old = self._opened
        self._opened = None if old and old.first.id == job_id else Monitor(self._job(job_id))
        self._box.children = [view.widget for view in (self, self._opened) if view]
        if old:
            old.close()


class JobTable(JobRows):
    def __init__(self, jobs: JobList) -> None:
        self._jobs = jobs
        self._most = PAGE
        super().__init__(Part(self._draw_rows, 1.0, share=0.01))

    def subjects(self) -> None:
        return None  # another job may come at any time

    def picture(self) -> tuple[Content, str]:
        return self._rows(live=False), jobs_text(self._scenes, clock=False)

    def _draw_rows(self) -> Slots:
        self._jobs = self._jobs.refreshed()
        self._scenes = [Scene.of(job) for job in self._jobs[: self._most]]
        older = len(self._jobs) - self._most
        more = older > 0 and tag("div.row", button(f"Older jobs ({older:,})", "more"))
        damaged = (notice("warning", tag("p", text)) for text in self._jobs.unreadable[:PAGE])
        return {"head": self._rows(live=True), "controls": join(more), "details": join(damaged)}

    def _rows(self, live: bool) -> Html:
        if not self._scenes:
            return tag("p.muted", NO_JOBS)
        names = [self._name(scene) for scene in self._scenes]
        return self._table(names, job_columns(self._scenes, clock=live), live)

    def do_more(self, _: None) -> None:
        self._most += PAGE
