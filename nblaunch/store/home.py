"""Where run folders live."""

from __future__ import annotations

import os
import time
from pathlib import Path

from nblaunch.store.folder import RunFolder


def home() -> Path:
    if chosen := os.environ.get("NBLAUNCH_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("nblaunch")


def new_run() -> RunFolder:
    """A place for a job, not yet created. Its name is the job's id."""
    return RunFolder(home() / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")


def all_runs() -> list[RunFolder]:
    runs = home() / "runs"
    return [RunFolder(path) for path in sorted(runs.iterdir())] if runs.is_dir() else []
