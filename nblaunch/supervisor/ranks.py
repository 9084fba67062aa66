"""Tends the ranks on this node: measures them, fetches their stacks, and ends stragglers."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence

from nblaunch.store import processes
from nblaunch.store.events import Life, Ranks
from nblaunch.store.files import Tail, size_of
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Usage
from nblaunch.supervisor.family import Family
from nblaunch.supervisor.usage import Meter

_CLOSING = b"closing signal SIG"  # torchrun's words when one rank has failed
_STACK_PATIENCE = 2.0
_UNWINDING = 1.0  # seconds from an uncaught exception to the end of the main thread, at most


class LocalRanks:
    def __init__(self, run: RunFolder, node: int, family: Family, grace: float) -> None:
        self._run, self._node, self._family, self._grace = run, node, family, grace
        self._ranks = Ranks(run)
        self._launcher_log = Tail(run.log(f"launcher-{node}"))
        self._meter = Meter()
        self._doomed: dict[tuple[int, float], float] = {}
        self.culled: list[int] = []

    def lives(self) -> list[Life]:
        return [life for life in self._ranks.latest() if life.node == self._node]

    def cull_stragglers(self) -> None:
        """Once a rank has failed, give the others the grace, and not torchrun's 30 s."""
        before = self.lives()  # what the launcher wrote since is about these, not about a restart
        closing = self._launcher_is_closing()
        self._ranks.refresh()
        raised = any(map(_is_dying, self.lives()))
        for life in self.lives() if raised else before if closing else ():
            self._doomed.setdefault((life.pid, life.born), time.monotonic() + self._grace)
        for (pid, born), deadline in self._doomed.items():
            if time.monotonic() > deadline and processes.is_alive(pid, born):
                self.culled.append(pid)
                self._family.scan()
                for process in self._family.below(pid):
                    processes.send(process.pid, process.born, signal.SIGKILL)

    def usage(self, gpus: Sequence[str]) -> dict[int, Usage]:
        return {
            life.rank: self._meter.read(life.pid, tree, dict(enumerate(gpus)).get(life.local_rank))
            for life in self.lives()
            if (tree := self._family.below(life.pid))
        }

    def stacks(self) -> dict[int, str]:
        """Every living rank's Python stack, which it writes on a signal and then goes on."""
        dumps = {}
        for life in self.lives():
            path = self._run.stack(life.rank)
            dump = Tail(path, size_of(path))
            if processes.send(life.pid, life.born, signal.SIGURG):
                dumps[life.rank] = dump
        texts = dict.fromkeys(dumps, b"")
        deadline = time.monotonic() + _STACK_PATIENCE
        growing = True
        while (growing or not all(texts.values())) and time.monotonic() < deadline:
            time.sleep(0.05)
            more = {rank: dump.read() for rank, dump in dumps.items()}
            texts = {rank: texts[rank] + data for rank, data in more.items()}
            growing = any(more.values())
        silent = "No answer: the process is suspended, or waits in the kernel.\n"
        return {rank: text.decode(errors="replace") or silent for rank, text in texts.items()}

    def _launcher_is_closing(self) -> bool:
        return sum(_CLOSING in data for data in iter(self._launcher_log.read, b"")) > 0


def _is_dying(life: Life) -> bool:
    """A program may also call `sys.excepthook` just to print an error, and go on."""
    raised, leaving = life.last("raised"), life.last("leaving")
    return bool(raised and leaving and leaving["time"] - raised["time"] < _UNWINDING)
