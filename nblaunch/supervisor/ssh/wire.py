"""Messages over a pair of pipes: a JSON value, and bytes that go with it."""

from __future__ import annotations

import json
import os
import select
import struct
from typing import Any

from nblaunch.spec.codec import encode

_SIZES = struct.Struct("!II")
_PIECE = 1 << 16


class Wire:
    """Raises ConnectionError when the other end has gone, or been silent for `patience` seconds."""

    def __init__(self, source: int, sink: int, patience: float) -> None:
        self._source, self._sink, self.patience = source, sink, patience
        os.set_blocking(sink, False)

    def send(self, value: Any, data: bytes = b"") -> None:
        text = json.dumps(value, default=encode).encode()
        self.write(_SIZES.pack(len(text), len(data)) + text + data)

    def receive(self) -> tuple[Any, bytes]:
        text, data = _SIZES.unpack(self.read(_SIZES.size))
        return json.loads(self.read(text)), self.read(data)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._await(self._sink, select.POLLOUT)
            rest = rest[os.write(self._sink, rest[:_PIECE]) :]

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._await(self._source, select.POLLIN)
            if not (piece := os.read(self._source, min(_PIECE, size - len(data)))):
                raise ConnectionError("the connection was closed")
            data += piece
        return bytes(data)

    def _await(self, descriptor: int, event: int) -> None:
        watcher = select.poll()
        watcher.register(descriptor, event)
        if not watcher.poll(self.patience * 1000):
            raise ConnectionError(f"no answer for {self.patience:g} s")
