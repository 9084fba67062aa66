"""Connects a rank to its run folder before the program starts: its log, stacks and events."""

import atexit
import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import Any

from nblaunch.compat.stdlib import after_import, at_main_thread_exit
from nblaunch.compat.torch import allow_cpu_index, prefix_store_keys
from nblaunch.errors import LaunchError
from nblaunch.integrations import tqdm
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.hooks import finish as finish_hooks
from nblaunch.rank import display, hooks, metrics
from nblaunch.rank.flight_recorder import follow_stacks
from nblaunch.rank.nested import watch_for_nested_ranks
from nblaunch.rank.output import redirect_output
from nblaunch.rank.sources import follow_record
from nblaunch.shipping import definitions
from nblaunch.spec import variables
from nblaunch.store import events
from nblaunch.store.events import own_rank, report, run_folder
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import open_for_append, size_of
from nblaunch.system.processes import ProcessId

_MAX_TRACEBACK_LENGTH = 64_000
_EXIT_DELAY = 0.1  # seconds

_event_files: set[str] = set()  # those of TensorBoard that this rank has reported


def attach() -> None:
    """Set this process up as a rank of the job that its environment names, if there is one."""
    env = os.environ
    rank = int(env.get("RANK") or env.get("LOCAL_RANK") or 0)
    env[variables.RANK] = str(rank)
    if (run := run_folder()) is None:  # an export, whose options still have to be applied
        hooks.start(RankContext.current())
        return

    redirect_output(run)
    faulthandler.enable(2)
    # A C handler answers even inside a collective, and nothing else in training uses SIGURG.
    stack_file = open_for_append(run.stack(rank))
    faulthandler.register(signal.SIGURG, stack_file, all_threads=True)

    context = RankContext.current()
    report_start(run, context)
    if reason := env.pop(variables.COLD_BECAUSE, ""):
        report(events.Note(f"Ranks have started cold, since {reason}."))
    _install_exit_hooks(os.getpid())
    follow_record(run, context)
    hooks.start(context)
    sys.addaudithook(_report_event_files)
    tqdm.install()
    definitions.rank_display = display.install(_current_step)
    watch_for_nested_ranks()
    if context.hooks and context.world_size > 1:
        after_import("torch", lambda torch: follow_stacks(stack_file, torch))
    if context.attempt:
        _prepare_restart(run, context.attempt)
    if context.device == "cpu" and context.world_size > 1:
        after_import("torch.serialization", allow_cpu_index)
    if context.debug_rank == rank:
        _wait_for_debugger()


def report_start(run: RunFolder, context: RankContext) -> None:
    started = events.Started(
        pid=os.getpid(),
        start_time=ProcessId.of(os.getpid()).start_time,
        host=socket.gethostname(),
        node=int(os.environ.get(variables.NODE, 0)),
        local_rank=context.local_rank,
        launch=int(os.environ[variables.LAUNCH]),
        attempt=context.attempt,
        log_offset=size_of(run.log(f"rank-{context.rank}")),
        metrics_offset=size_of(run.metrics(context.rank)),
    )
    report(started)


def _current_step() -> int | None:
    """As the charts count: by `log()` if the program calls it, and else by the optimizer."""
    logged = metrics.latest_step()
    return hooks.steps_done() if logged is None else logged


def _install_exit_hooks(pid: int) -> None:
    """Report an uncaught exception and the exit of process `pid`, but not those of its forks."""
    previous_hook = sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if os.getpid() == pid:
            text = "".join(traceback.format_exception(kind, error, tb))
            message = f"{kind.__name__}: {error}" if str(error) else kind.__name__
            report(events.Raised(message[:4000], text[-_MAX_TRACEBACK_LENGTH:]))
            # `on_exit` runs only after Python has waited for the program's threads, if ever.
            at_main_thread_exit(lambda: report(events.Leaving()))
        previous_hook(kind, error, tb)

    def on_exit() -> None:
        if os.getpid() == pid:
            finish_hooks()
            report(events.Exited())
            if "torch.distributed" in sys.modules:
                # gloo's threads need the GIL to release a last collective's tensors, and abort
                # the process if they ask for it once Python is shutting down.
                time.sleep(_EXIT_DELAY)

    sys.excepthook = on_error
    atexit.register(on_exit)


def _report_event_files(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook that reports each TensorBoard event file that the rank opens for writing.

    TensorBoard writers reopen their file for each write, so no list of open files shows it.
    """
    if event == "open" and "tfevents" in str(args[0]) and args[2] & (os.O_WRONLY | os.O_RDWR):
        path = os.path.abspath(os.fsdecode(args[0]))
        if path not in _event_files:
            _event_files.add(path)
            report(events.TensorBoardOpened(path))


def _prepare_restart(run: RunFolder, attempt: int) -> None:
    """Separate this attempt from the earlier ones, and make a Trainer script resume."""
    from nblaunch.planning.checkpoints import last_checkpoint

    # torchrun keeps one store across restarts, so ranks would dial their dead peers' addresses.
    # Importing the module here would load torch before the program has set its variables.
    prefix = f"attempt-{attempt}"
    after_import("torch.distributed.rendezvous", lambda module: prefix_store_keys(module, prefix))
    if folder := os.environ.get(variables.TRAINER_OUTPUT):
        # A checkpoint from before this job's first rank started is an earlier job's.
        by_rank = events.RankEvents(run).refresh().processes.values()
        job_start = min((processes[0].time for processes in by_rank), default=0)
        if checkpoint := last_checkpoint(folder, since=job_start):
            sys.argv += ["--resume_from_checkpoint", checkpoint]


def _wait_for_debugger() -> None:
    """Pause this rank until a debugger attaches, for `--debug-rank`."""
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")  # a warning about frozen modules
    try:
        import debugpy
    except ImportError:
        raise LaunchError(
            "--debug-rank needs debugpy in the job's Python. Run: pip install 'nblaunch[debug]'"
        ) from None
    debugpy.configure(subProcess=False)  # each DataLoader worker would wait for a client too
    host, port = debugpy.listen(("127.0.0.1", 0))
    text = (
        f"Rank {own_rank()} waits for a debugger on {host}:{port} of {socket.gethostname()}. "
        f'In VS Code, attach with {{"type": "debugpy", "request": "attach", '
        f'"connect": {{"host": "{host}", "port": {port}}}}}.'
    )
    print(text, flush=True)
    report(events.Note(text))
    debugpy.wait_for_client()
