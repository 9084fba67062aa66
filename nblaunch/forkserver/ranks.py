"""In a warm launcher: gives it forks for its ranks, in every attempt."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import NewProcess
from nblaunch.forkserver import differences, import_log, interpreter, rehearsal, user_code
from nblaunch.forkserver.spares import Spare, SpareSource, wait_for_start
from nblaunch.spec import variables
from nblaunch.spec.codec import from_json
from nblaunch.system.channel import Channel
from nblaunch.system.inheritance import Inheritance


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What a spare launcher is sent."""

    start: NewProcess
    nproc: int
    one_node: bool
    may_need_more: bool  # of ranks, as after a restart
    payload: str  # as JSON, since only a restart reads it
    import_log: str


class RankForks:
    """Answers the launcher's `Popen` calls for ranks."""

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


def fork_spare_ranks(count: int) -> list[Spare]:
    return [Spare.fork(_run_spare_rank) for _ in range(count)]


def _run_spare_rank(parent: Channel) -> None:
    rehearsal.in_rank()
    _run_rank(parent)


def _run_rank(parent: Channel) -> None:
    interpreter.reseed()
    (start, log), streams = wait_for_start(parent, tuple[NewProcess, str])
    if log:
        import_log.record(Path(log))
    interpreter.run_as_new(start, streams)
