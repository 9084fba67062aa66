"""Tells work that a script left in the background from daemons that it merely left behind."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence

from nblaunch.engines.launchers import is_launcher_call
from nblaunch.supervisor.shell.stage import CALL

_SHELL = re.compile(r"(ba|da|z|k)?sh")
_PYTHON = re.compile(r"python[\d.]*t?", re.IGNORECASE)
_SERVER = re.compile(r"(tensorboard|http\.server|jupyter|mlflow|wandb|gpustat|nvitop)\b(?!\.py)")
_MOMENT = 3.0  # for a command to start, or a `tee` to finish


def patience(words: Sequence[str], script: Sequence[str], launched: bool) -> float:
    """How many seconds after the script's end a process keeps the job alive.

    `script` is the command of the script's own shell, which its subshells share. Before any
    launcher has been called, what is left is likely to be the work itself, or on its way to it.
    """
    if is_launcher_call(words) or any(word.endswith(CALL) for word in words):
        return math.inf
    program, *names = [os.path.basename(word) for word in words[:3]] or [""]
    is_shell = bool(_SHELL.fullmatch(program))
    if not (is_shell or _PYTHON.fullmatch(program)) or any(map(_SERVER.match, names)):
        return _MOMENT
    if launched:
        return 10.0
    if words == script or "-c" in names:
        return 30.0
    return 3600.0 if is_shell else math.inf
