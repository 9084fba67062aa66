"""This user's forkservers: their sockets, how one is started, and how many are kept."""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.spec.variables import WARM_IDLE, seconds
from nblaunch.system import locks
from nblaunch.system.channel import Channel
from nblaunch.system.files import stat_of
from nblaunch.system.inheritance import fixed_context, memory_limit, resource_limits
from nblaunch.system.process_tree import not_adopting

_PROTOCOL = 3  # a forkserver from before an upgrade may still be running
_MOST, _MEMORY_FOR_EACH = 4, 2 << 30
# Another Python may lack what a supervisor imports, so its forkserver starts launchers only.
_OWN_MAIN, _OTHER_MAIN = "nblaunch.supervisor.warm", "nblaunch.forkserver"
_DETACH = "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])"


def why_no_forkserver(environ: Mapping[str, str]) -> str:
    """Empty if there can be one."""
    if sys.platform != "linux":
        return "forking a process that has loaded torch is safe on Linux only"
    return "" if seconds(environ, WARM_IDLE) > 0 else f"{WARM_IDLE} is 0"


def folder(environ: Mapping[str, str]) -> Path:
    path = Path(environ.get("TMPDIR") or "/tmp", f"nblaunch-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{path} is not private to this user")
    return path


def sockets(home: Path, python: str) -> list[Path]:
    """Those of this Python's forkservers that this process may use, the last used one first."""
    return _by_last_use(home, f"{_key(python)}-*.socket")


def connect(path: Path) -> Channel | None:
    """None if that forkserver has ended."""
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), _short(path) as address:
        return Channel.connect(address)
    return None


def start(home: Path, python: str, env: Mapping[str, str], main: str = "") -> Path:
    """Starts a forkserver with this environment, unless one runs. Does not wait for its imports."""
    path = home / f"{_key(python)}-{_digest(sorted(env.items()))}.socket"
    main = main or (_OWN_MAIN if python == sys.executable else _OTHER_MAIN)
    with locks.acquire(home / "turn"), _short(path) as address:
        if _is_running(path):
            return path
        _retire_least_used(home)
        # The socket listens before the forkserver exists, so that nobody starts a second one.
        listener = socket.create_server(address, family=socket.AF_UNIX, backlog=1024)
        os.utime(path, (1, 1))  # it is asked last until it has had a job, as it is still importing
        command = [python, "-m", main, str(listener.fileno()), str(path)]
        with listener, not_adopting():  # or it would end with the job that has started it
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _DETACH, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=home,
                env=env,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
    return path


def _retire_least_used(home: Path) -> None:
    """Makes room for one more. A forkserver ends when its socket is deleted."""
    most = max(1, min(_MOST, memory_limit() // _MEMORY_FOR_EACH))
    kept = 0
    for path in _by_last_use(home, "*.socket"):
        if kept < most - 1 and _is_running(path):
            kept += 1
        else:
            path.unlink(missing_ok=True)


def _is_running(path: Path) -> bool:
    if channel := connect(path):
        channel.close()
    return channel is not None


def _by_last_use(home: Path, pattern: str) -> list[Path]:
    return sorted(home.glob(pattern), key=lambda path: -stat_of(path).st_mtime_ns)


def _key(python: str) -> str:
    """It stands for all that a fork would inherit, but for the environment variables."""
    place = _PROTOCOL, python, environment.HOOK, socket.gethostname()
    return _digest((place, fixed_context(os.getpid()), resource_limits()))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's path may have only 108 bytes, which a deep TMPDIR exceeds."""
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)
