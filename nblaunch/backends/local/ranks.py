"""The ranks on this node: measures them, fetches their stacks, and kills stragglers."""

import os
import re
import signal
import time
from collections.abc import Sequence

from nblaunch.diagnosis.collectives import awaits_answer
from nblaunch.diagnosis.exits import stopped_pids
from nblaunch.store.events import Leaving, Raised, RankEvents, RankProcess
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Usage
from nblaunch.store.requests import KillRequest
from nblaunch.system.files import Tail, bytes_of, size_of
from nblaunch.system.nvml import gpu_usage
from nblaunch.system.polling import Poller
from nblaunch.system.process_tree import ProcessTree
from nblaunch.system.processes import Process, ProcessId
from nblaunch.system.termination import Termination

_STACKS_TIMEOUT = 2.0
_UNWINDING = 1.0  # seconds from an uncaught exception to the end of the main thread, at most


class LocalRanks:
    def __init__(self, run: RunFolder, node: int, tree: ProcessTree, grace: float) -> None:
        self._run, self._node, self._tree, self._grace = run, node, tree, grace
        self._events, self._poller = RankEvents(run), Poller()
        self._launcher_log = Tail(run.log(f"launcher-{node}"))
        self._measured: dict[int, tuple[float, float]] = {}  # by pid: the time, and CPU seconds
        self._terminations: dict[ProcessId, Termination] = {}
        self.killed: list[int] = []

    def kill_stragglers(self) -> None:
        """Once a rank has failed, give the others the job's grace period, not torchrun's 30 s."""
        if self._poller.is_due():
            self._find_stragglers()
        for process, termination in list(self._terminations.items()):
            if not termination.is_overdue:
                continue
            if process.is_alive():
                self.killed.append(process.pid)
                self._tree.scan()
                termination.step([member.id for member in self._tree.below(process.pid)])
            else:
                del self._terminations[process]

    def kill(self, request: KillRequest) -> None:
        """With no SIGTERM first: after a handler's clean exit, the launcher would not restart."""
        self._events.refresh()
        for rank in self._ranks():
            if (rank.launch, rank.attempt) == (request.launch, request.attempt):
                self._terminations[rank.id] = Termination(grace=0)

    def _find_stragglers(self) -> None:
        # The log is read first, so that each rank which it names has reported its start.
        closed = stopped_pids(os.fsdecode(b"".join(iter(self._launcher_log.read, b""))))
        self._events.refresh()
        ranks = self._ranks()
        raised = any(map(_is_dying, ranks))
        for rank in ranks:
            if raised or (closed and _session(rank) in closed):
                self._terminations.setdefault(rank.id, Termination(self._grace))

    def usage(self, gpus: Sequence[str]) -> dict[int, Usage]:
        return {
            rank.rank: self._measure(rank.pid, tree, dict(enumerate(gpus)).get(rank.local_rank))
            for rank in self._ranks()
            if (tree := self._tree.below(rank.pid))
        }

    def stacks(self) -> dict[int, str]:
        """Every living rank's Python stack, which it writes on a signal and then goes on."""
        dumps = {}
        self._events.refresh()
        for rank in self._ranks():
            path = self._run.stack(rank.rank)
            dump = Tail(path, size_of(path))
            if rank.id.send(signal.SIGURG):
                dumps[rank.rank] = dump
        texts = dict.fromkeys(dumps, b"")
        deadline = time.monotonic() + _STACKS_TIMEOUT
        growing = True
        while (growing or any(map(_is_incomplete, texts.values()))) and time.monotonic() < deadline:
            time.sleep(0.05)
            more = {rank: dump.read() for rank, dump in dumps.items()}
            texts = {rank: texts[rank] + data for rank, data in more.items()}
            growing = any(more.values())
        silent = "No answer: the process is suspended, or waits in the kernel.\n"
        return {rank: text.decode(errors="replace") or silent for rank, text in texts.items()}

    def _measure(self, pid: int, processes: Sequence[Process], gpu: str | None) -> Usage:
        """Returns what a rank's processes use. The CPU use is the mean since the last call."""
        now, seconds = time.monotonic(), sum(process.cpu_seconds for process in processes)
        then, before = self._measured.get(pid, (now, seconds))
        self._measured[pid] = now, seconds
        gpu_percent, gpu_memory = gpu_usage(gpu) if gpu else (None, None)
        return Usage(
            cpu_percent=round(100 * max(0, seconds - before) / (now - then)) if now > then else 0,
            memory_bytes=sum(process.memory_bytes for process in processes),
            gpu_percent=gpu_percent,
            gpu_memory_bytes=gpu_memory,
        )

    def _ranks(self) -> list[RankProcess]:
        return [rank for rank in self._events.latest() if rank.node == self._node]


def _is_incomplete(dump: bytes) -> bool:
    return not dump or awaits_answer(dump.decode(errors="replace"))


def _session(rank: RankProcess) -> int | None:
    """The pid that torchrun knows a rank by: its own, or that of the wrapper which started it."""
    try:
        return os.getsid(rank.pid)
    except ProcessLookupError:
        return None


def _is_dying(rank: RankProcess) -> bool:
    """A program may also call `sys.excepthook` just to print an error, and go on."""
    raised, leaving = rank.last(Raised), rank.last(Leaving)
    return bool(raised and leaving and leaving.time - raised.time < _UNWINDING)


def oom_kills() -> int:
    """Counts the OOM killer's kills in this cgroup, or else on the whole machine."""
    cgroups = re.findall(r"^0::(.*)", os.fsdecode(bytes_of("/proc/self/cgroup")), re.MULTILINE)
    files = [*(f"/sys/fs/cgroup{cgroup}/memory.events" for cgroup in cgroups), "/proc/vmstat"]
    count = re.search(rb"^oom_kill (\d+)", b"".join(map(bytes_of, files)), re.MULTILINE)
    return int(count[1]) if count else 0
