"""The private parts of Python itself: in a rank's imports and exit, and in a warm start."""

import atexit
import contextlib
import itertools
import multiprocessing.process
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from nblaunch.compat.private import private

_WARM = "a warm start"


def at_main_thread_exit(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but `callback` runs before Python waits for the other threads."""
    with contextlib.suppress(RuntimeError):  # Python is past that point
        private("threading", "_register_atexit", "Ending a rank that has failed")(callback)


def run_exit_functions() -> None:
    """Run what `atexit` holds, for a process that will not shut Python down."""
    private(atexit, "_run_exitfuncs", "Ending a rank that has saved")()


class _ImportHook:
    """Calls back when one module has been executed, whichever finder finds it."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve several modules
                    self._callback(module)

            vars(spec.loader)["exec_module"] = execute_and_call_back
        return spec


def after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Pass a module to `callback` when the program imports it, or at once if it already has."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
    else:
        sys.meta_path.insert(0, _ImportHook(module_name, callback))


def callers(most: int | None = None) -> Iterator[FrameType]:
    """The frames on the stack of the function that iterates over this, from its own outwards."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    yield from itertools.islice(frames, most)


def check_fork_parts() -> None:
    private("runpy", "_run_module_as_main", _WARM)
    private(multiprocessing.process, "ORIGINAL_DIR", _WARM)


def run_module_as_main(name: str) -> None:
    """As `python -m` does. The public `runpy.run_module` would not run it in `__main__` itself."""
    private("runpy", "_run_module_as_main", _WARM)(name)


def reset_original_dir() -> None:
    """multiprocessing notes the working folder at its import, for the processes that it spawns."""
    vars(multiprocessing.process)["ORIGINAL_DIR"] = os.getcwd()


@contextlib.contextmanager
def recording_variables(names: set[str]) -> Iterator[None]:
    """Add to `names` each environment variable that Python code reads by its name."""
    mapping: Any = type(os.environ)
    get, get_frame = mapping.__getitem__, private(sys, "_getframe", _WARM)

    copies: set[tuple[Any, int]] = set()  # instructions such as `dict(os.environ)`

    def keys(environ: Any) -> Any:
        caller = get_frame(1)
        copies.add((caller.f_code, caller.f_lasti))
        return Mapping.keys(environ)

    def record(environ: Any, name: str) -> Any:
        caller = get_frame(1)
        reads_all = caller.f_code.co_name == "__iter__" or (caller.f_code, caller.f_lasti) in copies
        if not reads_all:
            names.add(os.fsdecode(name))
        return get(environ, name)

    mapping.__getitem__, mapping.keys = record, keys
    try:
        yield
    finally:
        mapping.__getitem__ = get
        del mapping.keys
