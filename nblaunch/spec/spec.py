"""A spec: what to run, and the options to run it with."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nblaunch.spec.options import Options

Form = Literal["cell", "function", "script", "module", "command", "shell"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is launched.

    form      entry                                   args
    cell      "cell"                                  the words after `--`
    function  its name                                none: they are shipped with it
    script    the path of a Python file               the program's
    module    its dotted name                         the program's
    command   the first word, such as "torchrun"      all the words after it
    shell     the path of a bash script, or "cell"    the script's
    """

    form: Form
    entry: str
    args: tuple[str, ...] = ()
    source: str | None = None  # the text of a cell or a function

    @property
    def shipped(self) -> bool:
        """Whether the code comes from the notebook, and lies in the run folder."""
        return self.form in ("cell", "function")


@dataclass(frozen=True, kw_only=True)
class Spec:
    target: Target
    folder: str  # where it was launched from; `jobs()` lists by it
    options: Options = field(default_factory=Options)

    @property
    def is_group(self) -> bool:
        """Whether this is the job that keeps a group's ranks alive, and not one of its cells."""
        return (self.target.form, self.target.entry) == ("cell", "group")

    def updated(self, **changes: Any) -> Spec:
        return replace(self, options=self.options.updated(changes))
