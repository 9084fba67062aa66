"""The driver for a bash script on one machine."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nblaunch.engines.launchers import is_launcher_call
from nblaunch.errors import Failure
from nblaunch.planning.shell import call_options
from nblaunch.spec import variables
from nblaunch.spec.secrets import mask_words
from nblaunch.store import processes
from nblaunch.store.processes import Process
from nblaunch.supervisor import launcher, verdict
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.node import Node
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.shell import lingering
from nblaunch.supervisor.shell.blame import script_failure, slips
from nblaunch.supervisor.shell.desk import Call, Desk
from nblaunch.supervisor.shell.output import ScriptOutput, Secrets
from nblaunch.supervisor.shell.stage import Stage

_SCAN_EVERY = 0.5
_HOOK_TIME = 0.4  # CPU seconds: a launcher that has used more is past our hook, and importing torch
_SET_ON_EACH_HOST = re.compile(r"\$\{(NODE_RANK|NNODES|MASTER_ADDR|MASTER_PORT)\}")
_NO_LAUNCHER = "The script called no launcher (torchrun, accelerate launch or deepspeed)."
_HELD = "The script has run up to its launcher call, and waits there for Launch in its panel."


class ShellNode(Node):
    def __init__(self, order: Order, tell: Callable[..., None]) -> None:
        super().__init__(replace(order, takes_cores=False), tell)  # each call takes its own devices
        self.notes: list[str] = []
        self._stream = f"script-{self._number}"
        self._stage = Stage.create()
        self._env = self._stage.furnish(order)
        secrets = Secrets(self._run.fingerprints_file(self._number))
        self._output = ScriptOutput(self._run.log(self._stream), secrets)
        self._desk = Desk(order, self._stage, self._output)
        self._own_words: Sequence[str] = ()
        self._missed: Failure | None = None
        self._started = self._next_scan = 0.0
        self._queued_since: float | None = None
        self._script_ended: float | None = None

    def poll(self) -> Ending | None:
        if self._desk.dismissed or self._missed:
            self._stopping = True
            self._kill_everything()
        ending = super().poll()
        if self._stopping:
            self._stage.holding.unlink(missing_ok=True)  # or the script's traps could not run
        if ending:
            self._stage.remove()
        return ending

    def _start(self) -> int:
        plan, env = self._order.plan, self._env
        command = [_SET_ON_EACH_HOST.sub(lambda m: env.get(m[1], m[0]), w) for w in plan.command]
        script = Path(plan.cwd, self._order.spec.target.entry)
        if self._order.spec.target.source is not None:
            command[command.index(self._order.spec.target.entry)] = str(script := self._stage.cell)
        with contextlib.suppress(OSError):
            self._output.secrets.search(script.read_text(errors="replace").splitlines())
        self._run.stage_link(self._number).unlink(missing_ok=True)
        self._run.stage_link(self._number).symlink_to(self._stage.path)
        pid = launcher.spawn(command, env, plan.cwd, self._output.writer)
        self._output.begin()
        self._own_words, self._started = command, time.time()
        self._tell(state="starting", detail="", started=self._started, start="cold")
        self._tell(cold_because=self._order.cold_because)
        return pid

    def _tend(self) -> None:
        super()._tend()
        self._tell_waiting()
        if time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + _SCAN_EVERY
            self._family.scan()
            self._look_for_missed_launchers()

    def _gpus(self) -> Sequence[str]:
        return self._desk.calls[-1].gpus if self._desk.calls else ()

    def _tell_waiting(self) -> None:
        """Time spent waiting does not count towards the job's age, nor its time limit."""
        calls = self._desk.open_calls()
        reasons = [call.waits_for if self._desk.released.is_set() else _HELD for call in calls]
        if reasons and all(reasons):
            self._queued_since = self._queued_since or time.time()
            self._tell(state="queued", detail=reasons[0])
        elif self._queued_since:
            self._started += time.time() - self._queued_since
            self._queued_since = None
            self._tell(state="starting", detail="", started=self._started)

    def _look_for_missed_launchers(self) -> None:
        ours = {p.pid for call in self._desk.calls for p in self._family.below(call.pid)}
        launches = [str(number) for number in range(len(self._desk.calls))]
        for process in self._family.members.values():
            if process.pid in ours or process.cpu_seconds < _HOOK_TIME:
                continue
            if not is_launcher_call(processes.command(process.pid)):
                continue
            if any(processes.started_with(process, variables.LAUNCH, n) for n in launches):
                continue  # ours, and its call has been killed
            message = "The script started a launcher in a way that nblaunch cannot take over"
            advice = "It needs Python 3.10 or later, without -I or -E, and with PYTHONPATH kept."
            flags = call_options(self._desk.order.spec.options)
            if flags or not self._desk.released.is_set():
                lost = f"{', '.join(flags)} could not be applied" if flags else "it has no plan"
                self._missed = Failure(
                    kind="launcher-missed", message=f"{message}, so {lost}.", advice=advice
                )
            else:
                self._note(f"{message}, so it runs unchecked, with no logs by rank. {advice}")

    def _is_over(self) -> bool:
        """A call is followed to its end, and so is each shell above it."""
        self._script_ended = self._script_ended or time.monotonic()
        if self._desk.open_calls():
            self._script_ended = None
            return False
        self._family.scan()
        left = list(self._family.members.values())
        if any(call.callers.get(p.pid) == p.born for call in self._desk.calls for p in left):
            return False
        waited = time.monotonic() - self._script_ended
        if any(waited < self._patience(process) for process in left):
            return False
        tops = [p for p in left if p.parent not in self._family.members]
        for words in filter(None, (processes.command(process.pid) for process in tops)):
            self._note(f"The script left this running, and it was ended: {_shown(words)}")
        return True

    def _patience(self, process: Process) -> float:
        words = processes.command(process.pid)
        return lingering.patience(words, self._own_words, bool(self._desk.calls))

    def _ending(self, code: int) -> Ending:
        self._output.finish()
        if self._missed:
            return Ending(1, self._missed)
        if self._stopping:
            return Ending(code, stopped="Ended at its launcher call." * self._desk.dismissed)
        failed = next((call for call in self._desk.calls if call.exit_code), None)
        if failed and failed.exit_code and not _went_down_with_script(failed, code):
            return Ending(failed.exit_code, failed.failure)
        if code:
            output = verdict.last_output(self._run, self._stream)
            failure = script_failure(self._stage, output, code, self._order.plan.cwd)
            return Ending(code, replace(failure, host=self._report.host))
        if not self._desk.calls:
            flags = ", ".join(call_options(self._desk.order.spec.options))
            self._note(_NO_LAUNCHER + (f" So {flags} had no effect." if flags else ""))
        for problem, _ in slips(self._stage, self._output.complaints, self._order.plan.cwd):
            self._note(problem.message)
        return Ending(0)

    def _kill_everything(self) -> None:
        """Parents first, and with no warning: neither a next line nor a trap may run."""
        self._family.scan()
        for process in self._family.members.values():
            processes.send(process.pid, process.born, signal.SIGKILL)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _went_down_with_script(call: Call, code: int) -> bool:
    """Whether a script that failed for a reason of its own, with `code`, ended this launcher."""
    killed = call.failure is not None and call.failure.kind == "launcher-killed"
    return killed and 0 < code < 128 and code != call.exit_code


def _shown(words: Sequence[str]) -> str:
    return shlex.join(mask_words([os.path.basename(words[0]), *words[1:]]))[:200]
