"""Shows jobs, plans and comparisons: as widgets in a kernel, and as plain text elsewhere."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nblaunch.client import following, viewer
from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.client.profiling import Profile
from nblaunch.client.submission import Submission
from nblaunch.client.sweeps import Sweep
from nblaunch.compat.ipykernel import deferred_interrupts
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.store.batch_search import BatchSearch
from nblaunch.system.waiting import wait_until
from nblaunch.views import kernel
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import describe, job_text


class WidgetViewer(viewer.Viewer):
    """It imports widgets inside its methods, so that a job starts before any of them is loaded."""

    def display(self, subject: Any) -> None:
        """Shows the subject's view under the running cell, or prints it if there is no kernel."""
        if not kernel.current_kernel():
            print(describe(subject))
            return
        from nblaunch.views import comparison, details, monitor, speed, static_output, sweep, table

        if isinstance(subject, Job):
            monitor.Monitor(subject).show()
        elif isinstance(subject, Sweep):
            sweep.SweepView(subject).show()
        elif isinstance(subject, Comparison):
            comparison.ComparisonView(subject).show()
        elif isinstance(subject, JobList):
            table.JobTable(subject).show()
        elif isinstance(subject, Plan):
            static_output.publish(static_output.bundle(details.plan_card(subject), repr(subject)))
        elif isinstance(subject, Estimate):
            static_output.publish(_bundle(subject))
        elif isinstance(subject, Profile):
            static_output.publish(static_output.bundle(speed.profile_card(subject), repr(subject)))
        else:
            subject.show()

    def follow(self, job: Job) -> None:
        """Shows a job until its summary is final. KeyboardInterrupt passes through."""
        if not viewer.in_ipython():
            return
        if not kernel.current_kernel():
            following.echo(job)
            wait_until(lambda: job.settled)
            print(job_text(JobSnapshot(job)))
            return
        with deferred_interrupts():  # an interrupted import leaves its modules half loaded
            from nblaunch.views.monitor import Monitor

            monitor = Monitor(job)
        monitor.show()
        viewer.wait_with_views(lambda: job.settled)
        monitor.tick()

    def waiting(self) -> AbstractContextManager[Callable[[], None]]:
        return kernel.waiting()

    def searching(self) -> AbstractContextManager[viewer.OnProgress]:
        return _search_output() if kernel.current_kernel() else super().searching()

    def panel(self, submission: Submission) -> Any:
        from nblaunch.views.panel import Panel

        return Panel(submission)


@contextmanager
def _search_output() -> Iterator[viewer.OnProgress]:
    """An output that is emptied once there is an answer, since the job's view then has it all."""
    from nblaunch.views.memory import search_progress
    from nblaunch.views.static_output import bundle, publish

    display_id = f"nbl-search-{os.urandom(6).hex()}"
    shown: BatchSearch | None = None

    def show(search: BatchSearch) -> None:
        nonlocal shown
        text = Masker()("\n".join([*search.lines(), search.activity]))
        publish(bundle(search_progress(search), text), display_id=display_id, update=bool(shown))
        shown = search

    try:
        yield show
    except BaseException:
        if shown:
            show(shown.ended())
        raise
    if shown:
        publish({"text/plain": ""}, display_id=display_id, update=True)


def _bundle(estimate: Estimate) -> dict[str, str]:
    from nblaunch.views.memory import estimate_card
    from nblaunch.views.static_output import bundle

    return bundle(estimate_card(estimate), Masker()(repr(estimate)))


def install_viewer() -> None:
    viewer.current = WidgetViewer()
    if viewer.in_ipython():
        formatters = sys.modules["IPython"].get_ipython().display_formatter
        formatters.mimebundle_formatter.for_type(Estimate, _bundle)
