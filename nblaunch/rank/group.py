"""The program of a group's ranks: run one cell after another in the same `__main__`."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

from nblaunch.rank import configuration, metrics
from nblaunch.rank.attach import redirect_output, report_start
from nblaunch.rank.events import own_rank, report, run_folder
from nblaunch.rank.halting import Halting
from nblaunch.shipping.running import clear_main, run_shipped
from nblaunch.spec import variables
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import SETUP, Group

_LOOK_EVERY = 0.03


def serve() -> None:
    home = run_folder()
    assert home, "only nblaunch starts the ranks of a group"
    group, done = Group(home), 0
    held: set[str] = set()
    params: dict[str, Any] = {}
    clear_main()
    report("note", text="These are a group's ranks. Each of its cells is a job with its own logs.")
    while True:
        report("idle", after=done, held=sorted(held))
        while not (turn := group.current()) or turn.number == done:
            time.sleep(_LOOK_EVERY)
        argv, config = json.loads(turn.run.asked(SETUP) or "")
        params |= config.get("params", {})
        os.environ[variables.CONFIG] = json.dumps(config | {"params": params})
        configuration.refresh()
        _run_cell(turn.run, home, argv, held)
        done = turn.number


def _run_cell(run: RunFolder, home: RunFolder, argv: list[str], held: set[str]) -> None:
    _write_to(run)
    report_start(run)
    halting = Halting(run, int(os.environ.get("WORLD_SIZE", 1)))
    succeeded = run_shipped(run.code, argv, run.result(own_rank()), held)
    metrics.reset()  # it writes what is still on its way from a GPU
    sys.stdout.flush()
    halting.finish("interrupted" if halting.interrupted else "succeeded" if succeeded else "failed")
    _write_to(home)


def _write_to(run: RunFolder) -> None:
    """Send output, metrics and events to another run folder from now on."""
    os.environ[variables.RUN] = str(run.path)
    redirect_output(run)
    metrics.reset()
