"""Starts a plan's command in a new process."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from nblaunch.backends.payload import JobPayload
from nblaunch.launchers import loopback
from nblaunch.spec.plan import Plan
from nblaunch.system.files import open_for_append, write_text
from nblaunch.system.inheritance import reset_signals
from nblaunch.system.process_tree import end_with_parent


def prepare(plan: Plan) -> list[str]:
    """Write the plan's files, and return the command that is really run."""
    for name, text in plan.files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(name), text)
    return loopback.wrap(plan.command) if plan.loopback else plan.command


class LauncherStarter:
    """Starts a new interpreter. A warm supervisor has a subclass, which forks."""

    def start_job(self, payload: JobPayload, env: Mapping[str, str], log: Path) -> tuple[int, str]:
        """Returns the pid, and why the start was cold if it was."""
        pid = spawn(prepare(payload.plan), env, payload.plan.cwd, open_for_append(log))
        return pid, payload.cold_because

    def on_queued(self) -> None:
        """The job has to wait for its devices."""


def spawn(command: Sequence[str], env: Mapping[str, str], cwd: str, output: int) -> int:
    """The child has its own session, no input, and ends if this process dies.

    The descriptor `output` becomes the child's stdout and stderr, and is closed in the parent.
    """
    if pid := os.fork():
        os.close(output)
        return pid
    end_with_parent()
    reset_signals()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    detach(output)
    try:
        os.chdir(cwd)
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        _exit_with(f"{cwd if error.filename == cwd else command[0]}: {error.strerror}")


def detach(output: int) -> None:
    """Give this process a session of its own, no input, and this stdout and stderr."""
    os.setsid()
    for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
        os.dup2(source, stream)


def _exit_with(message: str) -> NoReturn:
    print(f"OSError: cannot start the job: {message}", file=sys.stderr, flush=True)
    os._exit(127)
