"""This rank's place in the run folder, and what it reports there."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from nblaunch.spec import variables
from nblaunch.store.files import append_line
from nblaunch.store.folder import RunFolder


def run_folder() -> RunFolder | None:
    """The job's run folder; None under bare torchrun and in a plain process."""
    path = os.environ.get(variables.RUN)
    return RunFolder(Path(path)) if path else None


def own_rank() -> int:
    return int(os.environ.get(variables.RANK) or os.environ.get("RANK") or 0)


def report(event: str, **fields: Any) -> None:
    """Record one of the events that `store.events` lists."""
    if run := run_folder():
        with contextlib.suppress(OSError):  # a full disk is the supervisor's to report
            append_line(run.events(own_rank()), {"event": event, "time": time.time(), **fields})
