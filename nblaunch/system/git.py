"""Asks git for the commit of a folder, and for the changes that are not committed."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_DIFF_BYTES = 1 << 20
TIMEOUT = 5.0
_SLOW = 0.015  # seconds for which a launch has waited for git

# A notebook's outputs are large, and the cell that is launched is recorded by itself.
_DIFF = (
    *("-c", "core.bigFileThreshold=1m", "-c", "core.quotePath=false"),
    *("diff-index", "--patch", "--ignore-submodules=dirty", "HEAD"),
    *("--", ":/", ":(top,exclude)*.ipynb"),
)


@dataclass(frozen=True)
class Checkout:
    commit: str
    diff: str | None  # None if git took too long, or the diff is too large


@contextlib.contextmanager
def asking(folder: str) -> Iterator[Callable[[], Checkout | None]]:
    """git works while the block does. The function waits for it, and gives None with no commit."""
    if not any(os.path.exists(f"{above}/.git") for above in (folder, *Path(folder).parents)):
        yield lambda: None
        return
    with _running(folder, *_DIFF) as diff, _running(folder, "rev-parse", "HEAD") as commit:

        def checkout() -> Checkout | None:
            began = time.monotonic()
            found = Checkout(name.strip(), diff()) if (name := commit()) else None
            if found and time.monotonic() - began > _SLOW:
                threading.Thread(target=_refresh_index, args=[folder], daemon=True).start()
            return found

        yield checkout


def _refresh_index(folder: str) -> None:
    """As `git status` would. Until then, a diff reads each file whose time git cannot trust."""
    with contextlib.suppress(OSError):
        command = ["git", "-C", folder, "update-index", "-q", "--refresh"]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)


@contextlib.contextmanager
def _running(folder: str, *words: str) -> Iterator[Callable[[], str | None]]:
    try:
        process = subprocess.Popen(
            ["git", "-C", folder, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:  # git is not installed
        yield lambda: None
        return

    def output() -> str | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            data = process.communicate(timeout=TIMEOUT)[0]
            if process.returncode == 0 and len(data) <= MAX_DIFF_BYTES:
                return data.decode(errors="replace")
        return None

    with process:
        try:
            yield output
        finally:
            process.kill()
