"""`%%launch` and `%launch`."""

import keyword
import os
import sys
from collections.abc import Mapping
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand

from nblaunch.client import submission, viewer
from nblaunch.client.job import Job, carry_out, wait_for
from nblaunch.client.submission import Submission
from nblaunch.compat import colab
from nblaunch.compat.ipython import enable_display_methods
from nblaunch.errors import OptionError
from nblaunch.forkserver.client import start_forkserver
from nblaunch.launchers.flags import launcher_arity
from nblaunch.notebook import completion, words
from nblaunch.spec.choices import TypedLine
from nblaunch.spec.line import Line, read_line
from nblaunch.spec.options import MAGICS, describe, table_for
from nblaunch.views.viewer import install_viewer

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

    install_viewer()
    enable_display_methods(shell)
    launch.__doc__ = f"{USAGE}\n{describe(table_for(MAGICS))}"
    if "launch" not in shell.magics_manager.magics["cell"]:
        completion.register(shell)
        shell.events.register("post_run_cell", _Preloader())
    shell.register_magic_function(no_var_expand(needs_local_scope(launch)), "line_cell", "launch")
    start_forkserver(os.environ)


class _Preloader:
    """After each cell, has the forkserver import the libraries that the notebook has imported."""

    def __init__(self) -> None:
        self._waiting = {"accelerate", "transformers"}

    def __call__(self, result: object) -> None:
        if imported := self._waiting & sys.modules.keys():
            self._waiting -= imported
            start_forkserver(os.environ, imported)


def _launch(shell: Any, text: str, cell: str | None, namespace: Mapping[str, Any]) -> None:
    if cell is not None:
        text, cell = words.join_continued(text, cell)
    typed = words.split(text, namespace)
    line = read_line(typed, MAGICS, launcher_arity)
    variable = line.frontend.variable
    if variable and (not variable.isidentifier() or keyword.iskeyword(variable)):
        raise OptionError(f"--as takes the name of a Python variable, not {variable!r}.")
    if cell is not None and line.rest and "--" not in typed:
        raise OptionError(
            f"%%launch runs the cell, so {line.rest[0]!r} has no place on its line. Put the "
            "cell's own arguments after --, or launch a script with %launch."
        )
    target = _submission(shell, line, cell, first_line=text.count("\n") + 2)
    target.typed_line = _typed_line(text, line)
    outcome = carry_out(target, wait=False)
    if variable:
        shell.user_ns[variable] = outcome
    if isinstance(outcome, Job) and line.options.wait:
        wait_for(outcome)
    else:
        viewer.current.display(outcome)


def _typed_line(text: str, line: Line) -> TypedLine:
    spans = words.spans(text)
    return TypedLine(
        text, tuple((key, spans[at[0]][0], spans[at[-1]][1]) for key, at in line.positions)
    )


def _submission(shell: Any, line: Line, cell: str | None, first_line: int) -> Submission:
    request = getattr(shell, "parent_header", {})
    cell_id, typed = colab.cell_id(request), request.get("content", {}).get("code", "")
    first_line += typed.removesuffix(typed.lstrip()).count("\n")  # IPython drops those blank lines
    if cell is None:
        if line.frontend.shell:
            raise OptionError(
                "--shell is for a cell: %%launch --shell. For a file, use %launch run.sh."
            )
        return submission.program_submission(line.rest, line.options, cell_id)
    if line.frontend.shell:
        return submission.shell_submission(cell, line.rest, line.options, cell_id, first_line)
    return submission.cell_submission(
        cell, line.rest, line.options, shell.user_ns, shell.compile.flags, cell_id, first_line
    )
