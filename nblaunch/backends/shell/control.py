"""The server in a script's supervisor, to which its launcher calls and a probe's sender connect."""

import os
import re
import socket
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.shell import protocol
from nblaunch.backends.shell.failures import failed_lines
from nblaunch.backends.shell.output import ScriptOutput
from nblaunch.backends.shell.runtime import RuntimeDir
from nblaunch.backends.warm import pool
from nblaunch.diagnosis.evidence import find_cause
from nblaunch.errors import Failure, LaunchError
from nblaunch.launchers.invocations import PYTHON_NAME
from nblaunch.planning.shell import LauncherCall
from nblaunch.spec.plan import Plan
from nblaunch.system import processes
from nblaunch.system.channel import Call, Channel
from nblaunch.system.inheritance import fixed_context
from nblaunch.system.process_tree import ProcessTree
from nblaunch.system.processes import ProcessId

# Any other, such as a profiler, would not see a warm launcher, which does not descend from it.
_PLAIN_PARENTS = re.compile(
    r"(ba|da|z|k)?sh|timeout|flock|setsid|xargs|make|uv|pixi|conda|(micro)?mamba"
)
_KILLED = Failure(
    kind="launcher-killed",
    message="The launcher was killed.",
    advice="It was ended by the script, by a person, or for lack of memory.",
)


@dataclass
class CallRecord:
    """What the supervisor knows of one launcher call."""

    pid: int
    call: LauncherCall
    ancestors: set[ProcessId]
    failed_line: Failure | None  # a line before the call, for which its plan is refused
    plan: Plan | None = None
    waits_for: str = ""
    gpus: tuple[str, ...] = ()
    is_importing: bool = False  # it waits for a new forkserver
    cold_because: str | None = None  # once its launcher has started; empty if that was warm
    exit_code: int | None = None
    failure: Failure | None = None


class ControlServer:
    """Each connection has a thread, so that a call can wait here while the supervisor goes on."""

    def __init__(
        self, payload: JobPayload, runtime: RuntimeDir, output: ScriptOutput, tree: ProcessTree
    ) -> None:
        self.payload, self._runtime, self._output, self._tree = payload, runtime, output, tree
        self.calls: list[CallRecord] = []
        self.without_launcher: list[str] = []  # the programs that train in their own process
        self.released = threading.Event()
        self.dismissed = False
        self._lock = threading.Lock()
        if not runtime.holding.exists():
            self.released.set()
        self._listener = socket.create_server(str(runtime.socket), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def open_calls(self) -> list[CallRecord]:
        return [record for record in self.calls if record.exit_code is None]

    def _accept(self) -> None:
        while True:
            channel = Channel(self._listener.accept()[0])
            threading.Thread(target=self._serve, args=[channel], daemon=True).start()

    def _serve(self, channel: Channel) -> None:
        own: list[CallRecord] = []  # the launcher call on this connection, once it has registered
        with channel:
            channel.serve(partial(self._answer, channel, own))
        for record in own:
            if record.exit_code is None:
                record.failure, record.exit_code = _KILLED, 137

    def _answer(self, channel: Channel, own: list[CallRecord], message: Call[Any]) -> object:
        match message:
            case protocol.Register(pid, call):
                return self._admit(channel, own, self._new_record(pid, call))
            case protocol.ReportPlan(plan):
                own[0].plan = plan
            case protocol.ReportQueue(waits_for, gpus):
                own[0].waits_for, own[0].gpus = waits_for, tuple(gpus)
            case protocol.GetForkservers():
                return list(map(str, self._forkservers(own[0])))
            case protocol.StartForkserver(env):
                own[0].is_importing = True
                return str(pool.start(pool.folder(self.payload.environ), own[0].call.python, env))
            case protocol.ReportSubreaper(process):
                self._tree.include_children(process)
            case protocol.ReportStart(cold_because, warm_launcher):
                own[0].cold_because, own[0].is_importing = cold_because, False
                if warm_launcher:
                    self._tree.count_as_child(warm_launcher, own[0].pid)
            case protocol.ExpectEchoes(checksums):
                self._output.echoes.expect(checksums)
            case protocol.ReportExit(exit_code, failure):
                refused = failure and failure.kind == "bad-plan"
                own[0].failure = (own[0].failed_line if refused else None) or failure
                own[0].exit_code = exit_code
            case protocol.ReportTraining(program):
                self.without_launcher.append(program)
                self._wait_for_release(channel)
            case protocol.GetHeldTraining():
                return next(iter(self.without_launcher), None)
            case protocol.GetHeldCall():
                return next((record.call for record in self.open_calls()), None)
            case protocol.Release(options):
                spec = replace(self.payload.spec, options=options)
                self.payload = replace(self.payload, spec=spec)
                self._runtime.holding.unlink(missing_ok=True)
                self.released.set()
                return True
            case protocol.Dismiss():
                self.dismissed = True
        return None

    def _forkservers(self, record: CallRecord) -> list[Path]:
        """They inherit from this process what the launcher should inherit from the script."""
        ours, theirs = fixed_context(os.getpid()), fixed_context(record.pid)
        if what := next((name for name in ours if ours[name] != theirs[name]), None):
            raise LaunchError(f"the script gives its launcher another {what}")
        for pid in _ancestors_in_job(record.pid):
            program = os.path.basename(next(iter(processes.command(pid)), "sh"))
            if not (_PLAIN_PARENTS.fullmatch(program) or PYTHON_NAME.fullmatch(program)):
                raise LaunchError(f"{program} runs the launcher, and may want to watch its ranks")
        return pool.sockets(pool.folder(self.payload.environ), record.call.python)

    def _new_record(self, pid: int, call: LauncherCall) -> CallRecord:
        lines = failed_lines(self._runtime, self._output.take_errors(), self.payload.plan.cwd)
        self._output.secrets.add(call.secrets())
        call = replace(call, problems=tuple(problem for problem, _ in lines))
        fatal = next((failure for problem, failure in lines if problem.level == "error"), None)
        return CallRecord(pid, call, _ancestors(pid), fatal)

    def _admit(self, channel: Channel, own: list[CallRecord], record: CallRecord) -> object:
        with self._lock:
            self._explain_earlier_failures()
            launch = len(self.calls)
            applied = [name for each in self.calls if each.plan for name in each.plan.carried]
            self.calls.append(record)
            own.append(record)
        self._wait_for_release(channel)
        return protocol.Admission(
            payload=self.payload,
            launch=launch,
            call=record.call,
            applied=applied,
            script_output=self._output.identity,
        )

    def _wait_for_release(self, channel: Channel) -> None:
        while not self.released.wait(0.2):
            if channel.is_readable():
                raise ConnectionError("the process was killed while it was held")

    def _explain_earlier_failures(self) -> None:
        """Before the next ranks start, since their output would hide the evidence."""
        for record in self.calls:
            if record.exit_code and record.plan and not record.failure:
                record.failure = find_cause(self.payload.run, record.plan, record.exit_code)


def _ancestors_in_job(pid: int) -> set[int]:
    return {process.pid for process in _ancestors(pid) - _ancestors(os.getpid())}


def _ancestors(pid: int) -> set[ProcessId]:
    found = set()
    while pid > 1 and (process := processes.inspect(pid)):
        found.add(process.id)
        pid = process.parent
    return found
