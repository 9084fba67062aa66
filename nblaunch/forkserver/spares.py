"""Forks that wait until they are needed. Most are made before the job that will use them."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from nblaunch.forkserver import preload
from nblaunch.system.channel import Channel
from nblaunch.system.inheritance import reset_signals
from nblaunch.system.process_tree import adopting

T = TypeVar("T")
Role = Callable[[Channel], None]  # what a fork does, given the channel to its parent

_MOST_DESCRIPTORS = 253  # that Linux passes in one message


class _Become(BaseException):
    """Unwinds a fork's stack up to `run`, which then calls `role` with nothing below it."""

    def __init__(self, role: Role, descriptor: int) -> None:
        self.role = partial(_begin, role, descriptor)


def run(role: Callable[[], None]) -> None:
    """The bottom of every stack that forks a spare."""
    while True:
        try:
            return role()
        except _Become as fork:
            role = fork.role


class Spare:
    """A child in a session of its own. It ends if its channel is closed before it is started."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self.channel = pid, channel

    @staticmethod
    def fork(role: Role) -> Spare:
        """Only for a process with one thread."""
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            raise _Become(role, theirs.detach())
        theirs.close()
        return Spare(pid, Channel(ours))

    def start(self, message: object, descriptors: Sequence[int]) -> bool:
        """Returns False if it has been killed."""
        with self.channel, contextlib.suppress(ConnectionError):
            self.channel.send(message)
            self.channel.send_descriptors(descriptors)
            return True
        return False

    def discard(self) -> None:
        self.channel.close()


def wait_for_start(parent: Channel, kind: type[T]) -> tuple[T, list[int]]:
    """In a spare: the message and the descriptors of `Spare.start`."""
    with parent, contextlib.suppress(ConnectionError):
        message = parent.receive(kind)
        if descriptors := parent.receive_descriptors(_MOST_DESCRIPTORS):
            return message, descriptors
    os._exit(0)


class SpareSource:
    """Forks spares for a process that will have threads, and so can no longer do that itself."""

    def __init__(self, role: Role) -> None:
        self._channel = Spare.fork(partial(_fork_orphans, role)).channel

    def fork(self, count: int) -> list[Spare]:
        """They are orphans that this process adopts, so it can wait for them as for any child."""
        pairs = [socket.socketpair() for _ in range(min(count, _MOST_DESCRIPTORS))]
        with adopting():
            self._channel.send_descriptors([theirs.fileno() for _, theirs in pairs])
            pids = self._channel.receive(list[int])
            self._channel.receive(bool)  # their parent has ended
        for _, theirs in pairs:
            theirs.close()
        return [Spare(pid, Channel(ours)) for pid, (ours, _) in zip(pids, pairs, strict=True)]


def _fork_orphans(role: Role, parent: Channel) -> None:
    with contextlib.suppress(OSError):
        while descriptors := parent.receive_descriptors(_MOST_DESCRIPTORS):
            if not (child := os.fork()):
                parent.send([_fork_with(role, descriptor) for descriptor in descriptors])
                break
            for descriptor in descriptors:
                os.close(descriptor)
            if os.waitpid(child, 0)[1]:
                break
            parent.send(True)
    os._exit(0)


def _fork_with(role: Role, descriptor: int) -> int:
    if pid := os.fork():
        return pid
    raise _Become(role, descriptor)


def _begin(role: Role, descriptor: int) -> None:
    os.setsid()
    reset_signals()
    gc.freeze()  # or the parent's garbage would later close descriptors that are in use again
    for other in preload.open_descriptors() - preload.LOADED.descriptors - {0, 1, 2, descriptor}:
        os.close(other)  # the parent's locks and channels must end with the parent
    role(Channel(socket.socket(fileno=descriptor)))
