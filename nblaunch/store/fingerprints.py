"""The fingerprints of a job's secrets, to which a running bash script may still add."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from nblaunch.store.files import Tail
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Manifest


class Fingerprints:
    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._known = manifest.fingerprints
        self._more = Tail(run.fingerprints_file()) if manifest.spec.target.form == "shell" else None

    def __iter__(self) -> Iterator[str]:
        with _READING:
            for record in self._more.records() if self._more else ():
                self._known += tuple(record.get("fingerprints", ()))
        return iter(self._known)


_READING = threading.Lock()  # a view masks from a thread of its own
