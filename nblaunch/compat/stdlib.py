"""The private parts of Python itself: in a rank's imports and exit, and in a warm start."""

import atexit
import contextlib
import inspect
import itertools
import multiprocessing.process
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from nblaunch.compat.private import Unsupported, private

_WARM = "a warm start"
# The parameters of `Popen._execute_child`.
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_SPECIAL = ("executable", "shell", "cwd", "preexec_fn", "pass_fds")


def at_main_thread_exit(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but `callback` runs before Python waits for the other threads."""
    with contextlib.suppress(RuntimeError):  # Python is past that point
        private("threading", "_register_atexit", "Ending a rank that has failed")(callback)


def run_exit_functions() -> None:
    """Run what `atexit` holds, for a process that will not shut Python down."""
    private(atexit, "_run_exitfuncs", "Ending a rank that has saved")()


class _ImportHooks:
    """Calls back when a module has been executed, whichever finder finds it.

    One finder serves all modules, since Python asks each finder at every import.
    """

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve several modules
                    for callback in self.callbacks[name]:
                        callback(module)

            vars(spec.loader)["exec_module"] = execute_and_call_back
        return spec


_hooks = _ImportHooks()


def after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Pass a module to `callback` when the program imports it, or at once if it already has."""
    if module_name in sys.modules:
        callback(sys.modules[module_name])
        return
    _hooks.callbacks.setdefault(module_name, []).append(callback)
    if _hooks not in sys.meta_path:
        sys.meta_path.insert(0, _hooks)


def callers(most: int | None = None) -> Iterator[FrameType]:
    """The frames on the stack of the function that iterates over this, from its own outwards."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    yield from itertools.islice(frames, most)


def check_fork_parts() -> None:
    private("runpy", "_run_module_as_main", _WARM)
    private("_frozen_importlib", "_find_and_load", _WARM)
    private(multiprocessing.process, "ORIGINAL_DIR", _WARM)
    private(subprocess.Popen, "_close_pipe_fds", _WARM)
    parameters = inspect.signature(private(subprocess.Popen, "_execute_child", _WARM)).parameters
    if missing := {"args", "env", *_PIPES, *_SPECIAL} - parameters.keys():
        raise Unsupported(f"this Python's Popen starts processes without {min(missing)}")


def replace_popen(start: Callable[[list[str], dict[str, str], list[int]], int | None]) -> None:
    """Makes `Popen` offer each plain command to `start`, with its environment and its streams.

    `start` returns the pid of a child that takes the command's place. If it returns None, `Popen`
    runs the command, with any change that `start` has made to the environment.
    """
    execute = private(subprocess.Popen, "_execute_child", _WARM)
    signature = inspect.signature(execute)

    def start_or_execute(popen: Any, *args: Any, **keywords: Any) -> None:
        call = signature.bind(popen, *args, **keywords)
        given = call.arguments
        if given["env"] is not None and not any(given[name] for name in _SPECIAL):
            env = given["env"] = dict(given["env"])
            ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
            streams = [stream if end == -1 else end for stream, end in enumerate(ends)]
            if pid := start(list(given["args"]), env, streams):
                popen.pid, popen._child_created = pid, True
                popen._close_pipe_fds(*(given[name] for name in _PIPES))
                return
        execute(*call.args, **call.kwargs)

    subprocess.Popen._execute_child = start_or_execute  # type: ignore[attr-defined]


def time_imports(on_import: Callable[[str, float], None]) -> None:
    """After each import of a new module, calls back with its name and the seconds that it took."""
    bootstrap: Any = sys.modules["_frozen_importlib"]
    load = private(bootstrap, "_find_and_load", _WARM)

    def timed(name: str, *args: Any) -> Any:
        began = time.perf_counter()
        module = load(name, *args)
        on_import(name, time.perf_counter() - began)
        return module

    # Tracebacks and warnings leave out the frames of that file.
    timed.__code__ = timed.__code__.replace(co_filename=load.__code__.co_filename)
    bootstrap._find_and_load = timed


def run_module_as_main(name: str) -> None:
    """As `python -m` does. The public `runpy.run_module` would not run it in `__main__` itself."""
    private("runpy", "_run_module_as_main", _WARM)(name)


def reset_original_dir() -> None:
    """multiprocessing notes the working folder at its import, for the processes that it spawns."""
    vars(multiprocessing.process)["ORIGINAL_DIR"] = os.getcwd()


@contextlib.contextmanager
def recording_variables() -> Iterator[dict[str, set[str]]]:
    """Gives each environment variable that Python code reads by name, with its readers' modules."""
    readers: dict[str, set[str]] = {}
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
            while caller.f_globals.get("__name__") in ("os", "collections.abc"):
                caller = caller.f_back
            readers.setdefault(os.fsdecode(name), set()).add(caller.f_globals.get("__name__"))
        return get(environ, name)

    mapping.__getitem__, mapping.keys = record, keys
    try:
        yield readers
    finally:
        mapping.__getitem__ = get
        del mapping.keys
