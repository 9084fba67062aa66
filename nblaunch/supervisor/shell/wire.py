"""Questions to a script's supervisor, by socket: they carry secrets, which no file may."""

from __future__ import annotations

import json
import socket
from pathlib import Path
from typing import Any, BinaryIO

from nblaunch.spec.codec import encode


class Wire:
    """Each question is the name of a method of `desk.Visit`, and its arguments."""

    def __init__(self, address: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(address))
        except OSError:
            self.socket.close()
            raise
        self._answers = self.socket.makefile("rb")

    def ask(self, question: str, **arguments: Any) -> Any:
        self.socket.sendall(packed([question, arguments]))
        return unpacked(self._answers)

    def close(self) -> None:
        self._answers.close()
        self.socket.close()


def packed(message: Any) -> bytes:
    return json.dumps(message, default=encode).encode() + b"\n"


def unpacked(stream: BinaryIO) -> Any:
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the other end is gone")
    return json.loads(line)
