"""`--hang-timeout`: records a job that makes no progress, and restarts its ranks or fails it."""

import time
from collections.abc import Callable, Iterator

from nblaunch.backends.payload import JobPayload
from nblaunch.diagnosis.collectives import explain_hang
from nblaunch.diagnosis.hangs import hang_failure, restart_note
from nblaunch.errors import Failure
from nblaunch.spec import variables
from nblaunch.spec.plan import Plan
from nblaunch.spec.rank_config import RankConfig
from nblaunch.store.events import RankProcess
from nblaunch.store.hangs import Hang, record_hang, recorded_hangs
from nblaunch.store.requests import END, KILL, KillRequest, received_stacks, request_stacks
from nblaunch.supervisor.observer import Observer
from nblaunch.system.files import size_of
from nblaunch.system.log import log_failure, logger

_START_UP = 30.0  # seconds of silence that ranks always have before their first progress
_LATE_OUTPUT = 0.5  # for output that a host has sent together with its stacks
_NODE_MARGIN = 30.0  # so that a host which is out of reach is reported as lost, not as a hang


class HangTimeout:
    def __init__(self, payload: JobPayload, observer: Observer, mask: Callable[[str], str]) -> None:
        self._payload, self._run, self._mask = payload, payload.run, mask
        self._observer, self._activity = observer, observer.activity
        self._timeout = payload.spec.options.hang_timeout
        self._hangs = recorded_hangs(self._run) if self._timeout else []  # of an earlier supervisor
        self._request: str | None = None
        self._stacks: dict[int, str] | None = None
        self._due = 0.0  # the silence at which the wait for the nodes ends
        self._is_starting = False  # the launcher or the ranks may still be importing
        self._off_because = ""
        debugged = payload.spec.options.debug_rank, RankConfig.from_env(payload.plan.env).debug_rank
        if self._timeout and debugged != (None, None):
            self._turn_off("a rank in a debugger makes no progress")

    def check(self) -> Failure | None:
        """A failure if the job has to be stopped."""
        silence = self._activity.silence
        if not self._timeout or silence < self._timeout:
            self._request, self._is_starting = None, False
            return None
        ranks = self._observer.events.latest()
        timeout = max(self._timeout, _START_UP) if self._is_starting else self._timeout
        if silence < timeout or (stacks := self._confirm(ranks)) is None:
            return None
        if timeout < _START_UP and not (stacks and self._have_begun(ranks)):
            self._request, self._is_starting = None, True
            return None
        launch, attempt = (ranks[0].launch, ranks[0].attempt) if ranks else (0, 0)
        if (launch, attempt) in [(hang.launch, hang.attempt) for hang in self._hangs]:
            return self.failure()  # the launcher has neither restarted them nor ended
        diagnosis = explain_hang(stacks) if stacks else "No rank was running, or none answered."
        hang = Hang(
            time=time.time(),
            launch=launch,
            attempt=attempt,
            step=self._observer.summary.step,
            seconds=timeout,
            diagnosis=self._mask(diagnosis),
            stacks={rank: self._mask(stack) for rank, stack in stacks.items()},
        )
        logger.info("The job has made no progress for %g s.", timeout)
        with log_failure("record the hang"):
            record_hang(self._run, len(self._hangs), hang)
        self._hangs.append(hang)
        self._activity.reset()
        self._request, self._is_starting = None, False
        if self._can_restart(ranks, hang):
            with log_failure("ask the nodes to kill their ranks"):
                KILL.write(self._run, KillRequest(launch, attempt))
                return None
        return hang_failure(hang)

    def failure(self) -> Failure | None:
        """For a job that has failed: the hang, if its ranks were killed and never restarted."""
        final = (hang for hang in self._hangs if not hang.was_restarted(self._observer.events))
        return next(map(hang_failure, final), None)

    def restarts(self) -> list[str]:
        """A note for each hang after which the ranks have started again."""
        events = self._observer.events
        return [restart_note(hang) for hang in self._hangs if hang.was_restarted(events)]

    def notes(self) -> Iterator[str]:
        yield self._off_because
        yield from self.restarts()

    def _turn_off(self, reason: str) -> None:
        self._timeout, self._off_because = None, f"--hang-timeout is off, since {reason}."

    def _have_begun(self, ranks: list[RankProcess]) -> bool:
        """Whether these ranks have made any progress."""
        run, attempts = self._run, {(rank.launch, rank.attempt) for rank in ranks}
        return any(file[1:3] in attempts for file in run.hook_files()) or any(
            size_of(run.log(f"rank-{rank.rank}")) > rank.log_offset
            or size_of(run.metrics(rank.rank)) > rank.metrics_offset
            for rank in ranks
        )

    def _confirm(self, ranks: list[RankProcess]) -> dict[int, str] | None:
        """The stacks, once the nodes have answered and there is still no progress.

        An answer shows that a node is in reach, and so that its output would have arrived.
        """
        run, activity = self._run, self._activity
        nodes = [node for node in run.nodes().values() if node.exit_code is None]
        options = self._payload.spec.options
        is_by_hand = self._plan().nnodes != 1 and not (options.hosts or options.slurm)
        if is_by_hand and ranks and ranks[0].rank:
            self._turn_off("only the job that has rank 0 sees the steps")
        elif not nodes or END.is_made(run):  # the ranks have ended, or save, or wait for the end
            activity.reset()
        elif not activity.read():
            if self._request is None:
                environ = self._payload.job_environ if options.hosts else {}
                patience = variables.seconds(environ, variables.HOST_TIMEOUT)
                self._due, self._stacks = activity.silence + patience + _NODE_MARGIN, None
                self._request = ""
                with log_failure("ask for the ranks' stacks"):
                    self._request = request_stacks(run)
            if self._stacks is None:
                self._stacks = received_stacks(run, self._request) if self._request else {}
                if self._stacks is not None:
                    self._due = activity.silence + _LATE_OUTPUT
            if activity.silence >= self._due:
                answered = (node for node in nodes if "" < self._request <= node.stacks_request)
                return dict(sorted(item for node in answered for item in node.stacks.items()))
        return None

    def _can_restart(self, ranks: list[RankProcess], hang: Hang) -> bool:
        """A launcher restarts only if one of its own ranks fails, so each node must have one."""
        # Each Slurm allocation has restarts of its own, which only its launcher counts.
        used = 0 if self._payload.spec.options.requeue else hang.attempt
        living = {rank.node for rank in ranks if rank.rank in hang.stacks}
        return used < self._plan().restarts and living == self._run.nodes().keys()

    def _plan(self) -> Plan:
        return self._run.launched_plan() or self._payload.plan
