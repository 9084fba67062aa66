"""Ties a rank to its run folder before the program starts: its log, its stacks, and its end."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, TracebackType
from typing import Any

from nblaunch.rank.events import own_rank, report, run_folder
from nblaunch.spec import variables
from nblaunch.store import processes
from nblaunch.store.files import open_for_append, size_of
from nblaunch.store.folder import RunFolder

_LONGEST_TRACEBACK = 64_000
_LAST_COLLECTIVE = 0.1  # seconds


def attach() -> None:
    run = run_folder()
    if run is None:
        return
    env = os.environ
    rank = int(env.get("RANK") or env.get("LOCAL_RANK") or 0)
    env[variables.RANK] = str(rank)

    redirect_output(run)
    faulthandler.enable(2)
    # A C handler answers even inside a collective, and nothing else in training uses SIGURG.
    faulthandler.register(signal.SIGURG, open_for_append(run.stack(rank)), all_threads=True)

    report_start(run)
    _report_the_end(os.getpid())
    sys.addaudithook(_notice_event_files())
    if attempt := _attempt():
        _after_import("torch.distributed.rendezvous", lambda module: _own_keys(module, attempt))
        from nblaunch.planning.checkpoints import resume_words

        sys.argv += resume_words(env.get(variables.TRAINER_OUTPUT), run)
    if json.loads(env.get(variables.CONFIG, "{}")).get("debug_rank") == rank:
        from nblaunch.rank.debugging import wait_for_debugger

        wait_for_debugger()


def redirect_output(run: RunFolder) -> None:
    rank = own_rank()
    outputs = _relayed(rank) or [open_for_append(run.log(f"rank-{rank}")) for _ in (1, 2)]
    for stream, output in enumerate(outputs, 1):
        os.dup2(output, stream)
        os.close(output)


def report_start(run: RunFolder) -> None:
    env, rank = os.environ, own_rank()
    me = processes.inspect(os.getpid())
    report(
        "started",
        pid=os.getpid(),
        born=me.born if me else 0,
        host=socket.gethostname(),
        node=int(env.get(variables.NODE, 0)),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        launch=int(env[variables.LAUNCH]),
        attempt=_attempt(),
        log_offset=size_of(run.log(f"rank-{rank}")),
        metrics_offset=size_of(run.metrics(rank)),
    )


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def _relayed(rank: int) -> list[int]:
    """A stdout and a stderr that lead to where a bash script has redirected them too, if it has."""
    if variables.RELAY not in os.environ:
        return []
    with socket.socket(socket.AF_UNIX) as relay:
        if relay.connect_ex(os.environ[variables.RELAY]):
            return []
        relay.sendall(str(rank).encode())
        return socket.recv_fds(relay, 1, 2)[1]


def _report_the_end(pid: int) -> None:
    show = sys.excepthook

    def record(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if os.getpid() == pid:
            text = "".join(traceback.format_exception(kind, error, tb))
            message = f"{kind.__name__}: {error}" if str(error) else kind.__name__
            report("raised", message=message[:4000], traceback=text[-_LONGEST_TRACEBACK:])
            # It runs before Python waits for the program's threads, which it may do for ever.
            with contextlib.suppress(RuntimeError):  # Python is past that point
                vars(threading)["_register_atexit"](report, "leaving")
        show(kind, error, tb)

    def exited() -> None:
        if os.getpid() == pid:
            report("exited")
            if "torch.distributed" in sys.modules:
                # gloo's threads need the GIL to let go of a last collective's tensors, and abort
                # the process if they ask for it once Python is shutting down.
                time.sleep(_LAST_COLLECTIVE)

    sys.excepthook = record
    atexit.register(exited)


def _notice_event_files() -> Callable[[str, tuple[Any, ...]], None]:
    """TensorBoard writers reopen their file for each write, so no list of open files shows it."""
    seen = set()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and "tfevents" in str(args[0]) and args[2] & (os.O_WRONLY | os.O_RDWR):
            path = os.path.abspath(os.fsdecode(args[0]))
            if path not in seen:
                seen.add(path)
                report("tensorboard", path=path)

    return audit


def _own_keys(rendezvous: ModuleType, attempt: int) -> None:
    """torchrun keeps one store across restarts, so ranks would dial their dead peers' addresses."""
    connect = getattr(rendezvous, "_create_c10d_store", None)

    def connect_to_attempt(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed import PrefixStore

        assert connect is not None
        return PrefixStore(f"attempt-{attempt}", connect(*args, **kwargs))

    if connect:
        vars(rendezvous)["_create_c10d_store"] = connect_to_attempt


def _after_import(wanted: str, then: Callable[[ModuleType], None]) -> None:
    """Importing it ourselves would load torch before the program has set its variables."""

    class Watcher:
        def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == wanted else None
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_then(module: ModuleType) -> None:
                    execute(module)
                    then(module)

                vars(spec.loader)["exec_module"] = execute_and_then
            return spec

    if wanted in sys.modules:
        then(sys.modules[wanted])
    else:
        sys.meta_path.insert(0, Watcher())
