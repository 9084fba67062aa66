"""Imports a module, and says what it has done that a rank could not inherit, or should not."""

import functools
import os
import random
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any

from nblaunch.backends.environment import OWN_PACKAGE
from nblaunch.compat.lightning import RANK_READERS
from nblaunch.forkserver import preload
from nblaunch.system.inheritance import current_umask, resource_limits

# A launcher sets these, for each rank or for all.
_SET_BY_LAUNCHERS = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|OMP_NUM_THREADS"
    r"|(TORCHELASTIC|FSDP)_\w+|ACCELERATE_(USE|MIXED|DYNAMO|DEEPSPEED|GRADIENT)\w*"
)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _generators() -> object:
    states = [sys.modules["torch"].get_rng_state().tolist()]
    if "numpy" in sys.modules:
        _, keys, *rest = import_module("numpy.random").get_state()
        states += [keys.tolist(), rest]
    return states


# What an import must leave as it was.
_STATES: dict[str, Callable[[], object]] = {
    "starts a process": _has_children,
    "keeps a file or a socket open": preload.open_descriptors,
    "handles a signal": lambda: [signal.getsignal(number) for number in range(1, 32)],
    "changes the process's limits": lambda: (resource_limits(), current_umask()),
    "changes the number of torch's threads": lambda: sys.modules["torch"].get_num_threads(),
    "replaces a standard stream": lambda: (id(sys.stdout), id(sys.stderr)),
    "seeds or draws random numbers": _generators,
    # A few draws only move the position, which is the last number.
    "seeds `random`": lambda: random.getstate()[1][:-1],
}


class ImportTrial:
    """For a process that is given up if a module fails. `readers` is as `recording` gives it."""

    def __init__(self, readers: Mapping[str, set[str]]) -> None:
        self._readers, self._folders = readers, list[str]()
        self._counts_gpus = self.reads_cwd = False
        self._restore = [
            _watch(os, "getcwd", lambda _: setattr(self, "reads_cwd", True)),
            _watch(tempfile, "mkdtemp", self._folders.append),
            _watch(sys.modules["torch"].cuda, "device_count", self._on_device_count),
        ]

    def close(self) -> None:
        for restore in self._restore:
            restore()

    def why_not(self, module: str, may_draw: bool) -> str:
        """`may_draw` is for a module that the program imports before it seeds `random`."""
        random.random()
        before, files = {what: state() for what, state in _STATES.items()}, preload.module_files()
        position = random.getstate()[1][-1]
        try:
            import_module(module)
        except BaseException as error:
            return f"raises {type(error).__name__}"
        changed = [what for what, state in _STATES.items() if state() != before[what]]
        if not may_draw and random.getstate()[1][-1] != position:
            changed.append("draws random numbers")
        return next(iter([*changed, *self._other_effects(preload.module_files() - files)]), "")

    def _other_effects(self, files: set[str]) -> Iterator[str]:
        if started := preload.unsafe_to_fork():
            yield f"starts {started}"
        for name, modules in self._readers.items():
            if _SET_BY_LAUNCHERS.fullmatch(name) and modules.difference(RANK_READERS):
                yield f"reads {name}"
        for file in filter(os.path.isabs, sorted(files)):
            if not preload.is_library_file(file) and not file.startswith(OWN_PACKAGE):
                yield f"loads {file}, which is not installed"
        if any(map(os.path.exists, self._folders)):
            yield "keeps a temporary folder"
        if self._counts_gpus:
            yield "counts the GPUs, of which a job may get only some"

    def _on_device_count(self, count: int) -> None:
        self._counts_gpus |= count > 1


def _watch(owner: Any, name: str, on_result: Callable[[Any], None]) -> Callable[[], None]:
    """Returns what undoes it. A library that has kept the watching function can still call it."""
    function = getattr(owner, name)

    def watched(*args: Any, **keywords: Any) -> Any:
        on_result(result := function(*args, **keywords))
        return result

    setattr(owner, name, functools.wraps(function)(watched))
    return lambda: setattr(owner, name, function)
