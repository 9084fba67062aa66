"""Jobs, plans and comparisons as live widgets, static HTML and plain text."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nblaunch.client.comparison import Comparison
    from nblaunch.client.drafts import Draft
    from nblaunch.client.job import Job
    from nblaunch.client.listing import JobList
    from nblaunch.spec.plan import Plan
    from nblaunch.views.panel import Panel

# The imports below wait for the first call, so that a job starts before any widget is loaded.


def display(thing: Job | JobList | Comparison | Plan | Panel) -> None:
    """Show a live view in a notebook, and plain text anywhere else."""
    if _in_kernel():
        from nblaunch.views.showing import show

        show(thing)
    else:
        from nblaunch.views.text import describe

        print(describe(thing))


def follow(job: Job) -> None:
    """Show a job until it has settled. KeyboardInterrupt passes through."""
    if _in_kernel():
        from nblaunch.views.showing import show_until_settled

        show_until_settled(job)
    else:
        from nblaunch.views.text import stream

        stream(job)


def panel_for(draft: Draft) -> Panel:
    from nblaunch.views.panel import Panel

    return Panel(draft)


def _in_kernel() -> bool:
    from IPython import get_ipython

    return hasattr(get_ipython(), "kernel")
