"""Gives `--output-dir` and `--resume` to a program in its own flags."""

from __future__ import annotations

import os

from nblaunch.dialects.dialect import Dialect, Refused, put
from nblaunch.planning.checkpoints import last_checkpoint
from nblaunch.spec.options import Options
from nblaunch.spec.settings import Arguments


def output_dir(
    arguments: Arguments, dialect: Dialect | None, options: Options, cwd: str
) -> str | None:
    """The folder for checkpoints, if an option or the program's own flag names one."""
    keys, default = (dialect.output, dialect.default_output) if dialect else ((), None)
    typed = arguments.get(key) if (key := arguments.find(*keys)) else default
    folder = _absolute(typed, cwd) if isinstance(typed, str) else None
    if options.output_dir and (chosen := _absolute(options.output_dir, cwd)) != folder:
        if dialect and keys:
            put(arguments, keys, chosen, add=dialect.resume is not None)
        return chosen
    return folder


def resume(arguments: Arguments, dialect: Dialect | None, folder: str | None) -> str | None:
    """Add the program's own resume flag. Gives the reason, if that cannot be done."""
    if dialect is None or dialect.resume is None:
        return ""
    if folder is None:
        return "its checkpoints are in no known folder, so give --output-dir too"
    try:
        dialect.resume(arguments, last_checkpoint(folder))
    except Refused as reason:
        return str(reason)
    return None


def _absolute(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))
