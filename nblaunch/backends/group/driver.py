"""The driver for a cell of a group. It starts no process, but waits for the group's ranks."""

import shutil
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path

from nblaunch.backends.driver import Driver, ExitStatus
from nblaunch.backends.local import launcher
from nblaunch.backends.payload import JobPayload
from nblaunch.diagnosis.evidence import find_cause
from nblaunch.diagnosis.stacks import name_ranks
from nblaunch.errors import Failure
from nblaunch.spec.rank_config import RankConfig
from nblaunch.store.events import Position, Raised, RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import CURRENT_CELL, INTERRUPT, SETUP, GroupFolder
from nblaunch.store.liveness import current_status
from nblaunch.store.records import ENDED, NodeReport, Status
from nblaunch.store.requests import STACKS, STOP
from nblaunch.system.files import write_record
from nblaunch.system.log import log_failure
from nblaunch.system.polling import CHANGES, Poller

_INTERRUPT_DELAY = 3.0  # after an error on one rank, for the others to raise the same one
_STUCK = 1.0  # seconds in a collective that a rank which has left the cell never began
# The group's status and its node's report give no signal, but they follow changes that do.
_IDLE_AFTER, _IDLE_EVERY = 3.0, 2.0
_START_AGAIN = "Its variables are gone: run its cells again, from the first."


class CellDriver(Driver):
    def __init__(self, payload: JobPayload) -> None:
        self._payload, self._run = payload, payload.run
        self._name, self._world_size = payload.spec.options.group, payload.plan.world_size or 1
        self._group = GroupFolder(RunFolder(Path(payload.group_folder)))
        cells = self._group.cells()
        self._cell = next(cell for cell in cells if cell.run == payload.run)
        self._earlier = [cell.run for cell in cells if cell.number < self._cell.number]
        self._ranks = RankEvents(payload.run)
        self._node_report: NodeReport | None = None
        self._poller = Poller(_IDLE_EVERY)
        CHANGES.watch(self._group.run.active_folders())
        self._begun = self._stopping = False
        self._interrupt_at: float | None = None
        self._stuck_since: float | None = None
        self._dead_since: float | None = None
        self._broken_because = ""  # why the group has to end
        if not self._earlier:
            note = (
                f"This cell started group {self._name}. Its ranks stay alive until "
                f"nblaunch.attach({self._name!r}).stop()."
            )
            self.report(notes=(note,))

    def stop(self) -> None:
        self._stopping = True

    def poll(self) -> ExitStatus | None:
        is_ending = self._stopping or self._interrupt_at or self._dead_since or self._broken_because
        is_idle = self._begun and not is_ending and CHANGES.quiet_time() > _IDLE_AFTER
        if not self._poller.is_due() and is_idle:
            return None
        group = _status(self._group.run)
        if group.state in ENDED:
            self.report(notes=())
        status = self._follow(group) if self._begun else self._wait_in_queue(group)
        if status and self._node_report and self._node_report.exit_code is None:
            self._publish(replace(self._node_report, usage={}, exit_code=status.code))
        if status or len(self._ranks.latest()) == self._world_size:
            SETUP.path(self._run).unlink(missing_ok=True)
        return status

    def _wait_in_queue(self, group: Status) -> ExitStatus | None:
        if self._stopping:
            return ExitStatus(-signal.SIGTERM)
        if group.state in ENDED:
            return self._after_group_ended(group)
        self._earlier = [run for run in self._earlier if _status(run).state not in ENDED]
        if self._earlier:
            self.report(state="queued", detail=f"Waiting for earlier cells of group {self._name}.")
        elif group.state == "queued":
            self.report(state="queued", detail=group.detail)
        else:
            self.report(state="starting", detail="", started=self._progress.started or time.time())
            if self._group.is_idle(self._world_size) and not STOP.is_made(self._group.run):
                self._begin()
        return None

    def _begin(self) -> None:
        spec, plan = self._payload.spec, self._payload.plan
        launcher.prepare(plan)
        SETUP.write(self._run, (list(spec.target.args), RankConfig.from_env(plan.env)))
        CURRENT_CELL.write(self._group.run, self._cell)
        self._begun = True
        self.report(state="running")

    def _follow(self, group: Status) -> ExitStatus | None:
        ranks = self._ranks.refresh().last(Position)
        outcomes = [position.outcome for position in ranks.values() if position.outcome]
        if self._broken_because:
            return self._after_breaking() if group.state in ENDED else None
        if len(outcomes) == self._world_size and not _blocked(ranks):
            # What the ranks hold must be on record before the next cell is packed.
            if self._group.is_idle(self._world_size) or group.state in ENDED:
                return ExitStatus(int(outcomes != ["succeeded"] * self._world_size))
        elif group.state in ENDED:
            return self._after_group_ended(group)
        elif dead := self._group.dead_ranks():
            # The launcher ends the group, and says why, unless the exit code was 0.
            self._dead_since = self._dead_since or time.time()
            if time.time() > self._dead_since + self._payload.spec.grace + _STUCK:
                self._break_group(f"{name_ranks(dead)} had ended its own process")
        elif self._stopping or "failed" in outcomes or len(outcomes) == self._world_size:
            self._interrupt(ranks)
        self._copy_node_report()
        return None

    def _interrupt(self, ranks: dict[int, Position]) -> None:
        """Bring every rank out of the cell, or else end the group."""
        now = time.time()
        when = now if self._stopping else now + _INTERRUPT_DELAY
        if self._interrupt_at is None or when < self._interrupt_at:
            self._interrupt_at = when
            INTERRUPT.write(self._run, when)
        blocked = _blocked(ranks)
        self._stuck_since = (self._stuck_since or now) if blocked else None
        busy = [r for r in range(self._world_size) if r not in ranks or not ranks[r].outcome]
        if self._stuck_since and now > self._stuck_since + _STUCK:
            self._break_group(f"{name_ranks(blocked)} had begun a collective that others never did")
        elif now > self._interrupt_at + self._payload.spec.grace + _STUCK and busy:
            self._break_group(f"{name_ranks(busy)} could not be interrupted in time (--stop-grace)")

    def _break_group(self, reason: str) -> None:
        self._broken_because = reason
        STOP.write(self._group.run, f"{reason}, in cell {self._cell.number}.")

    def _after_breaking(self) -> ExitStatus:
        loss = f"{self._broken_because}, so group {self._name} has ended."
        if self._stopping:
            self.report(notes=(f"{loss} {_START_AGAIN}",))
            return ExitStatus(1)
        if not any(self._ranks.every(Raised)):
            return ExitStatus(1, Failure("group-ended", loss, _START_AGAIN))
        return self._failed(1, f"{loss} {_START_AGAIN}")

    def _after_group_ended(self, group: Status) -> ExitStatus:
        code = group.exit_code or 1
        if group.state == "stopped":
            return ExitStatus(code, stopped=f"Group {self._name} was stopped. {group.detail}")
        if self._begun and group.state == "failed":
            # How a rank died is in the launcher's log, and its last output is in the cell's.
            with log_failure("copy the launcher's log from the group"):
                shutil.copy(self._group.run.log("launcher-0"), self._run.log("launcher-0"))
            self._copy_node_report()
            return self._failed(code, f"Group {self._name} has ended. {_START_AGAIN}")
        if group.failure and self._cell.number == 1:
            return ExitStatus(code, group.failure)
        message = f"Group {self._name} ended before this cell was done. {group.failure or ''}"
        failure = Failure("group-ended", message.strip(), _START_AGAIN)
        return ExitStatus(code, failure)

    def _failed(self, code: int, advice: str) -> ExitStatus:
        cause = find_cause(self._run, self._payload.plan, code)
        return ExitStatus(code, replace(cause, advice=f"{cause.advice} {advice}".strip()))

    def _copy_node_report(self) -> None:
        """The group's supervisor owns the processes, so it measures them and fetches stacks."""
        request = STACKS.read(self._run)
        if request and request > (STACKS.read(self._group.run) or ""):
            STACKS.write(self._group.run, request)
        if report := self._group.run.nodes().get(0):
            self._publish(replace(report, processes={}))

    def _publish(self, report: NodeReport) -> None:
        if report != self._node_report:
            self._node_report = report
            with log_failure("write the node's report"):
                write_record(self._run.node_file(0), report)


def _blocked(ranks: dict[int, Position]) -> list[int]:
    """The ranks that have begun a collective which a rank that left the cell will never join.

    Such a rank may have left the cell too, as an asynchronous collective does not hold it. The
    next cell's first collective would then be matched with that one, and give a wrong result.
    """
    ended = [position for position in ranks.values() if position.outcome]
    left = [position for position in ended if position.outcome != "succeeded"]
    unmatched = left and len(ended) == len(ranks) and sum(p.unreceived for p in ended)

    def is_blocked(position: Position) -> bool:
        if not position.outcome:
            return any(map(position.is_ahead_of, left))
        own = position.without_transfers()
        ahead = any(own.is_ahead_of(other.without_transfers()) for other in ended)
        return ahead or position.unreceived * (unmatched or 0) > 0

    return [rank for rank, position in ranks.items() if is_blocked(position)]


def _status(run: RunFolder) -> Status:
    return current_status(run, socket.gethostname())
