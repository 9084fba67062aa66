"""A launcher as a fork.

The real launcher runs, and manages its ranks as it does subprocesses. Only its `Popen` calls are
answered with forks, so exit codes, signals, restarts and messages are the launcher's own.
"""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from nblaunch.backends.local import launcher
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import NewProcess
from nblaunch.compat import overlay, stdlib, torchrun
from nblaunch.forkserver import differences, interpreter, rehearsal
from nblaunch.forkserver.ranks import Launch, RankForks, fork_spare_ranks
from nblaunch.forkserver.spares import Spare, wait_for_start
from nblaunch.launchers import loopback
from nblaunch.launchers.invocations import ACCELERATE, recognise
from nblaunch.spec import variables
from nblaunch.spec.codec import to_json
from nblaunch.system.channel import Channel
from nblaunch.system.files import open_for_append
from nblaunch.system.inheritance import Inheritance
from nblaunch.system.process_tree import end_with_parent

_OTHER_WAY = "the launcher has started it in a way that nblaunch does not know"


class WarmLauncher(launcher.LauncherStarter):
    """In the process that will be the launcher's parent. With `nproc`, it forks them all now."""

    def __init__(self, nproc: int) -> None:
        self._spare = Spare.fork(partial(_run_launcher, nproc)) if nproc else None
        self.import_log = ""

    def start(self, payload: JobPayload, start: NewProcess, streams: Sequence[int]) -> int:
        plan = payload.plan
        launch = Launch(
            start=start,
            nproc=plan.nproc or 0,
            one_node=plan.nnodes == 1,
            may_need_more=bool(plan.restarts) or not plan.nproc or plan.nnodes != 1,
            payload=to_json(payload),
            import_log=self.import_log,
        )
        spare, self._spare = self._spare, None
        if not (spare and spare.start(launch, streams)):
            (spare := Spare.fork(partial(_run_launcher, 0))).start(launch, streams)
        return spare.pid

    def start_job(self, payload: JobPayload, env: Mapping[str, str], log: Path) -> tuple[int, str]:
        plan = payload.plan
        reason = differences.why_outdated_since_check()
        if reason or not os.access(plan.cwd, os.X_OK):
            self._discard()
            return super().start_job(payload, env, log)[0], reason or f"{plan.cwd} is gone"
        start = NewProcess(launcher.prepare(plan), dict(env), Inheritance.current(plan.cwd))
        with open(os.devnull, "rb") as nothing, open(open_for_append(log), "ab") as output:
            return self.start(payload, start, [nothing.fileno(), *[output.fileno()] * 2]), ""

    def on_queued(self) -> None:
        """Any number of jobs may wait, so each keeps no more than its supervisor."""
        self._discard()

    def _discard(self) -> None:
        if self._spare:
            self._spare.discard()
            os.waitpid(self._spare.pid, 0)
            self._spare = None


def _run_launcher(nproc: int, parent: Channel) -> None:
    end_with_parent()
    spares = fork_spare_ranks(nproc)
    if nproc:
        rehearsal.in_launcher()
    launch, streams = wait_for_start(parent, Launch)
    stdlib.replace_popen(RankForks(spares, launch).start)
    env = {**launch.start.env, variables.COLD_BECAUSE: _OTHER_WAY}
    interpreter.adopt(replace(launch.start, env=env), streams)
    torchrun.shorten_rendezvous(launch.one_node)
    os._exit(_run_module(launch.start.command))


def _run_module(command: list[str]) -> int:
    """Runs the launcher's `main`, and returns the exit code. A real shutdown would take long."""
    if call := recognise(command):  # `accelerate launch` skips the imports of its other commands
        module, arguments = call.launcher.parser or call.launcher.module, list(call.rest)
    else:
        module, arguments = loopback.__name__, command[3:]
    if variables.SHUTDOWN_TIMEOUT in os.environ:
        torchrun.honor_shutdown_timeout()
    if ACCELERATE.module in (module, arguments[0]):
        overlay.install()  # it reads the user's YAML
    main = import_module(module)
    sys.argv = [str(main.__file__), *arguments]
    try:
        main.main()
    except SystemExit as exit_:
        if not isinstance(exit_.code, int | None):
            print(exit_.code, file=sys.stderr)
        return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
    except BaseException:
        with contextlib.suppress(OSError):
            sys.excepthook(*sys.exc_info())
        return 1
    return 0
