"""Starts a plan's command: in a fork of this process if that is warm, else in a new one."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from nblaunch.engines import loopback
from nblaunch.spec.plan import Plan
from nblaunch.store.files import open_for_append, write_text
from nblaunch.supervisor.family import end_with_parent
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.warm import forks, preload


def prepare(plan: Plan) -> list[str]:
    """Write the plan's files, and give the command that is really run."""
    for name, text in plan.files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(name), text)
    return loopback.wrap(plan.command) if plan.loopback else plan.command


def start(order: Order, env: Mapping[str, str], log: Path) -> tuple[int, str]:
    """The launcher's pid, and why it started cold if it did."""
    command = prepare(order.plan)
    cold_because = order.cold_because or preload.changed_since_check()
    if cold_because:
        return spawn(command, env, order.plan.cwd, log), cold_because
    if pid := fork(order.plan.cwd, log):
        return pid, ""
    raise forks.Become(forks.launcher, command, env, order.plan.nproc or 0)


def spawn(command: Sequence[str], env: Mapping[str, str], cwd: str, log: Path | int) -> int:
    if pid := fork(cwd, log):
        return pid
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        _give_up(f"{command[0]}: {error.strerror}")


def fork(cwd: str, log: Path | int) -> int:
    """As os.fork. The child has its own session, no input, and ends if this process dies."""
    output = os.dup(log) if isinstance(log, int) else open_for_append(log)
    if pid := os.fork():
        os.close(output)
        return pid
    os.setsid()
    end_with_parent()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have ignored it
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, stream in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, stream)
    try:
        os.chdir(cwd)
    except OSError as error:
        _give_up(f"{cwd}: {error.strerror}")
    return 0


def _give_up(message: str) -> NoReturn:
    print(f"OSError: cannot start the job: {message}", file=sys.stderr, flush=True)
    os._exit(127)
