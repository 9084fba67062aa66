"""Copies a redirected launcher's output both to the job's logs and to the script's file or pipe."""

import os
import selectors
import socket
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends.shell.output import LONGEST_LINE, checksums, split_unfinished
from nblaunch.backends.shell.protocol import ExpectEchoes
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.system.channel import Channel
from nblaunch.system.files import open_for_append, write_all
from nblaunch.system.log import log_failure


@dataclass
class _Pipe:
    log: int
    stream: int  # 1 or 2: which stream of this process gets a copy, if it is redirected
    unfinished: bytes = b""


class Relay:
    """A rank connects to `address`, sends its number, and receives its stdout and stderr."""

    def __init__(
        self, run: RunFolder, script_output: tuple[int, int], address: Path, supervisor: Channel
    ) -> None:
        self._run, self._supervisor = run, supervisor
        plain = (script_output, _identity(os.devnull))
        self.redirected = [stream for stream in (1, 2) if _identity(stream) not in plain]
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX, backlog=1024)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def outputs(self, log: str) -> list[int]:
        """New descriptors to be the stdout and stderr of the process whose log this is."""
        first = self._output(log, 1)
        return [first, os.dup(first) if os.path.sameopenfile(1, 2) else self._output(log, 2)]

    def copy(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.data:
                self._copy(key.fd, key.data)
            else:
                self._accept()

    @property
    def drained(self) -> bool:
        return len(self._selector.get_map()) == 1

    def _output(self, name: str, stream: int) -> int:
        """If one stream comes through here, so must the other, or it would overtake the first."""
        log = open_for_append(self._run.log(name))
        if not self.redirected:
            return log
        reader, writer = os.pipe()
        self._selector.register(reader, selectors.EVENT_READ, _Pipe(log, stream))
        return writer

    def _accept(self) -> None:
        with Channel(self._listener.accept()[0]) as rank, log_failure("connect a rank's output"):
            outputs = self.outputs(f"rank-{rank.receive(int)}")
            try:
                rank.send_descriptors(outputs)
            finally:
                for descriptor in outputs:
                    os.close(descriptor)

    def _copy(self, reader: int, pipe: _Pipe) -> None:
        """Only complete lines are passed on, so that ranks' lines do not mix, and echoes match."""
        if data := os.read(reader, LONGEST_LINE):
            try:
                write_all(pipe.log, data)
            except OSError as error:
                record_loss(self._run, "logs", error.errno)
            lines, pipe.unfinished = split_unfinished(pipe.unfinished + data)
        else:
            self._selector.unregister(reader)
            os.close(reader)
            os.close(pipe.log)
            lines = pipe.unfinished and pipe.unfinished + b"\n"
        if lines and pipe.stream in self.redirected:
            with log_failure("pass output on to the script"):  # as after `| head`
                self._supervisor.call(ExpectEchoes(checksums(lines)))
                while lines:
                    lines = lines[os.write(pipe.stream, lines) :]


def _identity(file: int | str) -> tuple[int, int]:
    stat = os.stat(file)
    return stat.st_dev, stat.st_ino
