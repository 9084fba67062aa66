"""Which messages of `--notify` a job has sent, and which of them did not arrive."""

import contextlib
import os
from pathlib import Path

from nblaunch.store.folder import RunFolder
from nblaunch.system.files import bytes_of, write_text

_FAILED = ".failed"


def claim(run: RunFolder, subject: str) -> bool:
    """True for only one caller, on whatever host. It raises OSError if it cannot write."""
    _folder(run).mkdir(exist_ok=True)
    try:
        (_folder(run) / subject).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def record_unsent(run: RunFolder, subject: str, text: str) -> None:
    with contextlib.suppress(OSError):  # the job may have been deleted
        _folder(run).mkdir(exist_ok=True)
        write_text(_folder(run) / f"{subject}{_FAILED}", text)


def unsent(run: RunFolder) -> list[str]:
    """A notice's text for each message that could not be sent."""
    try:
        names = sorted(name for name in os.listdir(_folder(run)) if name.endswith(_FAILED))
    except OSError:
        return []
    return [bytes_of(_folder(run) / name).decode(errors="replace") for name in names]


def _folder(run: RunFolder) -> Path:
    return run.path / "notifications"
