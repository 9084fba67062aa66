"""The queue for GPUs and cores: a locked file for each one, and a ticket for each waiting job."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from nblaunch.planning.machine import VISIBILITY
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.store import locks
from nblaunch.store.folder import RunFolder


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Claim:
    """A job's place in the queue, and then its devices, until `release` or the process's end."""

    def __init__(self, run: RunFolder, plan: Plan, options: Options, takes_cores: bool) -> None:
        self._run = run
        self._folder = run.path.parent.parent / "queue" / socket.gethostname()
        self._kind = "GPU" if plan.gpus else "core"
        self._candidates: Sequence[str] = plan.gpus or [str(n) for n in range(cores())]
        everything = plan.gpus and isinstance(options.devices, tuple)
        self._wanted = min(len(plan.gpus) if everything else plan.nproc or 1, len(self._candidates))
        self._queues = not options.share_devices and bool(plan.gpus or takes_cores)
        self._ticket: tuple[Path, int] | None = None
        self._held: dict[str, int] = {}

    def wait_reason(self) -> str:
        """Try to take the devices. What the job still waits for; empty once it has them."""
        if not self._queues or self._held:
            return ""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        turn = locks.acquire(self._folder / "turn", wait=True)
        assert turn is not None
        try:
            return self._take()
        finally:
            os.close(turn)

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """What makes the job use its own GPUs or cores, and no others."""
        if self._kind != "GPU":
            return {"OMP_NUM_THREADS": env.get("OMP_NUM_THREADS", "1")} if self._queues else {}
        names = [name for name in VISIBILITY if name in env]
        return dict.fromkeys(names or ["CUDA_VISIBLE_DEVICES"], ",".join(self.gpus))

    @property
    def gpus(self) -> list[str]:
        return list(self._held or self._candidates[: self._wanted]) if self._kind == "GPU" else []

    def release(self) -> None:
        self._leave_queue()
        while self._held:
            os.close(self._held.popitem()[1])

    def _take(self) -> str:
        ahead = self._jobs_ahead()
        free = [name for name in self._candidates if not locks.is_held(self._file(name))]
        promised = {file for files in ahead for file in files}
        ours = [name for name in free if self._file(name).name not in promised][: self._wanted]
        if len(ours) < self._wanted:
            return self._explain(free, len(ahead))
        for name in ours:
            descriptor = locks.acquire(self._file(name), wait=True)
            assert descriptor is not None
            self._held[name] = descriptor
            os.ftruncate(descriptor, 0)
            os.write(descriptor, self._run.path.name.encode())
        self._leave_queue()
        return ""

    def _jobs_ahead(self) -> list[list[str]]:
        """The devices that each earlier waiting job could use, where they overlap ours."""
        files = [self._file(name).name for name in self._candidates]
        if self._ticket is None:
            path = self._folder / f"{time.time_ns():020d}.ticket"
            descriptor = locks.acquire(path, wait=True)
            assert descriptor is not None
            os.write(descriptor, "\n".join(files).encode())
            self._ticket = path, descriptor
        ahead = []
        for ticket in self._folder.glob("*.ticket"):
            if ticket.name < self._ticket[0].name:
                wanted = _text_of(ticket).splitlines()
                if not locks.is_held(ticket):
                    ticket.unlink(missing_ok=True)
                elif set(wanted) & set(files):
                    ahead.append(wanted)
        return ahead

    def _explain(self, free: list[str], ahead: int) -> str:
        busy = [name for name in self._candidates if name not in free]
        holders = dict.fromkeys(_text_of(self._file(name)) for name in busy)
        reason = f"Waiting for {count(self._wanted, self._kind)}"
        if busy:
            reason += f": {self._kind} {', '.join(busy)} in use by job {', '.join(holders)}"
        return f"{reason}, behind {count(ahead, 'other job')}." if ahead else f"{reason}."

    def _leave_queue(self) -> None:
        if self._ticket:
            self._ticket[0].unlink(missing_ok=True)
            os.close(self._ticket[1])
            self._ticket = None

    def _file(self, name: str) -> Path:
        return self._folder / f"{self._kind.lower()}-{name.replace('/', '-')}"


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
