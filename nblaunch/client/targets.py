"""Works out what was named to be launched."""

from __future__ import annotations

import inspect
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from nblaunch.engines.launchers import recognise
from nblaunch.errors import OptionError
from nblaunch.spec.spec import Target

_PYTHON = re.compile(r"python[\d.]*")
_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?#!.*\b(ba|z|da)?sh\b")


def words_of(target: str | os.PathLike[str] | Sequence[Any], cwd: str) -> list[str]:
    """A string is one path if such a file exists, and otherwise a command line."""
    if isinstance(target, os.PathLike):
        return [os.fspath(target)]
    if not isinstance(target, Sequence):
        raise OptionError(f"Cannot launch {target!r}. Give a function, a path or a command.")
    if not isinstance(target, str):
        return list(map(str, target))
    if os.path.exists(os.path.join(cwd, target)):
        return [target]
    try:
        return shlex.split(target.replace("\\\n", ""))
    except ValueError as error:
        raise OptionError(f"Cannot read the command: {str(error).lower()}.") from None


def read_target(words: Sequence[str], cwd: str) -> tuple[Target, dict[str, str]]:
    """The target, and the `VAR=value` words before it."""
    rest, env = list(words), {}
    while rest and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", rest[0], re.DOTALL)):
        env[assignment[1]] = assignment[2]
        rest.pop(0)
    if not rest:
        raise OptionError("Name what to launch: a script, -m module, or a torchrun command.")
    first, args = os.path.expanduser(rest[0]), tuple(rest[1:])
    program = os.path.basename(first)
    if recognise(rest) or program == "accelerate":  # the plan refuses its other subcommands
        return Target(form="command", entry=first, args=args), env
    if _PYTHON.fullmatch(program):
        raise OptionError(
            f"Leave out {first}: name the script, or -m module. --python picks an interpreter."
        )
    if first in ("-m", "--module"):
        if not args:
            raise OptionError("-m needs the name of a module.")
        return Target(form="module", entry=args[0], args=args[1:]), env
    if first in ("bash", "sh") and args and not args[0].startswith("-"):
        return Target(form="shell", entry=args[0], args=args[1:]), env
    if first.startswith("-"):
        raise OptionError(f"Cannot launch {first}. Give options by keyword, and then the target.")
    shell = _is_shell_script(os.path.join(cwd, first))
    return Target(form="shell" if shell else "script", entry=first, args=args), env


def function_target(function: Callable[..., Any]) -> Target:
    inner = getattr(function, "func", function)  # a partial's
    try:
        source = inspect.getsource(inner)
    except (OSError, TypeError):
        source = None
    name = getattr(inner, "__name__", type(inner).__name__)
    return Target(form="function", entry=name.strip("<>"), source=source)


def _is_shell_script(path: str) -> bool:
    if path.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        return True
    try:
        with open(path, "rb") as file:
            return not path.endswith(".py") and bool(_SHEBANG.match(file.readline(200)))
    except OSError:
        return False
