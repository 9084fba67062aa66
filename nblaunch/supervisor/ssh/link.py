"""One ssh connection to a host, over which we call the methods of its `Visit`."""

from __future__ import annotations

import contextlib
import inspect
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from nblaunch.engines import ssh
from nblaunch.errors import LaunchError
from nblaunch.supervisor.ssh import arrival
from nblaunch.supervisor.ssh.wire import Wire

_LOGIN_PATIENCE, _FAREWELL = 60.0, 10.0
_MOST_CHATTER = 1 << 16  # what a login script may print before Python starts


class Link:
    """A broken connection raises ConnectionError; what the host refuses, LaunchError."""

    def __init__(
        self, host: str, pythons: Sequence[str], environ: Mapping[str, str], folder: str, size: int
    ) -> None:
        self._pythons = pythons
        self._program = f"{inspect.getsource(arrival)}\nmain({folder!a}, {size})".encode()
        code = f"import sys; exec(sys.stdin.buffer.read({len(self._program)}))"
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                ssh.command(host, pythons, code),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
                env={**environ, "SSH_ASKPASS_REQUIRE": "never"},  # a jump host's ssh reads it too
                start_new_session=True,
            )
        except FileNotFoundError:
            raise LaunchError("There is no ssh on this machine. Install OpenSSH.") from None
        assert self._process.stdin and self._process.stdout
        self._input = self._process.stdin
        self._wire = Wire(self._process.stdout.fileno(), self._input.fileno(), _LOGIN_PATIENCE)

    def arrive(self, library: bytes) -> None:
        try:
            self._wire.write(self._program + library)
            word = self._greeting()
        except ConnectionError as error:
            complaint = self.close() or str(error)
            if self._process.returncode == ssh.NO_PYTHON:
                tried = " or ".join(self._pythons)
                raise LaunchError(f"There is no {tried}. Name its Python with --python.") from None
            raise ConnectionError(complaint) from None
        if word == arrival.GONE:
            raise LaunchError("it has cleared the job away, having had no word from this machine")
        if word != arrival.READY:
            raise LaunchError(f"It has {word}, and 3.10 or later is needed. Use --python.")

    def call(
        self, name: str, patience: float, data: bytes, /, **arguments: Any
    ) -> tuple[Any, bytes]:
        self._wire.patience = patience
        try:
            self._wire.send({"name": name, "arguments": arguments}, data)
            reply, data = self._wire.receive()
        except ConnectionError as error:
            self.cut()
            raise ConnectionError(self.close() or str(error)) from None
        if "error" in reply:
            raise LaunchError(reply["error"])
        return reply["value"], data

    def cut(self) -> None:
        self._process.kill()

    def close(self) -> str:
        """End the connection in order, if it can be. Gives what ssh had to say."""
        self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_FAREWELL)
        self.cut()
        self._process.wait()
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").splitlines()
        return "\n".join(line.strip("@ ") for line in lines[-20:] if line.strip("@ "))

    def _greeting(self) -> str:
        line = b""
        for _ in range(_MOST_CHATTER):
            if (byte := self._wire.read(1)) != b"\n":
                line += byte
            elif line.startswith(arrival.GREETING.encode()):
                return line.decode().removeprefix(arrival.GREETING)
            else:
                line = b""
        raise ConnectionError("its login script does not stop printing")
