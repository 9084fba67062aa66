"""The process that replaces a script's launcher. The script cannot tell the two apart."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from nblaunch.backends import environment
from nblaunch.backends.driver import TICK
from nblaunch.backends.local import launcher
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.queue import DeviceLease
from nblaunch.backends.shell import protocol, warm
from nblaunch.backends.shell.relay import Relay
from nblaunch.backends.shell.runtime import RuntimeDir, script_environment
from nblaunch.diagnosis.evidence import last_output
from nblaunch.diagnosis.exits import exits, launcher_killed
from nblaunch.errors import Failure
from nblaunch.planning.shell import LauncherCall, call_plan
from nblaunch.spec import variables
from nblaunch.spec.masking import masked_plan
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.system.channel import Channel
from nblaunch.system.files import size_of, write_record
from nblaunch.system.log import start_logging
from nblaunch.system.process_tree import end_with_parent

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_EXIT_REFUSED = 2
_DRAIN_TIMEOUT = 3.0  # for the output of a process that outlives the launcher

_Launcher = subprocess.Popen[bytes] | warm.ForkedLauncher


def main() -> NoReturn:
    """`launchers.intercept` gives it one of these sets of arguments:

    launcher JSON        what is known of the call, whose process this one has replaced
    launcher JSON FILE   the parent waits, and then reads the failed ranks from the file
    training PROGRAM     the parent waits, and then trains with no launcher
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    runtime = RuntimeDir(Path(os.environ[variables.RUNTIME_DIR]))
    try:
        code = (_launch if sys.argv[1] == "launcher" else _report_training)(runtime, *sys.argv[2:])
    except OSError:
        sys.exit("nblaunch: the job's supervisor is gone.")
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _launch(runtime: RuntimeDir, known: str, ranks_file: str = "") -> int:
    if ranks_file:
        end_with_parent()
    call = LauncherCall(**json.loads(known), cwd=os.getcwd(), environ=script_environment())
    runner = _CallRunner(runtime, call)
    code = runner.run()
    if code and ranks_file:
        with contextlib.suppress(OSError), open(ranks_file, "r+") as file:
            json.dump(runner.failed_ranks(), file)
    return code


def _report_training(runtime: RuntimeDir, program: str) -> int:
    end_with_parent()
    with Channel.connect(runtime.socket) as supervisor:
        supervisor.call(protocol.ReportTraining(program))
    return 0


class _CallRunner:
    def __init__(self, runtime: RuntimeDir, call: LauncherCall) -> None:
        self._runtime, self._supervisor = runtime, Channel.connect(runtime.socket)
        self._admission = self._supervisor.call(protocol.Register(os.getpid(), call))
        self._payload, self._launch = self._admission.payload, self._admission.launch
        self._signals: list[int] = []
        self._stream = f"launcher-{self._payload.node}"
        self._log_offset = size_of(self._payload.run.log(self._stream))
        start_logging(self._payload.run.supervisor_log)

    def run(self) -> int:
        try:
            code, failure = self._plan_and_launch()
        except OSError as error:
            code, failure = 1, Failure("launch-error", f"Cannot launch: {error}.")
        self._supervisor.call(protocol.ReportExit(code, failure))
        return code

    def failed_ranks(self) -> list[tuple[int | None, ...]]:
        """The rank, local rank, pid and exit code of each failure in torchrun's summary."""
        found = exits(last_output(self._payload.run, self._stream, self._log_offset))
        return [(e.rank, e.local_rank, e.pid, e.code) for e in found if e.rank is not None]

    def _plan_and_launch(self) -> tuple[int, Failure | None]:
        payload, call = self._payload, self._admission.call
        plan = call_plan(payload.spec, call, payload.run, payload.environ, self._admission.applied)
        shown = masked_plan(plan, Masker(call.secrets()))
        write_record(payload.run.launch_file(self._launch, payload.node), shown)
        self._supervisor.call(protocol.ReportPlan(shown))
        if plan.errors and not payload.spec.options.no_check:
            failure = _refusal(shown)
            print(f"nblaunch: {failure.message}", file=sys.stderr, flush=True)
            return _EXIT_REFUSED, failure
        self._lease = lease = DeviceLease(payload, plan)  # held until this process ends
        while reason := lease.try_acquire():
            self._supervisor.call(protocol.ReportQueue(reason, []))
            time.sleep(TICK)
        self._supervisor.call(protocol.ReportQueue("", lease.uuids))
        for note in lease.notes:
            print(f"nblaunch: {note}", file=sys.stderr, flush=True)
        payload = replace(payload, plan=plan, environ=call.environ)
        env = environment.for_job(payload)
        env = environment.for_launcher(env | lease.variables(env), plan, self._launch)
        code = self._run_launcher(payload, env)
        signals = [*self._signals, -code] if code < 0 else self._signals
        return code, launcher_killed(signals[0]) if code and signals else None

    def _run_launcher(self, payload: JobPayload, env: dict[str, str]) -> int:
        address = self._runtime.path / f"relay-{self._launch}"
        relay = Relay(self._payload.run, self._admission.script_output, address, self._supervisor)
        stdout, stderr = relay.outputs(self._stream)
        env = {**env, variables.RELAY: str(address)} if relay.redirected else env
        try:
            process = self._start_launcher(payload, env, stdout, stderr)
        finally:
            os.close(stdout)
            os.close(stderr)
        self._forward_signals(process)
        while (code := process.poll()) is None:
            relay.copy(TICK)
            if not self._signals and self._supervisor.is_readable():
                signal.raise_signal(signal.SIGTERM)  # the supervisor has died
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        while not relay.drained and time.monotonic() < deadline:
            relay.copy(TICK)
        return code

    def _start_launcher(
        self, payload: JobPayload, env: dict[str, str], stdout: int, stderr: int
    ) -> _Launcher:
        """In a session of its own, a signal to the script's pgid reaches it once, through us."""
        command, python = launcher.prepare(payload.plan), self._admission.call.python
        try:
            return warm.start(self._supervisor, payload, python, command, env, stdout, stderr)
        except warm.MustStartCold as reason:
            self._supervisor.call(protocol.ReportStart(str(reason)))
        return subprocess.Popen(
            command,
            env=env,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )

    def _forward_signals(self, process: _Launcher) -> None:
        def forward(number: int, frame: object) -> None:
            if number != signal.SIGTERM or number not in self._signals:
                process.send_signal(number)  # a second SIGTERM would interrupt a rank that saves
            self._signals.append(number)

        for number in (signal.Signals[name] for name in _FORWARDED):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, forward)


def _refusal(plan: Plan) -> Failure:
    fixes = [fix for problem in plan.errors for fix in problem.fixes]
    return Failure(
        kind="bad-plan",
        message="\n".join(problem.message for problem in plan.errors),
        advice="No rank was started. Fix it with an option or in the script, or give --no-check.",
        retry=fixes[0].changes if fixes else {},
    )
