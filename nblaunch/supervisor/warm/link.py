"""The way to the helper: starting one, and offering it a job over its private socket."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.codec import decode
from nblaunch.store import locks
from nblaunch.supervisor import environment
from nblaunch.supervisor.board import Board
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.warm import eligibility

_LONGEST_WAIT = 180.0


@dataclass(frozen=True)
class Answer:
    """With nothing set, the helper has not answered yet."""

    taken: bool = False
    cold_because: str = ""
    retired: bool = False  # the helper was out of date, and has made way for a new one


def ensure(environ: Mapping[str, str], libraries: Iterable[str] = ()) -> None:
    """Start a helper unless one is there, and have it import these too. Does not wait for it."""
    if eligibility.no_helper(environ):
        return
    with contextlib.suppress(OSError):  # a launch then starts cold, and says why
        path = socket_path(environ)
        turn = locks.acquire(path.with_name("turn"), wait=True)
        assert turn is not None
        try:
            try:
                connection = _connect(path)
            except (FileNotFoundError, ConnectionRefusedError):
                _start_helper(path, environ)
                connection = _connect(path)
        finally:
            os.close(turn)
        with connection:
            connection.sendall(json.dumps(list(libraries)).encode() + b"\n")


def offer(
    order: Order, lock: int, patience: float, give_up: Callable[[], bool] = lambda: False
) -> Answer:
    """The lock passes only after a fork of the helper has said yes, so one process gets the job."""
    try:
        with _connect(socket_path(order.environ)) as connection:
            deadline = time.monotonic() + patience
            connection.settimeout(patience)
            connection.sendall(order.dumps() + b"\n")
            replies = select.poll()
            replies.register(connection, select.POLLIN)
            while not replies.poll(50):
                if time.monotonic() > deadline or give_up():
                    return Answer()
            connection.settimeout(None)
            answer = decode(Answer, json.loads(connection.recv(1 << 16)))
            if answer.taken:
                socket.send_fds(connection, [b"go"], [lock])
            return answer
    except TimeoutError:
        return Answer()
    except (OSError, ValueError) as error:
        why = error if isinstance(error, PermissionError) else "it ended"
        return Answer(cold_because=f"the warm helper could not be reached: {why}")


def wait_and_offer(order: Order, lock: int) -> Answer:
    """Waiting for the helper's imports beats making the launcher and each rank repeat them."""
    Board(order.run).update(
        detail="Importing libraries once, so that later launches start at once."
    )
    answer = offer(order, lock, _LONGEST_WAIT, lambda: order.run.asked("stop") is not None)
    return Answer(cold_because="the warm helper was not ready") if answer == Answer() else answer


def socket_path(environ: Mapping[str, str]) -> Path:
    """One helper for each Python and each set of limits that a fork would inherit."""
    folder = Path(environ.get("TMPDIR") or "/tmp", f"nblaunch-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    context = (
        (sys.executable, environment.HOOK, socket.gethostname(), os.getgid(), os.getgroups()),
        (sorted(os.sched_getaffinity(0)), os.nice(0), list(map(resource.getrlimit, limits))),
        [os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "net", "pid")],
        Path("/proc/self/cgroup").read_text(),
    )
    return folder / hashlib.sha256(repr(context).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, which a deep TMPDIR exceeds."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _start_helper(path: Path, environ: Mapping[str, str]) -> None:
    """The socket listens before the helper exists, so that nobody starts a second one."""
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, _address(path) as address:
        listener.bind(address)
        listener.listen(1024)
        starter = subprocess.Popen(
            [sys.executable, "-m", "nblaunch.supervisor.warm", str(listener.fileno()), str(path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=path.parent,
            # Without the user's PYTHONPATH it cannot load the user's own modules.
            env={**environment.inherited(environ), "PYTHONPATH": environment.HOOK},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=starter.wait, daemon=True).start()
