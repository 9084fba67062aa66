"""A Slurm job outlives its supervisor. Whoever next looks at the job starts another."""

from __future__ import annotations

import os
import shutil
from collections import Counter

from nblaunch.errors import LaunchError
from nblaunch.store import locks
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, Manifest, Status
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.start import start

_MOST_ATTEMPTS = 5  # or a supervisor that cannot live here would be started without end
_attempts: Counter[RunFolder] = Counter()


def adopt(run: RunFolder, manifest: Manifest) -> bool:
    """Whether the job has a supervisor again. It needs no secret, as it starts nothing."""
    if _attempts[run] >= _MOST_ATTEMPTS or not shutil.which("squeue"):
        return False
    try:
        if (lock := locks.acquire(run.lock_file)) is None:
            return True  # someone else is at it
        try:
            if (run.status() or Status()).state not in ENDED:
                _attempts[run] += 1
                spec, plan = manifest.spec, manifest.plan
                start(Order(path=str(run.path), spec=spec, plan=plan, environ={**os.environ}), lock)
        finally:
            os.close(lock)
    except (LaunchError, OSError):
        return False
    return True
