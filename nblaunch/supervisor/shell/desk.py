"""Where a script's launcher calls report, and where a client looks at one that waits."""

from __future__ import annotations

import contextlib
import socket
import threading
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.errors import Failure
from nblaunch.planning.shell import Caught
from nblaunch.spec.codec import decode
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.store import processes
from nblaunch.supervisor import verdict
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.shell import blame, wire
from nblaunch.supervisor.shell.output import ScriptOutput
from nblaunch.supervisor.shell.stage import Stage


@dataclass
class Call:
    pid: int
    caught: Caught
    callers: dict[int, float]  # the processes above it, and their start times
    slip: Failure | None = None  # of a line before it, for which its plan is refused
    plan: Plan | None = None
    waits_for: str = ""
    gpus: tuple[str, ...] = ()
    exit_code: int | None = None
    failure: Failure | None = None


class Desk:
    """Each visitor has a thread, so that a call can wait here while the supervisor goes on."""

    def __init__(self, order: Order, stage: Stage, output: ScriptOutput) -> None:
        self.order, self.stage, self.output = order, stage, output
        self.calls: list[Call] = []
        self.lock = threading.Lock()
        self.released = threading.Event()
        self.dismissed = False  # a dry run has what it came for
        if not stage.holding.exists():
            self.released.set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(stage.socket))
        self._listener.listen()
        threading.Thread(target=self._admit, daemon=True).start()

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls if call.exit_code is None]

    def _admit(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        visit = Visit(self)
        try:
            with contextlib.suppress(OSError), connection, connection.makefile("rb") as questions:
                while True:
                    name, arguments = wire.unpacked(questions)
                    connection.sendall(wire.packed(getattr(visit, name)(**arguments)))
        finally:
            visit.leave()


class Visit:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._calls: list[Call] = []  # the visitor, if it is a call

    def arrive(self, pid: int, caught: Any) -> dict[str, Any]:
        desk = self._desk
        slips = list(blame.slips(desk.stage, list(desk.output.complaints), desk.order.plan.cwd))
        desk.output.complaints.clear()
        problems = tuple(problem for problem, _ in slips)
        call = Call(pid, replace(decode(Caught, caught), problems=problems), _ancestors(pid))
        call.slip = next((failure for p, failure in slips if p.level == "error"), None)
        desk.output.secrets.add(call.caught.secrets())
        with desk.lock:
            self._explain_earlier_failure()
            earlier = [call.plan for call in desk.calls if call.plan]
            launch = len(desk.calls)
            desk.calls.append(call)
            self._calls.append(call)
        return {
            "launch": launch,
            "caught": call.caught,
            "applied": [name for plan in earlier for name in plan.carried],
            "log": desk.output.identity,
        }

    def order(self) -> Order | None:
        """None while calls are held."""
        return self._desk.order if self._desk.released.wait(0.2) else None

    def planned(self, plan: Any) -> None:
        self._calls[0].plan = decode(Plan, plan)

    def queued(self, reason: str, gpus: list[str]) -> None:
        self._calls[0].waits_for, self._calls[0].gpus = reason, tuple(gpus)

    def ended(self, exit_code: int, failure: Any) -> None:
        call = self._calls[0]
        call.failure = failure and decode(Failure, failure)
        if call.failure and call.failure.kind == "bad-plan":
            call.failure = call.slip or call.failure
        call.exit_code = exit_code

    def echo(self, keys: list[int]) -> None:
        self._desk.output.echoes.expect(keys)

    def peek(self) -> Caught | None:
        return next((call.caught for call in self._desk.open_calls()), None)

    def release(self, options: Any) -> bool:
        desk = self._desk
        with desk.lock:
            spec = replace(desk.order.spec, options=decode(Options, options))
            desk.order = replace(desk.order, spec=spec)
            desk.stage.holding.unlink(missing_ok=True)
            desk.released.set()
        return True

    def dismiss(self) -> None:
        self._desk.dismissed = True

    def leave(self) -> None:
        for call in self._calls:
            if call.exit_code is None:
                call.failure = Failure(
                    kind="launcher-killed",
                    message="The launcher was killed.",
                    advice="It was ended by the script, by a person, or for lack of memory.",
                )
                call.exit_code = 137

    def _explain_earlier_failure(self) -> None:
        """Now, as the next ranks are about to hide the evidence."""
        for call in self._desk.calls:
            if call.exit_code and call.plan and not call.failure:
                call.failure = verdict.cause(self._desk.order.run, call.plan, call.exit_code)


def _ancestors(pid: int) -> dict[int, float]:
    found = {}
    while pid > 1 and (process := processes.inspect(pid)):
        found[pid], pid = process.born, process.parent
    return found
