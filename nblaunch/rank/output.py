"""Sends a rank's stdout and stderr to its log, in the order in which they are written."""

import errno
import fcntl
import functools
import os
import sys
import termios
import time
from typing import Any, TextIO

from nblaunch.spec import variables
from nblaunch.store.events import own_rank, run_folder
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.system.files import open_for_append

_RELAY_TIMEOUT = 1.0  # the relay stands still while the script's own pipe is full
_EMPTY = bytes(4)
_NOT_THE_LOG = (errno.EPIPE, errno.EAGAIN, errno.EBADF)  # a pipe or a closed stream gives these


def redirect_output(run: RunFolder) -> None:
    outputs = _from_relay() or [open_for_append(run.log(f"rank-{own_rank()}")) for _ in (1, 2)]
    _record_failed_writes(sys.__stdout__)
    _record_failed_writes(sys.__stderr__)
    if not os.path.sameopenfile(*outputs):
        _write_after(sys.stdout, os.dup(outputs[1]))
        _write_after(sys.stderr, os.dup(outputs[0]))
    for stream, output in enumerate(outputs, 1):
        os.dup2(output, stream)
        os.close(output)


def _from_relay() -> list[int]:
    """Pipes that lead to the log, and to where a bash script has redirected the launcher."""
    if variables.RELAY not in os.environ:
        return []
    from nblaunch.system.channel import Channel

    try:
        with Channel.connect(os.environ[variables.RELAY]) as relay:
            relay.send(own_rank())
            return relay.receive_descriptors(2)
    except OSError:  # the launcher call has been killed
        return []


@functools.cache  # a group's rank comes here for each cell
def _record_failed_writes(stream: Any) -> None:
    """The program may never show the error: `logging`, for one, goes on after it."""
    buffer = stream.buffer
    write = buffer.write

    def write_or_record(data: bytes) -> Any:
        try:
            written = write(data)
            # Unbuffered text that is cut short would lose its end with no error.
            while type(data) is bytes and written and written < len(data):
                written += write(data[written:]) or 0
        except OSError as error:
            if error.errno not in _NOT_THE_LOG:
                record_loss(run_folder(), "logs", error.errno)
            raise
        return written

    buffer.write = write_or_record


def _write_after(stream: TextIO, other_pipe: int) -> None:
    """Two pipes keep no order between them. So a write waits until the other one has been read."""
    buffer: Any = stream.buffer
    write = buffer.write

    def write_in_order(data: bytes) -> Any:
        deadline = time.monotonic() + _RELAY_TIMEOUT
        while _has_data(other_pipe) and time.monotonic() < deadline:
            time.sleep(0.0002)
        return write(data)

    buffer.write = write_in_order


def _has_data(pipe: int) -> bool:
    try:
        return fcntl.ioctl(pipe, termios.FIONREAD, _EMPTY) != _EMPTY
    except OSError:  # a forked child may have closed every descriptor
        return False
