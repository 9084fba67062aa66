"""Locks on files. The kernel frees one when its holder dies, which no pid file can promise."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path


def acquire(path: Path, *, wait: bool = False) -> int | None:
    """A descriptor that holds the lock until all its copies are closed; None if it is taken."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
