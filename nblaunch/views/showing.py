"""Puts the right view under the running cell."""

from __future__ import annotations

from IPython.display import display

from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.spec.plan import Plan
from nblaunch.views.details import plan_card
from nblaunch.views.monitor import Monitor
from nblaunch.views.overlay import Overlay
from nblaunch.views.panel import Panel
from nblaunch.views.scene import settle
from nblaunch.views.still import bundle
from nblaunch.views.table import JobTable


def show(thing: Job | JobList | Comparison | Plan | Panel) -> None:
    if isinstance(thing, Job):
        Monitor(thing).show()
    elif isinstance(thing, Comparison):
        Overlay(thing).show()
    elif isinstance(thing, JobList):
        JobTable(thing).show()
    elif isinstance(thing, Panel):
        thing.show()
    else:
        display(bundle(plan_card(thing), repr(thing)), raw=True)


def show_until_settled(job: Job) -> None:
    monitor = Monitor(job)
    monitor.widget.blocking = True
    try:
        monitor.show()
        settle([job])
    finally:
        monitor.widget.blocking = False
    monitor.tick()
