"""Makes a fork of the forkserver into what a new interpreter would be, and runs a program in it."""

import builtins
import multiprocessing
import os
import runpy
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from nblaunch.backends.warm.offers import NewProcess
from nblaunch.compat.lightning import read_rank_again
from nblaunch.compat.stdlib import reset_original_dir, run_module_as_main
from nblaunch.forkserver.preload import LOADED
from nblaunch.rank import bootstrap, configuration, metrics, shipped  # noqa: F401  (for ranks)

_FORKSERVER_MAIN = sys.modules["__main__"]  # its frames are still on the stack


def adopt_environment(env: Mapping[str, str]) -> None:
    """With what the libraries have set at their import, unless the job has a value of its own."""
    kept = LOADED.variables_set.items()
    env = {**env, **{k: v for k, v in kept if env.get(k) in (None, LOADED.environ.get(k))}}
    old = dict(os.environ)
    for name in old.keys() - env.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in env.items() if old.get(name) != value})
    tempfile.tempdir = None


def adopt(start: NewProcess, streams: Sequence[int], script: str | None = None) -> None:
    """Takes on what a new interpreter would have before it runs a script, or else a module."""
    for stream, descriptor in enumerate(streams):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    start.inheritance.adopt()
    adopt_environment(start.env)
    reset_original_dir()
    first = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
    python_path = map(os.path.abspath, start.env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [first, *dict.fromkeys([*python_path, *LOADED.path])]
    sys.orig_argv = start.command


def reseed() -> None:
    """`random` does this by itself after a fork."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    multiprocessing.current_process().authkey = os.urandom(32)


def run_as_new(start: NewProcess, streams: Sequence[int]) -> None:
    """Runs a rank's command, which is `python [-u]` and then a script, or `-m` and a module."""
    argv = start.command[2 if start.command[1] == "-u" else 1 :]
    module = argv[0] == "-m"
    adopt(start, streams, script=None if module else argv[0])
    LOADED.thread_pools.adopt(start.env)
    read_rank_again()
    sys.argv = ["-m", *argv[2:]] if module else list(argv)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    bootstrap.attach()  # in a new interpreter, the start-up hook does this
    try:
        if module:
            run_module_as_main(argv[1])
        else:
            _run_script(os.path.abspath(argv[0]), main)
    except SystemExit:
        raise
    except BaseException as error:
        trace = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def _run_script(path: str, main: ModuleType) -> None:
    if not os.path.isfile(path):  # a folder or a zip file with a __main__.py
        runpy.run_path(path, run_name="__main__")
        return
    sys.audit("cpython.run_file", path)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace
