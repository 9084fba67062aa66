"""Tells a loop when it is worth reading files again, so that an idle job makes few file calls.

Linux signals a change in a watched folder (dnotify). Unlike inotify, that has no limit for each
user, which a few hundred jobs would use up. Neither sees what another host writes over NFS, so
files are also read at intervals.
"""

import contextlib
import fcntl
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

# Both are ignored by default. Stop sends SIGCONT, and so does `WakeUpTimer`.
SIGNALS = (signal.SIGURG, signal.SIGCONT)
# Where changes may go unseen, the pause is a share of the time since the last one.
_SHARE_OF_QUIET, _LONGEST_UNSEEN = 0.1, 8.0
_LONGEST_PAUSE = 16.0


class FolderChanges:
    """Counts the changes in the folders that this process watches."""

    def __init__(self) -> None:
        self._last_time = time.monotonic()
        self._sees_all = sys.platform == "linux"
        self._descriptors: dict[Path, int] = {}
        self._count, self._armed_at = 0, -1
        self._lock = threading.Lock()

    def watch(self, folders: Iterable[Path], *, remote_writers: bool = False) -> None:
        """Call it in the main thread."""
        for number in SIGNALS:
            signal.signal(number, lambda *_: self.note())
            signal.siginterrupt(number, False)
        self._sees_all &= not remote_writers
        for folder in set(folders) - self._descriptors.keys():
            with contextlib.suppress(FileNotFoundError):  # the job has been deleted
                self._descriptors[folder] = os.open(folder, os.O_RDONLY)
        self.note()

    def note(self) -> None:
        """Also for a change that the caller has found by itself."""
        self._count, self._last_time = self._count + 1, time.monotonic()

    def count(self) -> int:
        """Any change after this call makes a later one return another number."""
        with self._lock:
            if self._armed_at != self._count:
                self._armed_at = self._count
                self._arm()
            return self._armed_at

    def quiet_time(self) -> float:
        return time.monotonic() - self._last_time

    def longest_pause(self) -> float:
        """How long a reader may wait for a signal before it looks by itself."""
        if not self._descriptors:
            return 0
        quiet = self.quiet_time()
        return _LONGEST_PAUSE if self._sees_all else min(_LONGEST_UNSEEN, _SHARE_OF_QUIET * quiet)

    def _arm(self) -> None:
        """Each folder signals only once, so a busy job sends no flood of signals."""
        if sys.platform == "linux":
            kinds = fcntl.DN_MODIFY | fcntl.DN_CREATE | fcntl.DN_DELETE
            try:
                for descriptor in list(self._descriptors.values()):
                    fcntl.fcntl(descriptor, fcntl.F_SETSIG, SIGNALS[0])
                    fcntl.fcntl(descriptor, fcntl.F_NOTIFY, kinds)
            except OSError:  # as in some sandboxes
                self._sees_all = False


CHANGES = FolderChanges()


class Poller:
    """For one reader. It is due after a change, and at least every `slowest` seconds."""

    def __init__(self, slowest: float = _LONGEST_PAUSE) -> None:
        self._slowest, self._seen, self._last_time = slowest, -1, 0.0

    def is_due(self) -> bool:
        """If it is, the caller must then read."""
        now, count = time.monotonic(), CHANGES.count()
        interval = min(self._slowest, CHANGES.longest_pause())
        if count == self._seen and now < self._last_time + interval:
            return False
        self._seen, self._last_time = count, now
        return True
