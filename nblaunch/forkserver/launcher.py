"""A launcher and its ranks as forks.

The real launcher runs, and manages its ranks as it does subprocesses. Only its `Popen` calls are
answered with forks, so exit codes, signals, restarts and messages are the launcher's own.
"""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from nblaunch.backends.local import launcher
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import NewProcess
from nblaunch.compat import overlay, stdlib, torchrun
from nblaunch.forkserver import differences, import_log, interpreter, rehearsal, user_code
from nblaunch.forkserver.spares import Spare, SpareSource, wait_for_start
from nblaunch.launchers import loopback
from nblaunch.launchers.invocations import ACCELERATE, recognise
from nblaunch.spec import variables
from nblaunch.spec.codec import from_json, to_json
from nblaunch.system.channel import Channel
from nblaunch.system.files import open_for_append
from nblaunch.system.inheritance import Inheritance
from nblaunch.system.process_tree import end_with_parent

_OTHER_WAY = "the launcher has started it in a way that nblaunch does not know"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What a spare launcher is sent."""

    start: NewProcess
    nproc: int
    one_node: bool
    may_need_more: bool  # of ranks, as after a restart
    payload: str  # as JSON, since only a restart reads it
    import_log: str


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


class _Ranks:
    """In the launcher: answers its `Popen` calls for ranks."""

    def __init__(self, spares: list[Spare], launch: Launch) -> None:
        """Call it while there is one thread, and before the launcher has changed this process."""
        spares += [Spare.fork(_run_rank) for _ in range(launch.nproc - len(spares))]
        while len(spares) > launch.nproc:
            spares.pop().discard()
        self._spares, self._launch, self._import_log = spares, launch, launch.import_log
        self._source = SpareSource(_run_rank) if launch.may_need_more else None

    def start(self, command: list[str], env: dict[str, str], streams: Sequence[int]) -> int | None:
        """None has a new interpreter started. It is told why, by a change to `env`."""
        if env.keys().isdisjoint(variables.MARKS_A_RANK):
            return None
        env.pop(variables.COLD_BECAUSE, None)
        try:
            if not (reason := self._why_cold(command, env)):
                return self._start(NewProcess(command, env, Inheritance.current()), streams)
        except OSError as error:
            reason = f"no fork could be started: {error}"
        env[variables.COLD_BECAUSE] = reason
        return None

    def _why_cold(self, command: list[str], env: dict[str, str]) -> str:
        words = [word for word in command[1:3] if word != "-u"]
        if command[0] != sys.executable or (words[0].startswith("-") and words[0] != "-m"):
            return f"the launcher runs {' '.join(command[:2])}"
        if reason := differences.why_unfit_for_rank(env):
            return reason
        if self._spares:
            return ""
        if not self._source:
            return "the launcher has started more ranks than were planned"
        payload = from_json(JobPayload, self._launch.payload)
        return differences.why_outdated_since_check() or differences.why_unfit(
            payload, user_code.read(payload).text
        )

    def _start(self, start: NewProcess, streams: Sequence[int]) -> int:
        if self._source and not self._spares:
            self._spares = self._source.fork(int(start.env.get("LOCAL_WORLD_SIZE", 1)))
        log, self._import_log = self._import_log, ""  # one rank's imports are enough
        if not (spare := self._spares.pop(0)).start((start, log), streams):
            raise ChildProcessError("it was killed")
        return spare.pid


def _run_launcher(nproc: int, parent: Channel) -> None:
    end_with_parent()
    spares = [Spare.fork(_run_spare_rank) for _ in range(nproc)]
    if nproc:
        rehearsal.in_launcher()
    launch, streams = wait_for_start(parent, Launch)
    stdlib.replace_popen(_Ranks(spares, launch).start)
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


def _run_spare_rank(parent: Channel) -> None:
    rehearsal.in_rank()
    _run_rank(parent)


def _run_rank(parent: Channel) -> None:
    interpreter.reseed()
    (start, log), streams = wait_for_start(parent, tuple[NewProcess, str])
    if log:
        import_log.record(Path(log))
    interpreter.run_as_new(start, streams)
