"""Runs a job's launcher on this machine, and owns every process below it."""

from __future__ import annotations

import contextlib
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nblaunch.errors import Failure
from nblaunch.store.files import write_record
from nblaunch.store.records import NodeReport
from nblaunch.supervisor import environment, launcher
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.family import Family
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.queue import Claim
from nblaunch.supervisor.ranks import LocalRanks
from nblaunch.supervisor.usage import oom_kills

_MEASURE_EVERY = 2.0


class Node:
    """The driver for one machine. `tell` takes changes to the job's status."""

    notes: Sequence[str] = ()

    def __init__(self, order: Order, tell: Callable[..., None]) -> None:
        self._order, self._run, self._tell = order, order.run, tell
        self._number = order.node or 0
        self._family = Family()
        self._claim = Claim(order.run, order.plan, order.spec.options, order.takes_cores)
        self._ranks = LocalRanks(order.run, self._number, self._family, order.grace)
        self._report = NodeReport(host=socket.gethostname())
        self._earlier_oom_kills = oom_kills()
        self._leader: int | None = None
        self._stopping = False
        self._next_measure = 0.0

    def stop(self) -> None:
        self._stopping = True

    def poll(self) -> Ending | None:
        if self._leader is None:
            if self._stopping:
                return self._end(Ending(-signal.SIGTERM))
            if reason := self._claim.wait_reason():
                self._tell(state="queued", detail=reason)
            else:
                self._leader = self._start()
                self._next_measure = time.monotonic() + _MEASURE_EVERY / 4
            return None
        code = self._family.exit_code(self._leader)
        if self._stopping or (code is not None and self._is_over()):
            if self._family.end(self._leader, self._order.grace):
                return self._end(self._ending(self._family.exit_code(self._leader) or 0))
        else:
            self._tend()
        return None

    def _start(self) -> int:
        """Start the job's first process, in a session of its own."""
        order, started = self._order, time.time()
        env = environment.for_job(order.environ, order.plan, self._run, self._number)
        env = environment.for_launcher({**env, **self._claim.variables(env)}, order.plan)
        pid, cold_because = launcher.start(order, env, self._run.log(f"launcher-{self._number}"))
        start = "cold" if cold_because else "warm"
        self._tell(
            state="starting", detail="", started=started, start=start, cold_because=cold_because
        )
        return pid

    def _is_over(self) -> bool:
        """Whether the job is over, given that its first process has ended."""
        return True

    def _ending(self, code: int) -> Ending:
        if code >= 0 or self._stopping:
            return Ending(code)
        failure = Failure(
            kind="launcher-killed",
            message=f"The launcher was killed by {signal.Signals(-code).name}.",
            advice="It was ended from outside: by a person, or for lack of memory.",
            host=self._report.host,
        )
        return Ending(code, failure)

    def _gpus(self) -> Sequence[str]:
        return self._claim.gpus

    def _tend(self) -> None:
        self._ranks.cull_stragglers()
        request = self._run.asked("stacks")
        if request and request != self._report.stacks_request:
            self._publish(stacks=self._ranks.stacks(), stacks_request=request)
        if time.monotonic() >= self._next_measure:
            self._next_measure = time.monotonic() + _MEASURE_EVERY
            self._family.scan()
            members = {pid: process.born for pid, process in self._family.members.items()}
            self._publish(usage=self._ranks.usage(self._gpus()), processes=members)

    def _end(self, ending: Ending) -> Ending:
        self._claim.release()
        self._publish(
            usage={},
            processes={},
            culled=tuple(self._ranks.culled),
            oom_kills=oom_kills() - self._earlier_oom_kills,
            exit_code=ending.exit_code,
            failure=ending.failure,
        )
        return ending

    def _publish(self, **changes: Any) -> None:
        self._report = replace(self._report, **changes)
        with contextlib.suppress(OSError):
            write_record(self._run.node_file(self._number), self._report)
