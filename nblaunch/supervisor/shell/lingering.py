"""Tells work that a script left in the background from daemons that it merely left behind."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence

from nblaunch.engines.launchers import is_launcher_call

_SHELL = re.compile(r"(ba|da|z|k)?sh")
_PYTHON = re.compile(r"python[\d.]*t?")
_MOMENT = 3.0  # for a command to start, or a `tee` to finish


def patience(words: Sequence[str], script: Sequence[str], launched: bool) -> float:
    """How many seconds after the script's end a process keeps the job alive.

    `script` is the command of the script's own shell, which its subshells share. Before any
    launcher has been called, what is left is likely to be the work itself, or on its way to it.
    """
    program = os.path.basename(words[0]) if words else ""
    if is_launcher_call(words):
        return math.inf
    if _PYTHON.fullmatch(program) and any(word.endswith(".py") for word in words) and not launched:
        return math.inf
    if not _SHELL.fullmatch(program):
        return _MOMENT
    if launched:
        return 10.0
    return 30.0 if words == script or "-c" in words else 3600.0
