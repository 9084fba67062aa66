"""The forkserver's loop: import what jobs ask for, check each job, and hand it to a fork."""

import contextlib
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm.offers import Answer, Offer
from nblaunch.errors import LaunchError
from nblaunch.forkserver import differences, preload, rehearsal, spares, user_code
from nblaunch.forkserver.handover import QUIET, Forks, Handover, Supervise, reap_children
from nblaunch.forkserver.learning import LearnedLibraries
from nblaunch.forkserver.ranks import Launch
from nblaunch.spec.variables import WARM_IDLE, seconds
from nblaunch.system.channel import Channel
from nblaunch.system.files import stat_of

_CHECK_EVERY = 1.0
_OFFER_TIMEOUT = 10.0


def main(supervise: Supervise | None = None) -> None:
    """The arguments are the descriptor of a socket that listens, and its path."""
    spares.run(partial(_serve, int(sys.argv[1]), Path(sys.argv[2]), supervise))


def _serve(descriptor: int, path: Path, supervise: Supervise | None) -> NoReturn:
    """Exits when idle, or when the socket's name is deleted or given to another forkserver."""
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    server = _Server(path, Forks(supervise))
    rehearsal.in_forkserver([Handover, Launch])
    server.load(["torch"])
    last_use, pause = time.monotonic(), 0.01
    while time.monotonic() - last_use < seconds(os.environ, WARM_IDLE):
        reap_children()
        listener.settimeout(pause)
        try:
            channel = Channel(listener.accept()[0], timeout=_OFFER_TIMEOUT)
        except TimeoutError:
            if not server.has_socket():
                break
            with contextlib.suppress(OSError):  # a launch then forks for itself
                server.prepare()
            pause = _CHECK_EVERY
            continue
        with channel, contextlib.suppress(ConnectionError):
            try:
                server.answer(channel.receive(Offer), channel)
            except (OSError, ValueError, TypeError, LaunchError) as error:
                channel.send(Answer(cold_because=f"the forkserver has failed: {error}"))
        last_use, pause = time.monotonic(), QUIET
    server.retire()
    os._exit(0)


class _Server:
    def __init__(self, path: Path, forks: Forks) -> None:
        self._path, self._inode, self._forks = path, stat_of(path).st_ino, forks
        self._learned = LearnedLibraries(path.with_name(f"imports-{os.getpid()}"), forks.supervise)

    def has_socket(self) -> bool:
        return 0 != self._inode == stat_of(self._path).st_ino

    def retire(self) -> None:
        if self.has_socket():
            self._path.unlink(missing_ok=True)
        self._learned.close()

    def load(self, libraries: list[str]) -> None:
        if preload.load(libraries):
            self._forks.discard_spare()

    def prepare(self) -> None:
        """Between launches."""
        if not preload.LOADED.unusable_because:
            self._forks.fork_spare()
            self._learned.update()

    def answer(self, offer: Offer, caller: Channel) -> None:
        if not (payload := offer.payload):
            if not offer.environ:
                differences.why_outdated(since=offer.began)
            elif not differences.changed_variable(environment.inherited(offer.environ)):
                self.load(list(offer.libraries))
        elif reason := differences.why_outdated(since=offer.began):
            self.retire()
            caller.send(Answer(cold_because=reason, needs_another=True))
        elif offer.wanted == "supervisor":
            self._forks.hand_over(self._handover(offer), caller.fileno())
        elif refusal := self._start_or_refuse(offer, payload, caller):
            caller.send(refusal)

    def _start_or_refuse(self, offer: Offer, payload: JobPayload, caller: Channel) -> Answer | None:
        env = environment.for_job(payload)
        if not (reason := differences.changed_variable(env)):
            code = user_code.read(payload)
            self.load([*code.libraries, payload.plan.engine])
            reason = differences.changed_variable(env)  # those libraries may read more
        if reason:
            return Answer(cold_because=reason, needs_another=True)
        with contextlib.suppress(FileNotFoundError):  # it has just been retired
            os.utime(self._path)  # the one that was used longest ago is the first to be
        if reason := differences.why_unfit(payload, code.text):
            return Answer(cold_because=reason)
        if caller.is_readable():  # it has given up while the libraries were imported
            return None
        if handover := self._learned.hand_over(self._handover(offer), code, caller.fileno()):
            self._forks.hand_over(handover, caller.fileno())
        return None

    def _handover(self, offer: Offer) -> Handover:
        return Handover(offer=offer, checked=preload.LOADED.checked)
