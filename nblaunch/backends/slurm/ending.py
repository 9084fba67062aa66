"""On a node: passes on Slurm's signals, has the ranks save before the end, and requeues the job."""

import math
import os
import signal
import threading

from nblaunch.backends.local.node import NodeDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.slurm import allocations
from nblaunch.backends.slurm.allocations import ABORT, SlurmAllocation
from nblaunch.backends.slurm.commands import AllocationClock, SlurmClient
from nblaunch.backends.slurm.signals import TERMINATING, descendants, has_handler
from nblaunch.errors import LaunchError
from nblaunch.launchers import slurm
from nblaunch.store.announcing import announce_end, can_save, last_save
from nblaunch.store.events import RankEvents
from nblaunch.store.requests import STOP_EVERY
from nblaunch.system.log import log_failure, logger
from nblaunch.system.polling import Poller
from nblaunch.system.termination import Termination

_TIME_TO_SAVE = 120.0  # seconds before Slurm's time limit, unless that is over a quarter of it
_EARLY_SIGNAL = 60.0  # by how much Slurm may send `--signal` too soon
_RETRY_AFTER = 10.0


class AllocationEnd:
    """Every node ends its own ranks. Node 0 also asks Slurm why, and says when all have saved."""

    def __init__(self, payload: JobPayload, allocation: SlurmAllocation, node: int) -> None:
        self._run, self._options = payload.run, payload.spec.options
        self._allocation, self._node = allocation, node
        self._slurm, self._job = SlurmClient(dict(os.environ)), os.environ["SLURM_JOB_ID"]
        self._ranks = RankEvents(self._run)
        self._for_abort = Poller(STOP_EVERY)
        self._notes: list[str] = []
        self._signalled = False
        self._cause = ""  # one of Slurm's states
        self._concluded = False
        self._lock, self._ask_again = threading.Lock(), threading.Event()
        self.terminated = False  # Slurm has sent SIGTERM, and will send SIGKILL in its own time
        self.interrupted = False  # the ranks were ended for that, or after they had saved
        if node == 0:
            threading.Thread(target=self._watch, daemon=True).start()

    def on_signal(self, number: signal.Signals) -> None:
        logger.info("Node %s received %s from Slurm.", self._node, number.name)
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._suspend_or_resume(number)
            return
        if number in TERMINATING:
            self.terminated = True
        else:
            self._pass_on(number)
        self._signalled = True
        self._ask_again.set()

    def on_poll(self, driver: NodeDriver) -> None:
        while self._notes:
            driver.note(self._notes.pop(0))
        if (self.terminated or self._cause) and not driver.stopping:
            ranks = self._ranks.refresh()
            is_current = any(p.attempt >= self._allocation.first_attempt for p in ranks.latest())
            if is_current and can_save(ranks):
                self._save_and_abort()
            elif self.terminated:
                self.interrupted, driver.termination = True, Termination(grace=math.inf)
                driver.stop()
        if self._for_abort.is_due() and allocations.is_aborted(self._run):
            driver.stop()

    def conclude(self, node_is_lost: bool) -> None:
        """Once the nodes have ended without success: record why, and requeue if that is due."""
        if node_is_lost:
            self._conclude("NODE_FAIL")
        elif self._node == 0 and (self._signalled or self.interrupted):
            self._ask()
            self._conclude(self._cause or ("CANCELLED" if last_save(self._ranks) else ""))

    def _save_and_abort(self) -> None:
        if self._node == 0:
            with log_failure("announce the job's end"):
                announce_end(self._run)
                if last_save(self._ranks):
                    self.interrupted = True
                    ABORT.write(self._run, "")

    def _pass_on(self, number: signal.Signals) -> None:
        """Only to a process with a handler, since the signal would kill any other."""
        ranks = (p for p in RankEvents(self._run).refresh().latest() if p.node == self._node)
        processes = descendants()
        targets = [rank.id for rank in ranks if rank.id in processes] or processes
        if not [
            target for target in targets if has_handler(target, number) and target.send(number)
        ]:
            self._notes.append(f"Slurm sent {number.name}, for which the program has no handler.")

    def _suspend_or_resume(self, number: signal.Signals) -> None:
        for process in descendants():
            process.send(signal.SIGSTOP if number == signal.SIGTSTP else signal.SIGCONT)
        if self._node == 0:
            with self._run.slurm_log.open("a") as log:  # the supervisor then asks Slurm
                log.write(f"nblaunch: received {number.name}\n")

    def _watch(self) -> None:
        """Asks Slurm at the start, at each signal, and when the time limit should be near."""
        while True:
            self._ask_again.clear()
            if not (clock := self._ask()):
                self._ask_again.wait(_RETRY_AFTER)
            elif clock.state != "RUNNING" and self.terminated:
                # SIGKILL may come before the ranks have ended, and then no one could requeue.
                self._conclude(self._cause, check_progress=False)
                return
            else:
                wait = clock.seconds_left - self._time_to_save(clock)
                self._ask_again.wait(None if self._cause or wait == math.inf else max(1.0, wait))

    def _ask(self) -> AllocationClock | None:
        if clock := self._slurm.clock(self._job):
            self._cause = self._cause_in(clock)
        return clock

    def _cause_in(self, clock: AllocationClock) -> str:
        reported = slurm.state_in_output(allocations.slurm_output(self._run), "JOB")
        if clock.restarts > self._allocation.restarts:
            return reported if reported in ("PREEMPTED", "NODE_FAIL") else slurm.REQUEUED
        if clock.was_preempted and reported != "CANCELLED":
            return "PREEMPTED"
        soon = clock.seconds_left <= self._time_to_save(clock) + _EARLY_SIGNAL * self._signalled
        timed_out = clock.reason == "TimeLimit" or (soon and clock.state == "RUNNING")
        return "TIMEOUT" if timed_out else ""

    def _time_to_save(self, clock: AllocationClock) -> float:
        asked = slurm.read_request(self._options.sbatch).signal_time
        return min(_TIME_TO_SAVE, clock.time_limit / 4) if asked is None else asked

    def _conclude(self, cause: str, check_progress: bool = True) -> None:
        with self._lock, log_failure("record the end of the allocation"):
            if self._concluded or not cause or allocations.is_stopped(self._run):
                return
            self._concluded = True
            requeues = self._options.requeue and cause in slurm.REQUEUED_AFTER
            gave_up = requeues and check_progress
            gave_up = gave_up and allocations.makes_no_progress(self._run, self._options)
            allocations.update_allocation(self._run, end=cause, gave_up=gave_up)
            if requeues and not gave_up:
                self._requeue()

    def _requeue(self) -> None:
        try:
            clock = self._slurm.clock(self._job)
            if not clock or clock.restarts == self._allocation.restarts:  # or Slurm has done it
                self._slurm.requeue(self._job)
        except LaunchError as error:
            allocations.update_allocation(self._run, requeue_error=str(error))
