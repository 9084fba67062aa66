"""The launchers that we know, and whether some words are a call of one."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Launcher:
    engine: str
    package: str
    module: str  # `python -m` this is the launcher
    programs: tuple[str, ...] = ()
    subcommand: tuple[str, ...] = ()
    parser: str = ""  # the module whose flags it takes, if not its own


TORCHRUN = Launcher(
    engine="torchrun", package="torch", module="torch.distributed.run", programs=("torchrun",)
)
ACCELERATE = Launcher(
    engine="accelerate",
    package="accelerate",
    module="accelerate.commands.launch",
    programs=("accelerate-launch",),
)
LAUNCHERS = (
    TORCHRUN,
    Launcher(engine="torchrun", package="torch", module="torch.distributed.launch"),
    ACCELERATE,
    Launcher(
        engine="accelerate",
        package="accelerate",
        module="accelerate.commands.accelerate_cli",
        programs=("accelerate",),
        subcommand=("launch",),
        parser=ACCELERATE.module,
    ),
    Launcher(
        engine="deepspeed",
        package="deepspeed",
        module="deepspeed.launcher.runner",
        programs=("deepspeed", "ds"),
    ),
)

_PYTHON = re.compile(r"python[\d.]*t?")
_PYTHON_FLAG = re.compile(r"-[bBdEiIOPqsSuv]+|-[WX].+")


@dataclass(frozen=True)
class Call:
    launcher: Launcher
    head: tuple[
        str, ...
    ]  # up to the launcher's own arguments: `python -u -m …`, `accelerate launch`
    rest: tuple[str, ...]

    @property
    def by_path(self) -> bool:
        return os.sep in self.head[0]

    def python(self, cwd: str, environ: Mapping[str, str]) -> str | None:
        """The Python of a launcher that is given by path."""
        if not self.by_path:
            return None
        path = os.path.join(cwd, os.path.expanduser(self.head[0]))
        if _PYTHON.fullmatch(os.path.basename(path)):
            return path
        try:
            with open(path, "rb") as file:
                line = os.fsdecode(file.readline(4096))
        except OSError:
            return None
        for word in line.removeprefix("#!").split()[:3]:
            if _PYTHON.fullmatch(os.path.basename(word)):
                return shutil.which(word, path=environ.get("PATH"))
        # pip writes a shell preamble where the path of the Python is long or has a space.
        return shutil.which("python", path=os.path.dirname(os.path.realpath(path)))

    def start(self, python: str) -> list[str]:
        """The head to run. A bare name means the launcher of the job's Python."""
        if self.by_path:
            return [os.path.expanduser(self.head[0]), *self.head[1:]]
        if _PYTHON.fullmatch(self.head[0]):
            return [python, *self.head[1:]]
        return [python, "-m", self.launcher.module, *self.launcher.subcommand]


def recognise(words: Sequence[str]) -> Call | None:
    """The launcher call that these words are, if they are one."""
    size, module = 0, None
    if words and _PYTHON.fullmatch(os.path.basename(words[0])):
        size = 1
        while size < len(words) and (
            words[size] in ("-W", "-X") or _PYTHON_FLAG.fullmatch(words[size])
        ):
            size += 2 if words[size] in ("-W", "-X") else 1
        if tuple(words[size : size + 1]) == ("-m",):
            size += 1
            module = "".join(words[size : size + 1])
        elif size < len(words) and words[size].startswith("-m"):
            module = words[size][2:]
    program = os.path.basename(words[size]) if module is None and size < len(words) else None
    for launcher in LAUNCHERS:
        end = size + 1 + len(launcher.subcommand)
        named = module == launcher.module or program in launcher.programs
        if named and tuple(words[size + 1 : end]) == launcher.subcommand:
            return Call(launcher, tuple(words[:end]), tuple(words[end:]))
    return None


def is_launcher_call(words: Sequence[str]) -> bool:
    """Whether these words start ranks. `accelerate config` and `torchrun --help` do not."""
    call = recognise(words)
    return call is not None and call.rest[:1] not in (("-h",), ("--help",), ("--version",))
