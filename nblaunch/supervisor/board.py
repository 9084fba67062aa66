"""The supervisor's hold on status.json."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, Status


class Board:
    """A write that fails, as on a full disk, is tried again: it must never end the job."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._written: Status | None = None
        self.status = run.status() or Status()  # an adopted job has one

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        if self.status != self._written:
            with contextlib.suppress(OSError):
                if self.status.state in ENDED:
                    self._run.reserve.unlink(missing_ok=True)
                write_record(self._run.status_file, self.status)
                self._written = self.status
