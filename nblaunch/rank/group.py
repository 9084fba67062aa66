"""The program of a group's ranks: run one cell after another in the same `__main__`."""

import os
import sys
import time
from dataclasses import replace
from typing import Any

from nblaunch.integrations.context import RankContext
from nblaunch.integrations.hooks import finish as finish_hooks
from nblaunch.rank import configuration, hooks, metrics
from nblaunch.rank.bootstrap import report_start
from nblaunch.rank.interrupts import CellInterrupter
from nblaunch.rank.output import redirect_output
from nblaunch.rank.shipped import run_code
from nblaunch.rank.sources import switch_record
from nblaunch.shipping.running import clear_main
from nblaunch.spec import variables
from nblaunch.store.events import Idle, Note, Outcome, report, run_folder
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import CURRENT_CELL, SETUP

_POLL_INTERVAL = 0.03  # seconds


def serve() -> None:
    """Run each cell that is sent to the group, until the ranks are ended."""
    group_run = run_folder()
    assert group_run, "only nblaunch starts the ranks of a group"
    last_cell = 0
    held: set[str] = set()
    params: dict[str, Any] = {}
    clear_main()
    report(Note("These are a group's ranks. Each of its cells is a job with its own logs."))
    while True:
        report(Idle(last_cell, sorted(held)))
        while not (cell := CURRENT_CELL.read(group_run)) or cell.number == last_cell:
            time.sleep(_POLL_INTERVAL)
        setup = SETUP.read(cell.run)
        assert setup, "the cell's supervisor writes it first"
        argv, config = setup
        params |= config.params
        os.environ.update(replace(config, params=params).to_env())
        configuration.refresh()
        _run_cell(cell.run, group_run, argv, held)
        last_cell = cell.number


def _run_cell(run: RunFolder, group_run: RunFolder, argv: list[str], held: set[str]) -> None:
    _switch_run_folder(run)
    context = RankContext.current()
    report_start(run, context)
    switch_record(run, context)
    hooks.start(context)
    interrupter = CellInterrupter(run, context.world_size)
    succeeded = run_code(run.code, argv, held)
    metrics.reset()  # it writes the values that were waiting for a GPU
    finish_hooks()
    sys.stdout.flush()
    outcome: Outcome = "succeeded" if succeeded else "failed"
    interrupter.finish("interrupted" if interrupter.interrupted else outcome)
    _switch_run_folder(group_run)


def _switch_run_folder(run: RunFolder) -> None:
    """Send output, metrics and events to another run folder from now on."""
    os.environ[variables.RUN] = str(run.path)
    redirect_output(run)
    metrics.reset()
