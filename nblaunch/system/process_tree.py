"""Tracks every process that descends from the current one."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace

from nblaunch.system.processes import Process, ProcessId, inspect, listing, subtrees
from nblaunch.system.termination import Termination

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_subreapers: set[int] = set()  # by pid, since a fork is none
_scanning = threading.RLock()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def adopting() -> contextlib.AbstractContextManager[None]:
    """A descendant that loses its parent during this block becomes a child of this process."""
    return _as_subreaper(True)


@contextlib.contextmanager
def not_adopting() -> Iterator[None]:
    """A process that loses its parent during this block does not join the tree. Keep it short."""
    with _scanning, _as_subreaper(False):
        yield


@contextlib.contextmanager
def _as_subreaper(adopts: bool) -> Iterator[None]:
    _prctl(_PR_SET_CHILD_SUBREAPER, adopts)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, os.getpid() in _subreapers)


class ProcessTree:
    """On Linux, orphans become our children. Elsewhere a process is known once a scan sees it."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _subreapers.add(os.getpid())
        self.members: dict[int, Process] = {}
        self._exit_codes: dict[int, int] = {}
        self._own = ProcessId.of(os.getpid())
        self._outside: dict[int, int] = {}  # as in `listing`: those that can never be members
        self._other_parents: set[ProcessId] = set()
        self._stand_ins: dict[ProcessId, int] = {}  # the pid that counts as a process's parent

    def include_children(self, subreaper: ProcessId) -> None:
        """All that descends from this other process is a member too. It must outlive them."""
        with _scanning:
            self._other_parents.add(subreaper)
            self._outside = {}

    def count_as_child(self, process: ProcessId, parent: int) -> None:
        """For one of those, if the member `parent` passes its signals on to it."""
        self._stand_ins[process] = parent

    def exit_code(self, child: int) -> int | None:
        """None while the child runs. A negative code is a signal."""
        self._reap(child)
        return self._exit_codes.get(child)

    def scan(self) -> list[Process]:
        """Update `members`, and return them."""
        with _scanning:
            self._other_parents = set(filter(ProcessId.is_alive, self._other_parents))
            parents = {os.getpid(), *(parent.pid for parent in self._other_parents)}
            processes, known = self._candidates(), {member.id for member in self.members.values()}
            roots = (p.pid for p in processes if p.parent in parents or p.id in known)
            found = subtrees(roots, processes)
            # Oldest first: a shell must get its signal before it sees its child end, and goes on.
            by_age = sorted(found, key=lambda process: (process.start_time, process.pid))
            self.members = {p.pid: self._as_counted(p) for p in by_age if p.pid != os.getpid()}
            self._outside = {k: v for k, v in self._outside.items() if k not in self.members}
        return list(self.members.values())

    def below(self, pid: int) -> list[Process]:
        """A member and its descendants, as of the last scan."""
        return list(subtrees([pid], self.members.values()))

    def end(self, leader: int, termination: Termination) -> bool:
        """Take one step towards ending every member. Returns True once none is left.

        SIGTERM goes to the leader's process group and to orphans. A launcher passes it on.
        """
        self._outside = {}  # it has any process that could not be read
        members = self.scan()
        tops = [p.id for p in members if p.pgid == leader or p.parent not in self.members]
        termination.step([p.id for p in members] or list(self._other_parents), warn=tops)
        # A scan can miss a process that forks and exits under it; the kernel's count cannot.
        return not self._reap(leader) and not members and not self._other_parents

    def _as_counted(self, process: Process) -> Process:
        parent = self._stand_ins.get(process.id)
        return replace(process, parent=parent) if parent else process

    def _candidates(self) -> list[Process]:
        """A machine may have thousands of processes, so another's is inspected only once."""
        listed = listing()
        outside = {pid for pid, number in listed.items() if self._outside.get(pid) == number != 0}
        inspected = {pid: inspect(pid) for pid in listed.keys() - outside - {self._own.pid}}
        living = list(filter(None, inspected.values()))
        others = (
            p.pid for p in living if p.parent in outside or p.start_time < self._own.start_time
        )
        outside |= {process.pid for process in subtrees(others, living)}
        outside |= {pid for pid, process in inspected.items() if not process}
        self._outside = {pid: listed[pid] for pid in outside - self.members.keys()}
        return living

    def _reap(self, child: int) -> bool:
        """Collect the children that have ended, noting one's code. False if none is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    self._exit_codes.setdefault(child, os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True
