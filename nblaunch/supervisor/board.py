"""The supervisor's hold on status.json."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from nblaunch.store.files import read_record, write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, Status


class Board:
    """A write that fails, as on a full disk, is tried again: it must never end the job."""

    def __init__(self, run: RunFolder, node: int | None = None) -> None:
        self._run = run
        self._file = run.status_file if node is None else run.node_status_file(node)
        self._written: Status | None = None
        self.status = read_record(self._file, Status) or Status()  # an adopted job has one

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        if self.status != self._written:
            with contextlib.suppress(OSError):
                if self.status.state in ENDED:
                    self._run.reserve.unlink(missing_ok=True)
                write_record(self._file, self.status)
                self._written = self.status
