"""The child forkserver: a fork of the forkserver that has imported one program's libraries too.

They are kept out of the forkserver itself, so that no other program gets what they change, and so
that one which fails a check costs only this process.
"""

from __future__ import annotations

import contextlib
import os
import signal
from dataclasses import dataclass
from functools import partial

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import IMPORT_TIMEOUT, Answer
from nblaunch.compat.lightning import RANK_READERS
from nblaunch.forkserver import differences, interpreter, preload
from nblaunch.forkserver.handover import QUIET, Forks, Handover, Supervise, reap_children
from nblaunch.forkserver.preload import LOADED
from nblaunch.forkserver.side_effects import ImportTrial
from nblaunch.forkserver.spares import Spare
from nblaunch.spec.variables import VISIBILITY
from nblaunch.system.channel import Channel
from nblaunch.system.processes import ProcessId

_NOT_READ_AGAIN = {*VISIBILITY, "PWD", "PYTHONPATH"}  # torch reads them later; a library may not
_TIMEOUT = IMPORT_TIMEOUT / 3  # so that the job can still start warm without it


@dataclass(frozen=True)
class Libraries:
    modules: dict[str, bool]  # in their order, each with whether it may draw from `random`
    needs: frozenset[str]  # the imports that a program must have to get them


@dataclass(frozen=True)
class Refusal:
    module: str
    effect: str


class ChildForkserver:
    """In the forkserver. The child imports in the folder and the environment of a job."""

    def __init__(self, libraries: Libraries, job: JobPayload, supervise: Supervise | None) -> None:
        self.libraries = libraries
        fork = Spare.fork(partial(_serve, libraries, job, supervise))
        self._process, self._channel = ProcessId.of(fork.pid), fork.channel
        self._channel.timeout = _TIMEOUT
        self._left, self._refusal = list(libraries.modules), list[Refusal]()

    def refusal(self, wait: bool) -> Refusal | None:
        """Why the child has ended during its imports, if it has."""
        while self._left and not self._refusal and (wait or self._channel.is_readable()):
            try:
                effect = self._channel.receive(str)
            except ConnectionError as error:
                effect = f"does not finish: {error}"
            module = self._left.pop(0)
            self._refusal += [Refusal(module, effect)] if effect else []
        return next(iter(self._refusal), None)

    def offer(self, handover: Handover, code: str, caller: int) -> Answer:
        """Once its imports are done."""
        try:
            self._channel.send((handover, code))
            self._channel.send_descriptors([caller])
            return self._channel.receive(Answer)
        except ConnectionError:
            return Answer(cold_because="the child forkserver has ended", needs_another=True)

    def end(self) -> None:
        self._process.send(signal.SIGKILL)
        self._channel.close()


def _serve(
    libraries: Libraries, job: JobPayload, supervise: Supervise | None, forkserver: Channel
) -> None:
    with contextlib.suppress(OSError):  # the forkserver has ended
        fixed = _import(libraries, job, forkserver)
        forks = Forks(supervise)
        while True:
            while not forkserver.is_readable(QUIET):
                reap_children()
                forks.fork_spare()
            handover, code = forkserver.receive(tuple[Handover, str])
            for caller in forkserver.receive_descriptors(1):
                answer = _answer(handover, code, fixed)
                if answer.taken_by:
                    forks.hand_over(handover, caller)
                os.close(caller)
                forkserver.send(answer)
    os._exit(0)


def _import(libraries: Libraries, job: JobPayload, forkserver: Channel) -> set[str]:
    """Reports on each module. Returns the variables that no later job may have other values for."""
    env = environment.for_job(job)
    with contextlib.suppress(OSError):  # it has been deleted since
        os.chdir(job.plan.cwd)
    interpreter.adopt_environment({k: v for k, v in env.items() if k != "OMP_NUM_THREADS"})
    LOADED.environ = env
    with preload.recording() as readers, contextlib.closing(ImportTrial(readers)) as trial:
        for module, may_draw in libraries.modules.items():
            forkserver.send(effect := trial.why_not(module, may_draw))
            if effect:
                os._exit(0)
    os.chdir("/")
    LOADED.variables_read |= {name for name in readers if readers[name].difference(RANK_READERS)}
    return (_NOT_READ_AGAIN & readers.keys()) | ({"PWD"} if trial.reads_cwd else set())


def _answer(handover: Handover, code: str, fixed: set[str]) -> Answer:
    assert handover.offer.payload
    env = environment.for_job(payload := handover.offer.payload)
    other = next((name for name in fixed if env.get(name) != LOADED.environ.get(name)), "")
    if reason := (
        (other and f"{other} has another value")
        or differences.why_outdated(since=handover.offer.began)
        or differences.changed_variable(env)
    ):
        return Answer(cold_because=reason, needs_another=True)
    if reason := differences.why_unfit(payload, code):
        return Answer(cold_because=reason)
    return Answer(taken_by=ProcessId.of(os.getpid()))
