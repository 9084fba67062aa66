"""The launcher and its ranks as forks of the helper.

torchrun itself runs, and manages its ranks as it does subprocesses. Only its `Popen` call is
answered with a fork, so exit codes, signals, restarts and messages are torchrun's own.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from nblaunch.supervisor.warm import interpreter
from nblaunch.supervisor.warm.preload import LOADED, open_descriptors


class Become(BaseException):
    """Unwinds a fork to the top of the helper, so that it runs on a clean stack and exits there."""

    def __init__(self, role: Callable[..., None], *args: Any) -> None:
        self.role = partial(role, *args)


class Spare:
    """A fork that waits to be made a rank, with as much of `Popen` as torchrun uses."""

    def __init__(self, pid: int, pipe: int) -> None:
        self.pid, self.pipe = pid, pipe
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("rank", timeout)
            time.sleep(0.01)
        return code


def launcher(command: Sequence[str], env: Mapping[str, str], nproc: int) -> None:
    """Run `python -m LAUNCHER ARGS` here. The ranks fork first, while there is one thread."""
    for descriptor in open_descriptors() - LOADED.descriptors - {0, 1, 2}:
        os.close(descriptor)  # the supervisor's locks must end with the supervisor
    interpreter.adopt_environment(env)
    spares: list[Spare] = []
    for _ in range(nproc):
        spares.append(_fork_spare(spares))
    _answer_popen_with(spares)
    sys.argv = list(command[2:])
    try:
        import_module(command[2]).main(list(command[3:]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _fork_spare(others: Sequence[Spare]) -> Spare:
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(reader)
        return Spare(pid, writer)
    for descriptor in (writer, *(spare.pipe for spare in others)):
        os.close(descriptor)
    raise Become(_rank, reader)


def _rank(pipe: int) -> None:
    os.setsid()
    interpreter.reseed()
    with open(pipe, "rb") as orders:
        order = orders.read()
    if not order:  # the launcher ended before it needed this rank
        os._exit(0)
    argv, env = json.loads(order)
    interpreter.run_as_new(argv, env)


def _answer_popen_with(spares: list[Spare]) -> None:
    """Ranks that are restarted find no spare, and start cold."""
    handler = import_module("torch.distributed.elastic.multiprocessing.api").SubprocessHandler
    popen = handler._popen

    def start(self: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
        if not spares or args[:2] != (sys.executable, "-u"):
            return popen(self, args, env)
        spare = spares.pop(0)
        with contextlib.suppress(BrokenPipeError), open(spare.pipe, "wb") as pipe:
            pipe.write(json.dumps([args[2:], env]).encode())
        return spare

    handler._popen = start
