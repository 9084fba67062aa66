"""The process that a script's launcher turns into. The script cannot tell the two apart."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from nblaunch.errors import Failure
from nblaunch.planning.shell import Caught, call_plan
from nblaunch.spec import variables
from nblaunch.spec.codec import decode
from nblaunch.spec.masking import masked_plan
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.store.files import write_record
from nblaunch.supervisor import environment, launcher
from nblaunch.supervisor.family import end_with_parent
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.queue import Claim
from nblaunch.supervisor.shell.relay import Relay, redirected
from nblaunch.supervisor.shell.stage import Stage, without_stage
from nblaunch.supervisor.shell.wire import Wire

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_REFUSED = 2
_TICK = 0.1
_LAST_WORDS = 3.0  # how long a process that outlives the launcher is listened to


def main() -> NoReturn:
    """The one argument is what `catch` knows of the call, as JSON."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    stage = Stage(Path(os.environ[variables.STAGE]))
    caught = Caught(**json.loads(sys.argv[1]), cwd=os.getcwd(), environ=without_stage(os.environ))
    try:
        code = _Call(stage, caught).run()
    except OSError:
        sys.exit("nblaunch: the job's supervisor is gone.")
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


class _Call:
    def __init__(self, stage: Stage, caught: Caught) -> None:
        self._stage, self._desk = stage, Wire(stage.socket)
        welcome = self._desk.ask("arrive", pid=os.getpid(), caught=caught)
        self._caught = decode(Caught, welcome["caught"])
        self._launch, self._applied = welcome["launch"], welcome["applied"]
        self._redirected = redirected(welcome["log"])
        while (order := self._desk.ask("order")) is None:
            pass
        self._order = decode(Order, order)
        self._node = self._order.node or 0
        self._signals: list[int] = []

    def run(self) -> int:
        try:
            code, failure = self._carry_out()
        except OSError as error:
            code, failure = 1, Failure(kind="launch-error", message=f"Cannot launch: {error}.")
        self._desk.ask("ended", exit_code=code, failure=failure)
        return code

    def _carry_out(self) -> tuple[int, Failure | None]:
        order, caught = self._order, self._caught
        plan = call_plan(order.spec, caught, order.run, self._applied)
        shown = masked_plan(plan, Masker(caught.secrets()))
        write_record(order.run.launch_file(self._launch, self._node), shown)
        self._desk.ask("planned", plan=shown)
        if plan.errors and not order.spec.options.no_check:
            failure = _refusal(shown)
            print(f"nblaunch: {failure.message}", file=sys.stderr, flush=True)
            return _REFUSED, failure
        code = self._run_launcher(plan, self._environment(plan))
        signals = [*self._signals, -code] if code < 0 else self._signals
        return code, _interruption(signals[0]) if code and signals else None

    def _environment(self, plan: Plan) -> dict[str, str]:
        """It waits for the devices, which are then held until this process ends."""
        order = self._order
        claim = Claim(order.run, plan, order.spec.options, order.takes_cores)
        while reason := claim.wait_reason():
            self._desk.ask("queued", reason=reason, gpus=[])
            time.sleep(_TICK)
        self._desk.ask("queued", reason="", gpus=claim.gpus)
        env = environment.for_job(self._caught.environ, plan, order.run, self._node)
        return environment.for_launcher({**env, **claim.variables(env)}, plan, self._launch)

    def _run_launcher(self, plan: Plan, env: dict[str, str]) -> int:
        address = self._stage.path / f"relay-{self._launch}"
        relay = Relay(self._order.run, self._redirected, address, self._desk)
        stdout, stderr = relay.outputs(f"launcher-{self._node}")
        try:
            # In a session of its own, a signal to the script's group reaches it once, through us.
            process = subprocess.Popen(
                launcher.prepare(plan),
                env={**env, variables.RELAY: str(address)} if self._redirected else env,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        finally:
            os.close(stdout)
            os.close(stderr)
        self._pass_signals_to(process)
        while process.poll() is None:
            relay.copy(_TICK)
            if not self._signals and select.select([self._desk.socket], [], [], 0)[0]:
                signal.raise_signal(signal.SIGTERM)  # the supervisor has died
        deadline = time.monotonic() + _LAST_WORDS
        while not relay.drained and time.monotonic() < deadline:
            relay.copy(_TICK)
        return process.returncode

    def _pass_signals_to(self, process: subprocess.Popen[bytes]) -> None:
        def pass_on(number: int, frame: object) -> None:
            if number != signal.SIGTERM or number not in self._signals:
                process.send_signal(number)  # a second SIGTERM would interrupt a rank that saves
            self._signals.append(number)

        for number in (signal.Signals[name] for name in _PASSED_ON):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, pass_on)


def _refusal(plan: Plan) -> Failure:
    fixes = [fix for problem in plan.errors for fix in problem.fixes]
    return Failure(
        kind="bad-plan",
        message="\n".join(problem.message for problem in plan.errors),
        advice="No rank was started. Mend it by an option or in the script, or give --no-check.",
        retry=fixes[0].changes if fixes else {},
    )


def _interruption(number: int) -> Failure:
    return Failure(
        kind="launcher-killed",
        message=f"The launcher was ended by {signal.Signals(number).name}.",
        advice="It came from the script (`timeout`, `kill`, a trap), a person or the OOM killer.",
    )
