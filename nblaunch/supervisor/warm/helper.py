"""The helper's loop: import what jobs ask for, and fork a supervisor for each one."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from pathlib import Path

from nblaunch.spec.codec import decode, encode
from nblaunch.spec.variables import WARM_IDLE, seconds
from nblaunch.store.files import open_for_append
from nblaunch.supervisor import loop
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.warm import eligibility, preload
from nblaunch.supervisor.warm.forks import Become
from nblaunch.supervisor.warm.link import Answer

_LOOK_EVERY = 1.0


def serve(descriptor: int, path: Path) -> None:
    """Return when idle, or when the socket's name has been deleted or given to another helper."""
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    listener.settimeout(_LOOK_EVERY)
    inode = _inode(path)
    preload.load(["torch"])
    last_use = time.monotonic()
    while time.monotonic() - last_use < seconds(os.environ, WARM_IDLE):
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            if inode is None or _inode(path) != inode:
                break
            continue
        with contextlib.suppress(OSError, ValueError, TypeError):
            _answer(connection, listener, path if _inode(path) == inode else None)
        connection.close()
        last_use = time.monotonic()
    os._exit(0)


def _answer(connection: socket.socket, listener: socket.socket, path: Path | None) -> None:
    """A request is a list of libraries to import, or an order."""
    connection.settimeout(10)
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    if isinstance(request, list):
        preload.load(request)
        return
    order = decode(Order, request)
    code = eligibility.own_code(order)
    names = {name.partition(".")[0] for name in eligibility.imported_names(code)}
    wrappers = {name for call, name in preload.CALLS.items() if call in code}
    preload.load({*names, *wrappers, order.plan.engine})
    if os.fork() == 0:
        listener.close()
        raise Become(_take, connection, order, code, path)


def _take(connection: socket.socket, order: Order, code: str, path: Path | None) -> None:
    """In a fork: say whether this job can start warm, and if so become its supervisor."""
    os.setsid()
    outdated = preload.outdated(order.environ)
    if outdated and path:
        path.unlink(missing_ok=True)
    reason = outdated or preload.unfit_for(order, code)
    answer = Answer(taken=not reason, cold_because=reason, retired=bool(outdated))
    with connection, contextlib.suppress(OSError):
        connection.sendall(json.dumps(encode(answer)).encode())
        connection.settimeout(None)
        _, lock, _, _ = socket.recv_fds(connection, 2, 1)
        if lock:
            os.set_inheritable(lock[0], False)
            log = open_for_append(order.run.supervisor_log)
            os.dup2(log, 1)
            os.dup2(log, 2)
            raise Become(_supervise, order)
    os._exit(0)


def _supervise(order: Order) -> None:
    loop.supervise(order)
    os._exit(0)  # an orderly shutdown of torch would only keep the lock for longer


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
