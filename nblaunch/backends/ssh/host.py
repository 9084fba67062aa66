"""One host as the supervisor sees it. A connection that breaks is made again."""

import sys
import threading
import time
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.ssh import protocol
from nblaunch.backends.ssh.connection import Connection
from nblaunch.backends.ssh.mirror import MirrorWriter
from nblaunch.errors import Failure
from nblaunch.launchers import ssh
from nblaunch.store.records import NodeReport
from nblaunch.store.requests import END, KILL, PROFILE, SET, STACKS, STOP, RequestFile
from nblaunch.system import blobs
from nblaunch.system.channel import Call
from nblaunch.system.files import read_record
from nblaunch.system.log import log_failure, logger
from nblaunch.system.polling import Poller

T = TypeVar("T")

_CALL_TIMEOUT, _EXCHANGE_TIMEOUT = 300.0, 15.0  # a call may import torch
_EXCHANGE_EVERY, _RECONNECT_EVERY = 0.2, 1.0
_UPLOAD_BYTES = 1 << 22
_REQUESTS_EVERY = 4.0  # while no change is signalled
_FORWARDED = [RequestFile(r.name, str) for r in (STACKS, SET, PROFILE, END, KILL)]  # as text


class HostError(Exception):
    """A host cannot take part in the job."""

    def __init__(self, host: str, message: str, advice: str = "") -> None:
        self.failure = Failure("host-check", f"Host {host}: {message}", advice, host=host)


class Host:
    facts: protocol.HostFacts

    def __init__(self, name: str, node: int, payload: JobPayload) -> None:
        self.name, self.node, self._payload = name, node, payload
        self.last_reply = time.monotonic()
        self.error = ""  # why it cannot be reached just now
        self.output_folder = ""  # the folder there with what the job wrote
        self.ended = False  # its ranks have ended, and all their output is here
        self.given_up = False
        self._connection: Connection | None = None
        self._mirror = MirrorWriter(payload.run)
        self._requests: dict[str, str] = {}
        self._for_requests = Poller(_REQUESTS_EVERY)

    def log_in(self, library: bytes) -> None:
        chosen = self._payload.spec.options.python
        try:
            self._connect([chosen] if chosen else [sys.executable, "python3"], "", library)
        except ConnectionError as error:
            message = f"Cannot log in: {str(error).splitlines()[-1]}"
            raise HostError(self.name, message, ssh.advice(self.name, str(error))) from None
        self.facts = self.call(protocol.CreateRun(self._payload.run.path.name))

    def call(self, call: Call[T], timeout: float = _CALL_TIMEOUT) -> T:
        assert self._connection
        return self._connection.call(call, timeout)

    def upload(self, files: Mapping[str, Path]) -> None:
        """By their names in its run folder. Small ones share a call, as each takes a round trip."""
        chunks, size = [], 0
        for name, file in files.items():
            with file.open("rb") as source:
                read = partial(source.read, _UPLOAD_BYTES)
                for data in chain([read()], iter(read, b"")):  # an empty file has one chunk
                    chunks.append((name, file.stat().st_mode & 0o777, data))
                    if (size := size + len(data)) >= _UPLOAD_BYTES:
                        self.call(protocol.AppendFiles(chunks))
                        chunks, size = [], 0
        self.call(protocol.AppendFiles(chunks))

    def follow(self, timeout: float, stopping: threading.Event) -> None:
        """Start its ranks, and fetch their output until they or the host are gone."""
        self.last_reply, started = time.monotonic(), False
        while not self.given_up:
            try:
                if not started:
                    started = True
                    self.call(protocol.StartAgent(timeout))
                elif self.error:
                    self._connect([self.facts.python], self.facts.folder, b"")
                if not self.ended and self._exchange(stop=stopping.is_set()):
                    continue
                if self.ended:
                    with log_failure("store the results once"):
                        blobs.share(self._mirror.results())
                    self.output_folder = self.call(protocol.CleanUp())
                    return
                time.sleep(_EXCHANGE_EVERY)
            except ConnectionError as error:
                logger.warning("The connection to %s broke: %s", self.name, error)
                self.error = self.error if self.given_up else str(error).splitlines()[-1]
                time.sleep(_RECONNECT_EVERY)
            except Exception as error:  # whatever it is, the other hosts must be stopped
                logger.exception("Gave up on %s", self.name)
                self.error, self.given_up = str(error), True

    def exit_code(self) -> int | None:
        report = read_record(self._payload.run.node_file(self.node), NodeReport)
        return report.exit_code if report else None

    def give_up(self) -> None:
        """From another thread: make the call that is under way fail."""
        self.given_up = True
        if self._connection:
            self._connection.kill()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect(self, pythons: list[str], folder: str, library: bytes) -> None:
        environ = self._payload.environ
        self._connection = Connection(self.name, pythons, environ, folder, len(library))
        if self.given_up:
            self._connection.kill()
        self._connection.start_session(library)

    def _exchange(self, stop: bool) -> bool:
        """Returns whether more output is waiting."""
        if self._for_requests.is_due():
            run = self._payload.run
            self._requests = {r.name: text for r in _FORWARDED if (text := r.read(run))}
        requests = self._requests | ({STOP.name: ""} if stop else {})
        updates = self.call(protocol.Exchange(requests, self._mirror.marks), _EXCHANGE_TIMEOUT)
        self.last_reply, self.error = time.monotonic(), ""
        with log_failure(f"save the output of {self.name}"):  # the same is then fetched again
            self._mirror.apply(updates.files)
            self.ended = updates.ended and not updates.more
            return updates.more
        self.ended = stop and updates.ended
        return False
