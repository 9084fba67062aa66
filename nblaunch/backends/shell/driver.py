"""The driver for a bash script, or a program on PATH, on one machine."""

import os
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nblaunch.backends.driver import ExitStatus
from nblaunch.backends.local import launcher
from nblaunch.backends.local.node import NodeDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.shell.background import wait_limit
from nblaunch.backends.shell.changes import SourceChanges
from nblaunch.backends.shell.control import CallRecord, ControlServer
from nblaunch.backends.shell.failures import failed_lines, program_failure, script_failure
from nblaunch.backends.shell.output import ScriptOutput, ScriptSecrets
from nblaunch.backends.shell.runtime import RuntimeDir
from nblaunch.backends.warm.offers import IMPORTING
from nblaunch.compat.overlay import Overlay
from nblaunch.diagnosis.evidence import last_output
from nblaunch.errors import Failure
from nblaunch.launchers.invocations import is_launcher_call
from nblaunch.planning.shell import call_options, subject_of, training_without_launcher
from nblaunch.spec import variables
from nblaunch.spec.codec import from_json
from nblaunch.spec.secrets import mask_words
from nblaunch.system import processes
from nblaunch.system.files import bytes_of
from nblaunch.system.log import log_failure
from nblaunch.system.processes import ProcessId
from nblaunch.system.termination import Termination

_SCAN_EVERY = 0.5
_UNTIL_RUNNING = 10.0  # seconds after which a script that has called no launcher counts as running
_HOOK_TIME = 0.4  # CPU seconds: a launcher that has used more is past our hook, and importing torch
_SET_ON_EACH_HOST = re.compile(r"\$\{(NODE_RANK|NNODES|MASTER_ADDR|MASTER_PORT)\}")
_NO_LAUNCHER = "{} called no launcher (torchrun, accelerate launch or deepspeed)."
_HELD = "{} has run up to {}, and waits there for Launch in its panel."


class ShellDriver(NodeDriver):
    """It holds no devices: each launcher call queues for its own."""

    def __init__(self, payload: JobPayload) -> None:
        super().__init__(payload)
        self._subject = subject_of(payload.spec.target)
        self._stream = f"script-{payload.node}"
        self._runtime = RuntimeDir.create()
        self._env = self._runtime.prepare(payload)
        secrets = ScriptSecrets(self.run.fingerprints_file(payload.node))
        self._output = ScriptOutput(self.run, self._stream, secrets)
        self._server = ControlServer(payload, self._runtime, self._output, self.tree)
        self.run.runtime_link(payload.node).unlink(missing_ok=True)
        self.run.runtime_link(payload.node).symlink_to(self._runtime.path)
        holder = payload.plan.env.get(variables.HOLD)
        self._holder = from_json(ProcessId, holder) if holder else None
        self._changes = SourceChanges(self.run, payload.plan.cwd)
        self._command: list[str] = []
        self._missed: Failure | None = None  # a launcher that could not be taken over
        self._started = self._next_scan = 0.0
        self._script_ended: float | None = None

    def poll(self) -> ExitStatus | None:
        if self._holder and not self._server.released.is_set() and not self._holder.is_alive():
            self._server.dismissed = True  # its panel has gone with its kernel
        if self._server.dismissed or self._missed:
            # With no SIGTERM first: neither a next line nor a trap may run.
            self.stopping, self.termination = True, Termination(grace=0)
        status = super().poll()
        if self.stopping:
            self._runtime.holding.unlink(missing_ok=True)  # or the script's traps could not run
        return status

    def start(self) -> int:
        plan, target, env = self.payload.plan, self.payload.spec.target, self._env
        command = [_SET_ON_EACH_HOST.sub(lambda m: env.get(m[1], m[0]), w) for w in plan.command]
        script = Path(plan.cwd, target.entry)
        recorded = Overlay(env).recorded(script)  # only an exact rerun is served its files
        if is_changed := recorded not in (None, bytes_of(script)):
            self._runtime.cell.write_bytes(recorded or b"")
        if target.source is not None or is_changed:
            command[command.index(target.entry)] = str(script := self._runtime.cell)
        if target.form == "shell":
            with log_failure("search the script for secrets"):
                self._output.secrets.search(script.read_text(errors="replace").splitlines())
        pid = launcher.spawn(command, env, plan.cwd, self._output.writer)
        self._output.start()
        self._command, self._started = command, time.time()
        self.report_start(self.payload.cold_because)
        if not self.payload.cold_because:  # its launcher call will show how it starts
            self.report(start=None)
        return pid

    def gpus(self) -> Sequence[str]:
        return self._server.calls[-1].gpus if self._server.calls else ()

    def changed_files(self) -> tuple[str, ...]:
        return () if self.payload.exact else self._changes.check()

    def clean_up(self) -> None:
        self._runtime.remove()

    def monitor(self) -> None:
        super().monitor()
        self._report_state()
        self._report_how_started()
        self._note_training_without_launcher()
        if time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + _SCAN_EVERY
            if not self._server.open_calls():  # during one, the scans for the usage are enough
                self.tree.scan()
            self._check_for_missed_launchers()

    def is_over(self) -> bool:
        """A launcher call is followed to its end, and so is each shell above it."""
        calls = self._server.calls
        if self._server.open_calls():
            self._script_ended = None
            return False
        self._script_ended = self._script_ended or time.monotonic()
        left, waited = self.tree.scan(), time.monotonic() - self._script_ended
        if any(process.id in record.ancestors for record in calls for process in left):
            return False
        commands = {process: processes.command(process.pid) for process in left}
        if any(
            waited < wait_limit(words, self._command, bool(calls)) for words in commands.values()
        ):
            return False
        for process, words in commands.items():
            if words and process.parent not in self.tree.members:
                self.note(f"{self._subject} left this running, and it was ended: {_shown(words)}")
        return True

    def exit_status(self, code: int) -> ExitStatus:
        self._output.finish()
        self._report_how_started()
        if not self._progress.start:
            self.report(start="cold", cold_because="no launcher was started")
        cwd = self.payload.plan.cwd
        if self._missed:
            return ExitStatus(1, self._missed)
        if self.stopping:
            return ExitStatus(code, stopped="Ended at its launcher call." * self._server.dismissed)
        failed = next((record for record in self._server.calls if record.exit_code), None)
        if failed and failed.exit_code and not _was_ended_by_script(failed, code):
            return ExitStatus(failed.exit_code, failed.failure)
        if code:
            output = last_output(self.run, self._stream)
            if self.payload.spec.target.form == "program":
                failure = program_failure(self._subject, output, code)
            else:
                failure = script_failure(self._runtime, output, code, cwd)
            return ExitStatus(code, replace(failure, host=self.host))
        self._note_training_without_launcher()
        if not self._server.calls and not self._server.without_launcher:
            flags = ", ".join(call_options(self._server.payload.spec.options))
            effect = f" So {flags} had no effect." if flags else ""
            self.note(_NO_LAUNCHER.format(self._subject) + effect)
        for problem, _ in failed_lines(self._runtime, self._output.take_errors(), cwd):
            self.note(problem.message)
        return ExitStatus(0)

    def _report_state(self) -> None:
        released, calls = self._server.released.is_set(), self._server.open_calls()
        held = _HELD.format(self._subject, "its launcher call")
        reasons = [record.waits_for if released else held for record in calls]
        if self._server.without_launcher and not released:
            reasons.append(_HELD.format(self._subject, "the start of its training"))
        if reasons and all(reasons):
            self.report(state="queued", detail=reasons[0])
        elif self._progress.state == "queued":
            self.report(state="starting", detail="")
        elif not self._server.calls and time.time() - self._started > _UNTIL_RUNNING:
            self.report(state="running")

    def _report_how_started(self) -> None:
        """As the latest launcher has."""
        reasons = [
            call.cold_because for call in self._server.calls if call.cold_because is not None
        ]
        if reasons:
            self.report(start="cold" if reasons[-1] else "warm", cold_because=reasons[-1])
        if self._progress.state != "queued":
            is_importing = any(call.is_importing for call in self._server.open_calls())
            self.report(detail=IMPORTING if is_importing else "")

    def _note_training_without_launcher(self) -> None:
        for program in self._server.without_launcher if self._server.released.is_set() else ():
            self.note(training_without_launcher(program, self._server.payload.spec.options))

    def _check_for_missed_launchers(self) -> None:
        members, calls = self.tree.members.values(), self._server.calls
        ours = {process.pid for record in calls for process in self.tree.below(record.pid)}
        launches = [str(number) for number in range(len(calls))]
        for process in members:
            if process.pid in ours or process.cpu_seconds < _HOOK_TIME:
                continue
            if not is_launcher_call(processes.command(process.pid)):
                continue
            if any(processes.started_with(process, variables.LAUNCH, n) for n in launches):
                continue  # ours, and its call has been killed
            message = f"{self._subject} started a launcher in a way that nblaunch cannot take over"
            advice = "It needs Python 3.10 or later, without -I or -E, and with PYTHONPATH kept."
            flags = call_options(self._server.payload.spec.options)
            if flags or not self._server.released.is_set():
                lost = f"{', '.join(flags)} could not be applied" if flags else "it has no plan"
                self._missed = Failure("launcher-missed", f"{message}, so {lost}.", advice)
            else:
                self.note(f"{message}, so it runs unchecked, with no logs by rank. {advice}")


def _was_ended_by_script(record: CallRecord, code: int) -> bool:
    """Whether a script that failed for a reason of its own, with `code`, ended this launcher."""
    killed = record.failure is not None and record.failure.kind == "launcher-killed"
    return killed and 0 < code < 128 and code != record.exit_code


def _shown(words: Sequence[str]) -> str:
    return shlex.join(mask_words([os.path.basename(words[0]), *words[1:]]))[:200]
