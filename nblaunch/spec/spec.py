"""A spec: what to run, and the options to run it with."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nblaunch.spec.code import CodeFacts
from nblaunch.spec.options import Options

Form = Literal["cell", "function", "script", "module", "command", "program", "shell", "group"]
DEFAULT_GRACE = 5.0


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is launched.

    form      entry                                   args
    cell      "cell"                                  the words after `--`
    function  its name                                none: they are shipped with it
    script    the path of a Python file               the program's
    module    its dotted name                         the program's
    command   the first word, such as "torchrun"      all the words after it
    program   a name on PATH, such as "trl"           the program's
    shell     the path of a bash script, or "cell"    the script's
    group     "group"                                 none: it runs the cells of a `--group`
    """

    form: Form
    entry: str
    args: tuple[str, ...] = ()
    source: str | None = None  # the text of a cell or a function
    code: CodeFacts | None = None  # of a cell or a function, unless an earlier release launched it
    first_line: int = 1  # of a cell's source in its editor, where the magic's line comes first
    arguments: dict[str, str] = field(default_factory=dict)  # of a function, each in a few words

    @property
    def numbered_source(self) -> str:
        """The source, after blank lines that give it the editor's line numbers."""
        return "\n" * (self.first_line - 1) + (self.source or "")

    @property
    def shipped(self) -> bool:
        """Whether the code comes from the notebook, and is in the run folder."""
        return self.form in ("cell", "function", "group")


@dataclass(frozen=True, kw_only=True)
class Spec:
    target: Target
    folder: str  # where it was launched from; `jobs()` lists by it
    options: Options = field(default_factory=Options)

    @property
    def is_group(self) -> bool:
        """Whether this is the job that keeps a group's ranks alive, and not one of its cells."""
        return self.target.form == "group"

    @property
    def grace(self) -> float:
        """The seconds between SIGTERM and SIGKILL."""
        return DEFAULT_GRACE if self.options.stop_grace is None else self.options.stop_grace

    def updated(self, **changes: Any) -> Spec:
        return replace(self, options=self.options.updated(changes))


def working_folder(spec: Spec) -> str:
    cwd = spec.options.cwd
    return os.path.join(spec.folder, os.path.expanduser(cwd)) if cwd else spec.folder
