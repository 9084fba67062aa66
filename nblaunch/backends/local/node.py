"""What the drivers of a launcher and of a bash script share: owning a job's processes here."""

import signal
import socket
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nblaunch.backends.driver import Driver, ExitStatus
from nblaunch.backends.local.ranks import LocalRanks, oom_kills
from nblaunch.backends.payload import JobPayload
from nblaunch.diagnosis.exits import launcher_killed
from nblaunch.store.records import NodeReport
from nblaunch.store.requests import KILL, STACKS
from nblaunch.system.files import write_record
from nblaunch.system.log import log_failure
from nblaunch.system.polling import CHANGES, Poller
from nblaunch.system.process_tree import ProcessTree
from nblaunch.system.termination import Termination

_MEASURE_EVERY = 2.0  # and half as often while the job writes nothing
_QUEUE_EVERY = 1.5  # after a wait of half a minute; more often until then
_REQUESTS_EVERY = 2.0  # for those from another host, of which there is no signal


class NodeDriver(Driver):
    """Starts one process, the leader, and follows it and its descendants until all are gone."""

    def __init__(self, payload: JobPayload) -> None:
        self.payload, self.run, self.host = payload, payload.run, socket.gethostname()
        self.tree = ProcessTree()
        CHANGES.watch(self.run.active_folders())
        self._for_requests, self._for_usage = Poller(_REQUESTS_EVERY), Poller(2 * _MEASURE_EVERY)
        self.stopping = False
        self.termination: Termination | None = None
        self._ranks = LocalRanks(self.run, payload.node, self.tree, payload.spec.grace)
        self._node_report = NodeReport(host=self.host)
        self._earlier_oom_kills = oom_kills()
        self._leader: int | None = None
        self._next_measure = self._next_start = 0.0
        self._created = time.monotonic()
        self._publish()  # before any process starts, so that a lost job's can always be found

    @abstractmethod
    def start(self) -> int | None:
        """Start the leader in a session of its own, and return its pid. None while it must wait."""

    @abstractmethod
    def gpus(self) -> Sequence[str]:
        """The UUIDs of the ranks' GPUs, by local rank."""

    @abstractmethod
    def clean_up(self) -> None:
        """Release what the job holds. Its processes are gone, or never started."""

    def is_over(self) -> bool:
        """Whether the job is over, given that the leader has ended."""
        return True

    def exit_status(self, code: int) -> ExitStatus:
        """How the job ended, given the leader's exit code."""
        killed = code < 0 and not self.stopping
        return ExitStatus(code, launcher_killed(-code, self.host) if killed else None)

    def changed_files(self) -> tuple[str, ...]:
        """The recorded files that the job may have read after they were changed."""
        return ()

    def monitor(self) -> None:
        """Called at each poll while the job runs."""
        if self._for_requests.is_due():
            self._answer_requests()
        self._ranks.kill_stragglers()
        if time.monotonic() >= self._next_measure and self._for_usage.is_due():
            self._next_measure = time.monotonic() + _MEASURE_EVERY
            processes = dict(process.id for process in self.tree.scan())
            usage = self._ranks.usage(self.gpus())
            self._publish(usage=usage, processes=processes, changed_files=self.changed_files())

    def stop(self) -> None:
        self.stopping = True

    def poll(self) -> ExitStatus | None:
        if self._leader is None:
            if self.stopping:
                return self._end(ExitStatus(-signal.SIGTERM))
            if (now := time.monotonic()) >= self._next_start:
                self._next_start = now + min(_QUEUE_EVERY, (now - self._created) / 20)
                self._leader = self.start()
                self._next_measure = time.monotonic() + _MEASURE_EVERY / 4
        elif self.stopping or (self.tree.exit_code(self._leader) is not None and self.is_over()):
            self.termination = self.termination or Termination(self.payload.spec.grace)
            if self.tree.end(self._leader, self.termination):
                return self._end(self.exit_status(self.tree.exit_code(self._leader) or 0))
        else:
            self.monitor()
        return None

    def _answer_requests(self) -> None:
        if hung := KILL.read(self.run):
            self._ranks.kill(hung)
        request = STACKS.read(self.run)
        if request and request != self._node_report.stacks_request:
            self._publish(stacks=self._ranks.stacks(), stacks_request=request)

    def _end(self, status: ExitStatus) -> ExitStatus:
        self.clean_up()
        self._publish(
            usage={},
            processes={},
            changed_files=self.changed_files(),
            culled=tuple(self._ranks.killed),
            oom_kills=oom_kills() - self._earlier_oom_kills,
            exit_code=status.code,
            failure=status.failure,
        )
        return status

    def _publish(self, **changes: Any) -> None:
        self._node_report = replace(self._node_report, **changes)
        with log_failure("write the node's report"):
            write_record(self.run.node_file(self.payload.node), self._node_report)
