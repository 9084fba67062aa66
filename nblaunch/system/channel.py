"""Typed messages between two processes, over a socket or a pair of pipes.

A message is its length, its JSON text, and then the raw bytes of each `bytes` value in it.
"""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, cast, get_args

from nblaunch.errors import LaunchError
from nblaunch.spec.codec import decode, encode

T = TypeVar("T")

_LENGTH = struct.Struct("!I")
_BYTES = "\0bytes"  # in the JSON, the key of an object that gives the length of a bytes value
_CHUNK = 1 << 16


class Call(Generic[T]):
    """The base of a dataclass that asks the other process for a reply of type T."""


class NoAnswer(ConnectionError):
    """The other end has been silent for the channel's timeout."""


class Channel:
    """Raises ConnectionError if the other end is gone, or silent for `timeout` seconds."""

    def __init__(
        self,
        source: socket.socket | IO[Any],
        sink: IO[Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._source, self._sink, self.timeout = source, sink or source, timeout
        os.set_blocking(self._sink.fileno(), False)

    @staticmethod
    def connect(address: str | Path) -> Channel:
        """A channel to the Unix socket at this path."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(address))
            return Channel(connection.dup())

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()
        self._sink.close()

    def fileno(self) -> int:
        return self._source.fileno()

    def call(self, call: Call[T]) -> T:
        """Wait for the reply. An error in the other process is raised as LaunchError."""
        self.send((type(call).__name__, call))
        (reply_type,) = get_args(vars(type(call))["__orig_bases__"][0])
        error, reply = self.receive(tuple[str, Any])
        if error:
            raise LaunchError(error)
        return cast(T, decode(reply_type, reply))

    def serve(self, answer: Callable[[Call[Any]], object]) -> None:
        """Reply to each call until the other end is gone."""
        kinds = {kind.__name__: kind for kind in Call.__subclasses__()}
        try:
            while True:
                name, fields = self.receive(tuple[str, Any])
                try:
                    reply = "", answer(decode(kinds[name], fields))
                except Exception as error:
                    expected = isinstance(error, LaunchError | OSError)
                    reply = (expected and str(error)) or traceback.format_exc(), None
                self.send(reply)
        except ConnectionError:
            return

    def send(self, message: object) -> None:
        attachments: list[bytes] = []

        def to_object(value: Any) -> dict[str, Any]:
            if not isinstance(value, bytes):
                return encode(value)
            attachments.append(value)
            return {_BYTES: len(value)}

        text = json.dumps(message, default=to_object).encode()
        self.write(b"".join([_LENGTH.pack(len(text)), text, *attachments]))

    def receive(self, kind: type[T]) -> T:
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        message = json.loads(
            self.read(length), object_hook=lambda o: self.read(o[_BYTES]) if _BYTES in o else o
        )
        return decode(kind, message)

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        """Over a Unix socket only."""
        self._wait(self._sink.fileno(), select.POLLOUT)
        socket.send_fds(cast(socket.socket, self._sink), [b"."], descriptors)

    def receive_descriptors(self, most: int) -> list[int]:
        """None are received if the other end is gone."""
        self._wait(self._source.fileno(), select.POLLIN)
        descriptors = socket.recv_fds(cast(socket.socket, self._source), 1, most)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def is_readable(self, timeout: float | None = 0) -> bool:
        """Whether a message has begun to arrive, or the other end is gone."""
        return _is_ready(self._source.fileno(), select.POLLIN, timeout)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._wait(self._sink.fileno(), select.POLLOUT)
            rest = rest[os.write(self._sink.fileno(), rest[:_CHUNK]) :]

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            self._wait(self._source.fileno(), select.POLLIN)
            if not (chunk := os.read(self._source.fileno(), min(_CHUNK, size - len(data)))):
                raise ConnectionError("the connection was closed")
            data += chunk
        return bytes(data)

    def _wait(self, descriptor: int, event: int) -> None:
        if not _is_ready(descriptor, event, self.timeout):
            raise NoAnswer(f"no answer for {self.timeout:g} s")


def _is_ready(descriptor: int, event: int, timeout: float | None) -> bool:
    poll = select.poll()  # select.select fails on a descriptor above 1023
    poll.register(descriptor, event)
    return bool(poll.poll(timeout and timeout * 1000))
