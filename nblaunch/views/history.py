"""The earlier runs of a panel's cell."""

from collections.abc import Callable, Sequence

from nblaunch.client.comparison import Comparison, Ranking
from nblaunch.client.job import Job
from nblaunch.spec.options import Options
from nblaunch.views.cards import badge
from nblaunch.views.comparison import ComparisonView
from nblaunch.views.markup import Html, button, join, tag
from nblaunch.views.snapshot import JobSnapshot


class RunHistory(ComparisonView):
    first_charts = 1
    opens_diff = False

    def __init__(self, jobs: Sequence[Job], use_settings: Callable[[Options], None]) -> None:
        names = [series.name for job in jobs for series in job.summary().series]
        metric = "loss" if "loss" in names or not names else names[0]
        super().__init__(
            Comparison(jobs, metric), use=lambda id: use_settings(self._job(id).spec.options)
        )

    def _title(self) -> str:
        return "Runs of this cell"

    def _rank(self) -> Ranking:
        """Only of a loss is it known that lower is better."""
        with_loss = [snapshot for snapshot in self._snapshots if snapshot.series("loss")]
        return super()._rank() if len(with_loss) > 1 else Ranking(None, {})

    def _state(self, snapshot: JobSnapshot, live: bool) -> Html:
        state = badge(snapshot.shown_state, live)
        if not (failure := snapshot.status.failure):
            return state
        return join(
            state, " ", tag("span.kind", failure.kind, title=snapshot.safe_text(failure.message))
        )

    def _buttons(self, snapshot: JobSnapshot) -> Html:
        return join(
            button("Use these settings", "use", snapshot.job.id), " ", super()._buttons(snapshot)
        )
