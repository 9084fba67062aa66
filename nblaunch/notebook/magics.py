"""`%%launch` and `%launch`."""

from __future__ import annotations

import keyword
import os
import sys
from collections.abc import Mapping
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand

from nblaunch import views
from nblaunch.client import launching
from nblaunch.client.drafts import Draft
from nblaunch.client.job import Job
from nblaunch.engines.flags import launcher_arity
from nblaunch.errors import OptionError
from nblaunch.notebook import completion, words
from nblaunch.spec.line import Line, read_line
from nblaunch.spec.options import MAGICS, describe, table_for
from nblaunch.supervisor.warm import link

USAGE = """Start a torchrun or Accelerate job in the background, and watch it live.

  %%launch [options] [-- argv]        this cell's Python on every rank
  %%launch --shell [options]          this cell as a bash launch script
  %launch [options] train.py args     a script, or -m module, or run.sh
  %launch [options] torchrun ...      a torchrun, accelerate or deepspeed command, as typed

{expr} and $VAR are filled in. torchrun's and Accelerate's own flags may stand among the options.
"""


def register(shell: Any) -> None:
    def launch(line: str, cell: str | None = None, local_ns: Any = None) -> None:
        _launch(shell, line, cell, {**shell.user_ns, **(local_ns or {})})

    launch.__doc__ = f"{USAGE}\n{describe(table_for(MAGICS))}"
    if "launch" not in shell.magics_manager.magics["cell"]:
        completion.register(shell)
        shell.events.register("post_run_cell", _WarmUp())
    shell.register_magic_function(no_var_expand(needs_local_scope(launch)), "line_cell", "launch")
    link.ensure(os.environ)


class _WarmUp:
    """A library that the notebook has imported is one that its jobs are about to use."""

    def __init__(self) -> None:
        self._waiting = {"accelerate", "transformers"}

    def __call__(self, result: object) -> None:
        if imported := self._waiting & sys.modules.keys():
            self._waiting -= imported
            link.ensure(os.environ, imported)


def _launch(shell: Any, text: str, cell: str | None, namespace: Mapping[str, Any]) -> None:
    if cell is not None:
        text, cell = words.join_continued(text, cell)
    typed = words.split(text, namespace)
    line = read_line(typed, MAGICS, launcher_arity)
    variable = line.door.variable
    if variable and (not variable.isidentifier() or keyword.iskeyword(variable)):
        raise OptionError(f"--as takes the name of a Python variable, not {variable!r}.")
    if cell is not None and line.rest and "--" not in typed:
        raise OptionError(
            f"%%launch runs the cell, so {line.rest[0]!r} has no place on its line. Put the "
            "cell's own arguments after --, or launch a script with %launch."
        )
    outcome = launching.carry_out(_draft(shell, line, cell))
    if variable:
        shell.user_ns[variable] = outcome
    if isinstance(outcome, Job) and line.options.wait:
        launching.wait_for(outcome)
    else:
        views.display(outcome)


def _draft(shell: Any, line: Line, cell: str | None) -> Draft:
    # The front end's id for the cell stays the same when the cell is edited.
    cell_id = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId", "")
    if cell is None:
        if line.door.shell:
            raise OptionError(
                "--shell is for a cell: %%launch --shell. For a file, use %launch run.sh."
            )
        return launching.program_draft(line.rest, line.options, cell_id)
    if line.door.shell:
        return launching.shell_draft(cell, line.rest, line.options, cell_id)
    return launching.cell_draft(
        cell, line.rest, line.options, shell.user_ns, shell.compile.flags, cell_id
    )
