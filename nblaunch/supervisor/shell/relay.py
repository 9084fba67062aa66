"""Gives a redirected launcher's output both to the job's logs and to the script's file or pipe."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
from dataclasses import dataclass
from pathlib import Path

from nblaunch.store.files import open_for_append
from nblaunch.store.folder import RunFolder
from nblaunch.supervisor.shell.output import LONGEST_LINE, keys_of, split_unfinished
from nblaunch.supervisor.shell.wire import Wire


@dataclass
class _Pipe:
    log: int
    stream: int  # the call's own, which gets a copy
    rest: bytes = b""


class Relay:
    """`streams` are those of 1 and 2 that the script has redirected. A rank asks at `address`."""

    def __init__(self, run: RunFolder, streams: list[int], address: Path, desk: Wire) -> None:
        self._run, self._streams, self._desk = run, streams, desk
        self._together = len(streams) == 2 and os.path.sameopenfile(1, 2)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(address))
        self._listener.listen(1024)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def outputs(self, stream: str) -> list[int]:
        """New descriptors to be the stdout and stderr of the process whose log this is."""
        first = self._output(stream, 1)
        return [first, os.dup(first) if self._together else self._output(stream, 2)]

    def copy(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.data:
                self._copy(key.fd, key.data)
            else:
                self._admit()

    @property
    def drained(self) -> bool:
        return len(self._selector.get_map()) == 1

    def _output(self, stream: str, number: int) -> int:
        log = open_for_append(self._run.log(stream))
        if number not in self._streams:
            return log
        reader, writer = os.pipe()
        self._selector.register(reader, selectors.EVENT_READ, _Pipe(log, number))
        return writer

    def _admit(self) -> None:
        with self._listener.accept()[0] as rank:
            outputs = self.outputs(f"rank-{int(rank.recv(32) or 0)}")
            with contextlib.suppress(OSError):
                socket.send_fds(rank, [b"."], outputs)
        for descriptor in outputs:
            os.close(descriptor)

    def _copy(self, reader: int, pipe: _Pipe) -> None:
        """Only whole lines go on, so that the ranks' do not mingle, and an echo can be known."""
        if data := os.read(reader, LONGEST_LINE):
            with contextlib.suppress(OSError):
                os.write(pipe.log, data)
            lines, pipe.rest = split_unfinished(pipe.rest + data)
        else:
            self._selector.unregister(reader)
            os.close(reader)
            os.close(pipe.log)
            lines = pipe.rest and pipe.rest + b"\n"
        with contextlib.suppress(OSError):  # as after `| head`: the training is worth more
            if lines:
                self._desk.ask("echo", keys=keys_of(lines))
            while lines:
                lines = lines[os.write(pipe.stream, lines) :]


def redirected(log: list[int]) -> list[int]:
    """The streams of this process that do not lead straight to the script's log, or nowhere."""
    nothing = os.stat(os.devnull)
    plain = (log, [nothing.st_dev, nothing.st_ino])
    stats = {number: os.fstat(number) for number in (1, 2)}
    return [number for number, stat in stats.items() if [stat.st_dev, stat.st_ino] not in plain]
