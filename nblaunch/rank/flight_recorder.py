"""Adds the rank's unfinished collective to each stack that it writes.

A handler in C writes the stack. Python's own handlers would not run during a collective, so a
thread looks for new stacks.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType

from nblaunch.compat.flight_recorder import oldest_unfinished, recorders
from nblaunch.diagnosis import collectives

_POLL_INTERVAL, _WRITING_TIME = 0.2, 0.02  # seconds


def follow_stacks(stack_file: int, torch: ModuleType) -> None:
    """`stack_file` is the descriptor to which the stacks are appended."""
    if dumps := recorders(torch):
        arguments = stack_file, os.fstat(stack_file).st_size, dumps
        name = "nblaunch-flight-recorder"
        threading.Thread(target=_answer, args=arguments, name=name, daemon=True).start()


def _answer(stack_file: int, size: int, dumps: list[Callable[[], bytes]]) -> None:
    while True:
        time.sleep(_POLL_INTERVAL)
        with contextlib.suppress(OSError):  # the supervisor reports a full disk
            if os.fstat(stack_file).st_size > size:
                time.sleep(_WRITING_TIME)  # for the rest of the stack
                line = f"\n{collectives.PREFIX}{_describe(dumps)}\n"
                os.write(stack_file, line.encode(errors="replace"))
                size = os.fstat(stack_file).st_size


def _describe(dumps: list[Callable[[], bytes]]) -> str:
    try:
        collective = oldest_unfinished(dumps)
    except Exception:  # the recorder is off, has another format, or its GPU has failed
        return collectives.UNKNOWN
    return collectives.describe(collective) if collective else collectives.NONE
