"""Gives a job to a fork of the forkserver, and keeps a spare fork ready for the next one."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import Answer, Offer
from nblaunch.forkserver import interpreter, rehearsal, subreaper
from nblaunch.forkserver.launcher import WarmLauncher
from nblaunch.forkserver.preload import LOADED
from nblaunch.forkserver.spares import Spare, wait_for_start
from nblaunch.system.channel import Channel
from nblaunch.system.files import open_for_append
from nblaunch.system.log import logger, start_logging
from nblaunch.system.processes import ProcessId

Supervise = Callable[[JobPayload, WarmLauncher], None]

QUIET = 0.5  # seconds after a launch for which the cores are left to the job
_FIRST_RANKS, _MOST_RANKS = 2, 16  # that are kept spare


@dataclass(frozen=True, kw_only=True)
class Handover:
    offer: Offer
    checked: float  # when the packages were last found unchanged
    import_log: str = ""
    remarks: tuple[str, ...] = ()  # for supervisor.log


class Forks:
    """`supervise` is None in a Python that starts launchers only."""

    def __init__(self, supervise: Supervise | None) -> None:
        self.supervise = supervise
        self._spare: Spare | None = None
        self._nproc = _FIRST_RANKS

    def fork_spare(self) -> None:
        """With a launcher below it, and as many ranks as the last job had."""
        self._spare = self._spare or self._fork(self._nproc)

    def discard_spare(self) -> None:
        if self._spare:
            self._spare.discard()
            self._spare = None

    def hand_over(self, handover: Handover, caller: int) -> None:
        """The fork answers the caller, whose connection is the descriptor `caller`."""
        spare, payload = None, handover.offer.payload
        if payload and handover.offer.wanted != "supervisor":
            spare, self._spare = self._spare, None
            self._nproc = min(payload.plan.nproc or 1, _MOST_RANKS)
        if not (spare and spare.start(handover, [caller])):
            self._fork(0).start(handover, [caller])

    def _fork(self, nproc: int) -> Spare:
        return Spare.fork(partial(_take_job, self.supervise, nproc))


def reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _take_job(supervise: Supervise | None, nproc: int, forkserver: Channel) -> None:
    launcher = WarmLauncher(nproc)
    start_logging()
    if nproc:
        rehearsal.in_supervisor()
    handover, (descriptor,) = wait_for_start(forkserver, Handover)
    LOADED.checked, launcher.import_log = handover.checked, handover.import_log
    caller, payload = Channel(socket.socket(fileno=descriptor)), handover.offer.payload
    assert payload
    try:
        caller.send(Answer(taken_by=ProcessId.of(os.getpid())))
    except ConnectionError:  # it has given up
        os._exit(0)
    if handover.offer.wanted == "launcher":
        _start_log(payload, handover)
        with contextlib.suppress(ConnectionError):
            subreaper.serve(caller, payload, launcher)
    elif supervise and caller.receive_descriptors(1):  # the job's lock, which stays open
        caller.close()
        _start_log(payload, handover)
        interpreter.adopt_environment(environment.inherited(payload.environ))
        supervise(payload, launcher)
    os._exit(0)  # a normal shutdown of torch would only keep the lock for longer


def _start_log(payload: JobPayload, handover: Handover) -> None:
    log = open_for_append(payload.run.supervisor_log)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    for remark in handover.remarks:
        logger.info(remark)
