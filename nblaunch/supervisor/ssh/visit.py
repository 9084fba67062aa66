"""A host's end of one connection: it answers the supervisor's calls."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.planning.cluster import Seat
from nblaunch.spec.codec import decode
from nblaunch.store import processes
from nblaunch.store.files import read_record, write_record
from nblaunch.store.folder import RunFolder
from nblaunch.supervisor import network
from nblaunch.supervisor.leftovers import end_leftovers
from nblaunch.supervisor.member import seated
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.queue import Claim
from nblaunch.supervisor.ssh import keeper, workplace
from nblaunch.supervisor.ssh.keeper import Keeper, Lodging
from nblaunch.supervisor.ssh.mirror import Outbox
from nblaunch.supervisor.ssh.wire import Wire

_IDLE = 1800.0  # other hosts may be receiving a large cell
_DIAL_PATIENCE = 5.0


@dataclass(frozen=True, kw_only=True)
class Facts:
    folder: str
    python: str
    version: str  # Python's, such as 3.11
    torch: str | None
    addresses: tuple[str, ...]  # by which other hosts may know this one


def serve(folder: str) -> None:
    wire, visit = Wire(0, 1, _IDLE), Visit(Lodging(Path(folder)))
    sys.stdout = sys.stderr
    try:
        while True:
            call, visit.data = wire.receive()
            try:
                reply = {"value": getattr(visit, call["name"])(**call["arguments"])}
            except (LaunchError, OSError) as error:
                reply = {"error": str(error)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            wire.send(reply, visit.data if call["name"] == "exchange" else b"")
    except ConnectionError:
        if visit.keeper is None:
            visit.leave()


class Visit:
    """Its public methods are the calls, in their order. `data` is the bytes in or out."""

    data = b""

    def __init__(self, lodging: Lodging) -> None:
        lodging.take_over()
        self._lodging = lodging
        self._listener: socket.socket | None = None
        self.keeper = read_record(lodging.keeper_file, Keeper)
        self._outbox: Outbox | None = None

    def greet(self, job: str) -> Facts:
        self._run = RunFolder(self._lodging.path / job)
        self._run.create()
        try:
            torch = metadata.version("torch")
        except metadata.PackageNotFoundError:
            torch = None
        logged_in_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
        return Facts(
            folder=str(self._lodging.path),
            python=sys.executable,
            version="{}.{}".format(*sys.version_info),
            torch=torch,
            addresses=(*logged_in_at, socket.gethostname(), *network.interfaces()),
        )

    def listen(self, port: int | None, token: str) -> int:
        """Hold the master's port, and tell whoever dials it that this is the right machine."""
        try:
            listener = self._listener = network.listen(port)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise LaunchError(
                f"Cannot take port {port}: {reason}. Leave out --master-port."
            ) from None

        def answer() -> None:
            while self._listener:
                with contextlib.suppress(OSError), listener.accept()[0] as caller:
                    caller.sendall(token.encode())

        listener.settimeout(0.1)
        self._answering = threading.Thread(target=answer, daemon=True)
        self._answering.start()
        return int(listener.getsockname()[1])

    def dial(self, address: str, port: int, token: str) -> tuple[str, str]:
        """Our own address on the route to the master, and the master's."""
        with socket.create_connection((address, port), _DIAL_PATIENCE) as line:
            if line.recv(len(token), socket.MSG_WAITALL) != token.encode():
                raise LaunchError("something else answers there")
            return line.getsockname()[0], line.getpeername()[0]

    def receive(self, parts: list[tuple[str, int, int]]) -> None:
        data = io.BytesIO(self.data)
        for name, mode, size in parts:
            path = self._run.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data.read(size))
            path.chmod(mode | 0o600)

    def lacks(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.path.exists(path)]

    def prepare(self, seat: dict[str, Any], address: str) -> None:
        """Make this node's plan, from the order that comes as data."""
        order, place = replace(Order.loads(self.data), path=str(self._run.path)), decode(Seat, seat)
        os.umask(order.umask)
        if listener := self._listener:
            self._listener = None
            self._answering.join()
            listener.close()
        if copy := workplace.copy_for(order, place.node, self._run.path / "luggage"):
            write_record(self._lodging.copy_file, copy)
            order = workplace.moved(order, copy)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        # Left alone, torchrun leaves a folder in /tmp.
        defaults = {**network.for_gloo(address), "PET_LOG_DIR": str(self._run.path / "torchrun")}
        environ = {**defaults, **os.environ, **order.environ, "PATH": path}
        self._order = seated(replace(order, spec=order.spec.updated(python=None)), place, environ)
        self._claim = Claim(self._run, self._order.plan, self._order.spec.options, False)

    def ranks(self) -> tuple[int | None, str]:
        return self._order.plan.nproc, self._order.plan.device

    def claim(self) -> str:
        """Try to take this node's GPUs. What it still waits for; empty once it has them."""
        return self._claim.wait_reason()

    def start(self, patience: float) -> None:
        order = self._order
        if order.plan.gpus:  # the keeper inherits our hold on them
            plan = replace(order.plan, gpus=tuple(self._claim.gpus))
            order = replace(order, plan=plan, spec=order.spec.updated(share_devices=True))
        self.keeper = keeper.start(order, self._lodging, patience)
        write_record(self._lodging.keeper_file, self.keeper)
        self._claim.release()

    def exchange(self, requests: dict[str, str], marks: dict[str, int]) -> dict[str, Any]:
        """Take the requests, and give what has been written since the marks."""
        if self.keeper is None:
            raise LaunchError("The connection broke as the job began.")
        run = RunFolder(Path(self.keeper.run))
        self._lodging.heartbeat.touch()
        for name, text in requests.items():
            if run.asked(name) != text:
                run.ask(name, text)
        alive = processes.is_alive(self.keeper.pid, self.keeper.born)
        ended = not alive or any(node.exit_code is not None for node in run.nodes().values())
        self._outbox = self._outbox or Outbox(run)
        pieces, self.data, more = self._outbox.since(marks, ended)
        return {"pieces": pieces, "more": more, "ended": ended}

    def leave(self) -> str:
        """End whatever is left, and clear up. Gives the folder with what the job wrote, if any."""
        if self.keeper:
            while processes.send(self.keeper.pid, self.keeper.born, signal.SIGKILL):
                time.sleep(0.02)
            end_leftovers(RunFolder(Path(self.keeper.run)), self.keeper.grace)
        return self._lodging.clear()
