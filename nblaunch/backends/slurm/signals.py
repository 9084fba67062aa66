"""Gets Slurm's signals to one process of a node, which decides what the job's processes get.

Under `proctrack/cgroup`, Slurm signals only the task. Under `proctrack/linuxproc` it also signals
the task's descendants, and would end the launcher and the DataLoader workers before a rank could
save. So the job runs below an orphan of the task, to which the task sends each signal's number.
"""

import os
import re
import signal
import socket
import threading
from collections.abc import Callable

from nblaunch.system.files import bytes_of
from nblaunch.system.log import log_failure, logger
from nblaunch.system.processes import ProcessId, all_processes, subtrees
from nblaunch.system.termination import terminate

TERMINATING = (signal.SIGTERM, signal.SIGHUP)
_RECEIVED = (
    *(*TERMINATING, signal.SIGTSTP, signal.SIGCONT, signal.SIGINT, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)


class TaskSignals:
    """In the orphan: the signals that the task gets. If the task is killed, so is the job."""

    def __init__(self, task: socket.socket) -> None:
        self._task = task

    def listen(self, on_signal: Callable[[signal.Signals], None]) -> None:
        """`on_signal` is called in a thread, also for the signals that have come already."""
        threading.Thread(target=self._receive, args=(on_signal,), daemon=True).start()

    def _receive(self, on_signal: Callable[[signal.Signals], None]) -> None:
        while number := self._task.recv(1):
            with log_failure("act on a signal"):
                on_signal(signal.Signals(number[0]))
        terminate(descendants)
        os._exit(1)


def run_in_orphan(run_job: Callable[[TaskSignals], int]) -> int:
    """In the task. Returns the exit code that `run_job` returns, or 1 if its process dies."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    signal.set_wakeup_fd(ours.fileno())
    for number in _RECEIVED:  # ignoring one instead would last across exec, into the ranks
        signal.signal(number, lambda *_: None)
    if not (child := os.fork()):
        try:
            signal.set_wakeup_fd(-1)
            ours.close()
            os.setsid()
            if not os.fork():
                theirs.send(bytes([run_job(TaskSignals(theirs))]))
        except Exception:
            logger.exception("The node's task failed")
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(child, 0)
    ours.setblocking(True)
    try:
        return (ours.recv(1) or b"\1")[0]
    except ConnectionResetError:  # it died with a signal's number unread
        return 1


def descendants() -> list[ProcessId]:
    own = os.getpid()
    return [process.id for process in subtrees([own], all_processes()) if process.pid != own]


def has_handler(process: ProcessId, number: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", bytes_of(f"/proc/{process.pid}/status"), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
