"""One host as the supervisor sees it: calls to it, and a line that is dialled again if it drops."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nblaunch.engines import ssh
from nblaunch.errors import Failure
from nblaunch.spec.codec import decode
from nblaunch.store.files import read_record
from nblaunch.store.records import NodeReport
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.ssh.link import Link
from nblaunch.supervisor.ssh.mirror import Inbox, Piece
from nblaunch.supervisor.ssh.visit import Facts

_SLOW, _QUICK = 300.0, 15.0  # seconds for a call that may import torch, and for an exchange
_LOAD = 1 << 22
_REQUESTS = ("stacks", "set")
_EXCHANGE_EVERY, _DIAL_EVERY = 0.2, 1.0


class Unfit(Exception):
    """A host cannot take part."""

    def __init__(self, host: str, message: str, advice: str = "") -> None:
        self.failure = Failure(
            kind="host-check", host=host, message=f"Host {host}: {message}", advice=advice
        )


class Host:
    facts: Facts

    def __init__(self, name: str, node: int, order: Order) -> None:
        self.name, self.node, self._order = name, node, order
        self.heard = time.monotonic()
        self.trouble = ""  # why it cannot be reached just now
        self.kept = ""  # the folder there with what the job wrote
        self.ended = False  # all that it wrote is here
        self.given_up = False
        self._link: Link | None = None
        self._inbox = Inbox(order.run)

    def log_in(self, library: bytes) -> None:
        chosen = self._order.spec.options.python
        pythons = [chosen] if chosen else [sys.executable, "python3"]
        try:
            self._dial(pythons, "", library)
        except ConnectionError as error:
            reason = str(error).splitlines()[-1]
            raise Unfit(
                self.name, f"Cannot log in: {reason}", ssh.advice(self.name, str(error))
            ) from None
        self.facts = decode(Facts, self.call("greet", job=self._order.run.path.name))

    def call(self, name: str, data: bytes = b"", /, **arguments: Any) -> Any:
        assert self._link
        return self._link.call(name, _SLOW, data, **arguments)[0]

    def send(self, files: Mapping[str, Path]) -> None:
        """By their names in its run folder. Small ones share a call, as each takes a round trip."""
        parts, load = [], bytearray()
        for name, file in files.items():
            with file.open("rb") as source:
                for data in chain([source.read(_LOAD)], iter(partial(source.read, _LOAD), b"")):
                    parts.append((name, file.stat().st_mode & 0o777, len(data)))
                    load += data
                    if len(load) >= _LOAD:
                        self.call("receive", bytes(load), parts=parts)
                        parts, load = [], bytearray()
        self.call("receive", bytes(load), parts=parts)

    def follow(self, patience: float, ending: threading.Event) -> None:
        """Start its ranks, and trade requests for output until they or the host are gone."""
        self.heard, started = time.monotonic(), False
        while not self.given_up:
            try:
                if not started:
                    started = True
                    self.call("start", patience=patience)
                elif self.trouble:
                    self._dial([self.facts.python], self.facts.folder, b"")
                if not self.ended and self._exchange(stop=ending.is_set()):
                    continue
                if self.ended:
                    self.kept = self.call("leave")
                    return
                time.sleep(_EXCHANGE_EVERY)
            except ConnectionError as error:
                self.trouble = self.trouble if self.given_up else str(error).splitlines()[-1]
                time.sleep(_DIAL_EVERY)
            except Exception as error:  # whatever it is, the other hosts must hear of it
                self.trouble, self.given_up = str(error), True

    def exit_code(self) -> int | None:
        report = read_record(self._order.run.node_file(self.node), NodeReport)
        return report.exit_code if report else None

    def interrupt(self) -> None:
        """From another thread: make whatever call is under way fail."""
        self.given_up = True
        if self._link:
            self._link.cut()

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _dial(self, pythons: list[str], folder: str, library: bytes) -> None:
        self._link = Link(self.name, pythons, self._order.environ, folder, len(library))
        if self.given_up:
            self._link.cut()
        self._link.arrive(library)

    def _exchange(self, stop: bool) -> bool:
        """Whether more is waiting."""
        assert self._link
        requests = {name: text for name in _REQUESTS if (text := self._order.run.asked(name))}
        reply, data = self._link.call(
            "exchange",
            _QUICK,
            b"",
            requests={**requests, **({"stop": ""} if stop else {})},
            marks=self._inbox.marks,
        )
        self.heard, self.trouble = time.monotonic(), ""
        with contextlib.suppress(OSError):  # as on a full disk: the same is asked for again
            self._inbox.take([decode(Piece, piece) for piece in reply["pieces"]], data)
            self.ended = reply["ended"] and not reply["more"]
            return bool(reply["more"])
        self.ended = stop and reply["ended"]
        return False
