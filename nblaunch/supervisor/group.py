"""The driver for a cell of a group: it starts no process, but takes its turn on living ranks."""

from __future__ import annotations

import contextlib
import json
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nblaunch.errors import Failure
from nblaunch.readers.stacks import name_ranks
from nblaunch.spec import variables
from nblaunch.store import locks
from nblaunch.store.events import Ranks
from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import HALT, SETUP, Group, Position, positions
from nblaunch.store.records import ENDED, NodeReport, Status
from nblaunch.supervisor import launcher, verdict
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.order import Order

_TO_FAIL_ALIKE = 3.0  # after an error on one rank, before the others are interrupted
_STUCK = 1.0  # for so long in a collective that a rank which has left the cell never began
_AFRESH = "Its variables are gone: run its cells again, from the first."


class Cell:
    def __init__(self, order: Order, tell: Callable[..., None]) -> None:
        self._order, self._run, self._tell = order, order.run, tell
        self._name, self._world = order.spec.options.group, order.plan.world_size or 1
        self._group = Group(RunFolder(Path(order.group)))
        turns = self._group.turns()
        self._turn = next(turn for turn in turns if turn.run == order.run)
        self._earlier = [turn.run for turn in turns if turn.number < self._turn.number]
        self._ranks = Ranks(order.run)
        self._mirrored: NodeReport | None = None
        self._started: float | None = None
        self._begun = self._stopping = False
        self._halt_at: float | None = None
        self._stuck_since: float | None = None
        self._gone_since: float | None = None
        self._breaking = ""  # why the group has to end
        first = (
            f"This cell started group {self._name}. Its ranks stay alive until "
            f"nblaunch.attach({self._name!r}).stop()."
        )
        self.notes = [] if self._earlier else [first]

    def stop(self) -> None:
        self._stopping = True

    def poll(self) -> Ending | None:
        group = _status(self._group.run)
        if group.state in ENDED:
            self.notes = []
        ending = self._follow(group) if self._begun else self._queue(group)
        if ending and self._mirrored and self._mirrored.exit_code is None:
            self._publish(replace(self._mirrored, usage={}, exit_code=ending.exit_code))
        if ending or len(self._ranks.latest()) == self._world:
            self._run.request_file(SETUP).unlink(missing_ok=True)
        return ending

    def _queue(self, group: Status) -> Ending | None:
        if self._stopping:
            return Ending(-signal.SIGTERM)
        if group.state in ENDED:
            return self._without_group(group)
        self._earlier = [run for run in self._earlier if _status(run).state not in ENDED]
        if self._earlier:
            self._tell(state="queued", detail=f"Waiting for earlier cells of group {self._name}.")
        elif group.state == "queued":
            self._tell(state="queued", detail=group.detail)
        else:
            self._started = self._started or time.time()
            self._tell(state="starting", detail="", started=self._started)
            if self._group.is_idle(self._world) and self._group.run.asked("stop") is None:
                self._begin()
        return None

    def _begin(self) -> None:
        order = self._order
        launcher.prepare(order.plan)
        config = json.loads(order.plan.env[variables.CONFIG])
        self._run.ask(SETUP, json.dumps([order.spec.target.args, config]))
        self._group.begin(self._turn)
        self._begun = True
        self._tell(state="running")

    def _follow(self, group: Status) -> Ending | None:
        ranks = positions(self._ranks)
        outcomes = [position.outcome for position in ranks.values() if position.outcome]
        if self._breaking:
            return self._broken() if group.state in ENDED else None
        if len(outcomes) == self._world and not _stranded(ranks):
            # What the ranks hold must be on record before the next cell is packed.
            if self._group.is_idle(self._world) or group.state in ENDED:
                return Ending(int(outcomes != ["succeeded"] * self._world))
        elif group.state in ENDED:
            return self._without_group(group)
        elif gone := self._group.ranks_gone():
            # The launcher ends the group, and says why, unless the exit code was 0.
            self._gone_since = self._gone_since or time.time()
            if time.time() > self._gone_since + self._order.grace + _STUCK:
                self._break(f"{name_ranks(gone)} had ended its own process")
        elif self._stopping or "failed" in outcomes:
            self._halt(ranks)
        self._mirror()
        return None

    def _halt(self, ranks: dict[int, Position]) -> None:
        """Bring every rank out of the cell, or else end the group."""
        now = time.time()
        when = now if self._stopping else now + _TO_FAIL_ALIKE
        if self._halt_at is None or when < self._halt_at:
            self._halt_at = when
            self._run.ask(HALT, str(when))
        stranded = _stranded(ranks)
        self._stuck_since = (self._stuck_since or now) if stranded else None
        busy = [r for r in range(self._world) if r not in ranks or not ranks[r].outcome]
        if self._stuck_since and now > self._stuck_since + _STUCK:
            self._break(f"{name_ranks(stranded)} had begun a collective that others never did")
        elif now > self._halt_at + self._order.grace + _STUCK and busy:
            self._break(f"{name_ranks(busy)} could not be interrupted in time (--stop-grace)")

    def _break(self, reason: str) -> None:
        self._breaking = reason
        self._group.run.ask("stop", f"{reason}, in cell {self._turn.number}.")

    def _broken(self) -> Ending:
        loss = f"{self._breaking}, so group {self._name} has ended."
        if self._stopping:
            self.notes = [f"{loss} {_AFRESH}"]
            return Ending(1)
        if not any(self._ranks.events("raised")):
            return Ending(1, Failure(kind="group-ended", message=loss, advice=_AFRESH))
        cause = verdict.cause(self._run, self._order.plan, 1)
        return Ending(1, _advised(cause, f"{loss} {_AFRESH}"))

    def _without_group(self, group: Status) -> Ending:
        code, loss = group.exit_code or 1, f"Group {self._name} has ended. {_AFRESH}"
        if group.state == "stopped":
            return Ending(code, stopped=f"Group {self._name} was stopped. {group.detail}")
        if self._begun and group.state == "failed":
            # How a rank died is in the launcher's log, and its last words are in the cell's.
            with contextlib.suppress(OSError):
                shutil.copy(self._group.run.log("launcher-0"), self._run.log("launcher-0"))
            self._mirror()
            return Ending(code, _advised(verdict.cause(self._run, self._order.plan, code), loss))
        if group.failure and self._turn.number == 1:
            return Ending(code, group.failure)
        message = f"Group {self._name} ended before this cell was done. {group.failure or ''}"
        return Ending(code, Failure(kind="group-ended", message=message.strip(), advice=_AFRESH))

    def _mirror(self) -> None:
        """The group's supervisor owns the processes, so it measures them and fetches stacks."""
        request = self._run.asked("stacks")
        if request and request > (self._group.run.asked("stacks") or ""):
            self._group.run.ask("stacks", request)
        if report := self._group.run.nodes().get(0):
            self._publish(replace(report, processes={}))

    def _publish(self, report: NodeReport) -> None:
        if report != self._mirrored:
            self._mirrored = report
            with contextlib.suppress(OSError):
                write_record(self._run.node_file(0), report)


def _stranded(ranks: dict[int, Position]) -> list[int]:
    """The ranks that have begun a collective which a rank that broke off will never join."""
    gone = [p for p in ranks.values() if p.outcome in ("failed", "interrupted")]
    return [
        rank
        for rank, position in ranks.items()
        if position.outcome != "failed" and any(map(position.is_ahead_of, gone))
    ]


def _status(run: RunFolder) -> Status:
    supervised = locks.is_held(run.lock_file)  # first: a supervisor writes, and then lets go
    status = run.status() or Status()
    return status if supervised or status.state in ENDED else replace(status, state="lost")


def _advised(failure: Failure, advice: str) -> Failure:
    return replace(failure, advice=f"{failure.advice} {advice}".strip())
