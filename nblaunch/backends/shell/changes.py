"""Finds the recorded files that change while a bash script runs, which reads them as they are."""

import os

from nblaunch.shipping.source_files import read_source
from nblaunch.store.folder import RunFolder
from nblaunch.store.provenance import RecordedFile, read_code_record
from nblaunch.system.files import stat_of


class SourceChanges:
    def __init__(self, run: RunFolder, cwd: str) -> None:
        self._run, self._cwd = run, cwd
        self._versions: list[int] = []
        self._files: dict[str, RecordedFile] = {}
        self._changed: set[str] = set()

    def check(self) -> tuple[str, ...]:
        """The names of those that have differed from the record at any check."""
        parts = (self._run.provenance_file, *self._run.added_sources_files())
        if (versions := [stat_of(part).st_mtime_ns for part in parts]) != self._versions:
            if versions[:1] != self._versions[:1]:  # a panel records them again when it launches
                self._changed = set()
            record = read_code_record(self._run)
            self._versions, self._files = versions, record.files if record else {}
        for name, recorded in self._files.items():
            file = read_source(os.path.join(self._cwd, name))
            if file is None or file.sha256 != recorded.sha256:
                self._changed.add(name)
        return tuple(sorted(self._changed & self._files.keys()))
