"""The base class of the views that have a row for each job."""

from collections.abc import Iterable, Mapping, Sequence

from ipywidgets import VBox

from nblaunch.client.job import Job
from nblaunch.views.cards import badge, stop_button
from nblaunch.views.columns import JobColumn
from nblaunch.views.markup import Content, Html, button, join, table, tag
from nblaunch.views.monitor import Monitor
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.view import Action, Query, SlotDrawer, View


class JobRowsView(View):
    """A view with a row for each job, and room below for the one that the user opens."""

    def __init__(
        self,
        drawers: Sequence[SlotDrawer],
        actions: Mapping[str, Action],
        queries: Mapping[str, Query],
    ) -> None:
        self._snapshots: list[JobSnapshot] = []
        self._opened: View | None = None
        self._opened_id = ""
        actions = {"stop": self._stop, "open": self._toggle_open, **actions}
        super().__init__(drawers, actions, queries)
        self.root = VBox([self.widget])

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        super().close()
        self.root.close()

    def _table(self, columns: Sequence[JobColumn], live: bool, first: str = "Job") -> Html:
        """A row for each job: its name, its state, `columns`, and its buttons if `live`."""
        name = JobColumn(first, self._name)
        state = JobColumn("State", lambda s: self._state(s, live))
        buttons = JobColumn("", lambda s: self._buttons(s) if live else "", True)
        columns = [name, state, *columns, buttons]
        rows = self._cells(columns, live)
        numbers = [index for index, column in enumerate(columns) if column.numeric]
        return tag("div.jobs", table([column.title for column in columns], rows, numbers))

    def _cells(self, columns: Sequence[JobColumn], live: bool) -> Iterable[Iterable[Content]]:
        return ([column.cell(snapshot) for column in columns] for snapshot in self._snapshots)

    def _name(self, snapshot: JobSnapshot) -> Html:
        suffix = self._suffix(snapshot)
        return tag(
            "span", snapshot.name, suffix and tag("span.muted", " ", suffix), title=snapshot.job.id
        )

    def _state(self, snapshot: JobSnapshot, live: bool) -> Html:
        return badge(snapshot.shown_state, live)

    def _suffix(self, snapshot: JobSnapshot) -> str:
        """The end of the job's id, if another job has the same name."""
        shared = sum(other.job.name == snapshot.job.name for other in self._snapshots) > 1
        return snapshot.job.id[-6:] if shared else ""

    def _buttons(self, snapshot: JobSnapshot) -> Html:
        return join(snapshot.alive and stop_button(snapshot), " ", self._opener(snapshot.job.id))

    def _opener(self, row_id: str) -> Html:
        return button("Close" if self._opened_id == row_id else "Open", "open", row_id)

    def _job(self, job_id: str) -> Job:
        return next(snapshot.job for snapshot in self._snapshots if snapshot.job.id == job_id)

    def _stop(self, job_id: str) -> None:
        self._job(job_id).request_stop()

    def _view_of(self, row_id: str) -> View:
        return Monitor(self._job(row_id))

    def _toggle_open(self, row_id: str) -> None:
        old = self._opened
        self._opened = None if self._opened_id == row_id else self._view_of(row_id)
        self._opened_id = row_id if self._opened else ""
        if self._opened:
            self._opened.widget.reveals = True
        self.root.children = [self.widget, *([self._opened.root] if self._opened else [])]
        if old:
            old.close()
