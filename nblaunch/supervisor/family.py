"""Every process that descends from this one, and how they are ended."""

from __future__ import annotations

import os
import signal
import sys
import time

from nblaunch.store import processes
from nblaunch.store.processes import Process

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


class Family:
    """On Linux orphans are handed to us. Elsewhere a process is known once a scan has seen it."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.members: dict[int, Process] = {}
        self._exit_codes: dict[int, int] = {}
        self._warned: set[tuple[int, float]] = set()
        self._deadline: float | None = None

    def exit_code(self, child: int) -> int | None:
        """None while the child runs. A negative code is a signal."""
        self._reap(child)
        return self._exit_codes.get(child)

    def scan(self) -> None:
        everyone = processes.everyone()
        known = [p.pid for p in everyone if p.pid in self.members and self._is_member(p)]
        found = processes.family([os.getpid(), *known], everyone)
        # Oldest first: a shell must get its signal before it sees its child end, and goes on.
        by_age = sorted(found, key=lambda process: (process.born, process.pid))
        self.members = {p.pid: p for p in by_age if p.pid != os.getpid()}

    def below(self, pid: int) -> list[Process]:
        """A member and its descendants, as of the last scan."""
        return list(processes.family([pid], self.members.values()))

    def end(self, leader: int, grace: float) -> bool:
        """Call until it returns True: SIGTERM once, then SIGKILL when the grace is over.

        SIGTERM goes to the leader's process group and to orphans. A launcher passes it on to its
        ranks, and a second one would interrupt a handler that is saving.
        """
        if self._deadline is None:
            self._deadline = time.monotonic() + grace
        self.scan()
        for process in self.members.values():
            identity = process.pid, process.born
            if time.monotonic() >= self._deadline:
                processes.send(*identity, signal.SIGKILL)
            elif identity not in self._warned and (
                process.group == leader or process.parent not in self.members
            ):
                self._warned.add(identity)
                processes.send(*identity, signal.SIGTERM)
        # A scan can miss a process that forks and exits under it; the kernel's count cannot.
        return not self._reap(leader) and not self.members

    def _reap(self, child: int) -> bool:
        """Collect whatever has ended, noting one child's code. Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    self._exit_codes.setdefault(child, os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    def _is_member(self, process: Process) -> bool:
        return self.members[process.pid].born == process.born
