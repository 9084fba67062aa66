"""Turns the hooks on for a job, and connects them to `config()` and to the writer of metrics."""

import functools
import os
from typing import Any

from nblaunch.integrations import hooks, patching
from nblaunch.integrations.announced_end import AnnouncedEnd
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.pending import VARIABLE
from nblaunch.integrations.state import HookState
from nblaunch.rank import configuration, metrics
from nblaunch.shipping.variables import NO_EDITS, VariableEdits
from nblaunch.spec import variables
from nblaunch.training import loop_saver

_state: HookState | None = None


def start(context: RankContext) -> None:
    """A group's rank calls it again for each cell."""
    global _state
    end = AnnouncedEnd(context, _flush)
    saver = loop_saver.LoopSaver(
        end, functools.partial(_write_checkpoint, context), configuration.is_used
    )
    loop_saver.use(saver)
    _state = HookState(context, configuration.options_read, metrics.log_to, end, earlier=_state)
    _state.before_step = saver.before_step
    patching.activate(_state if context.hooks else None)
    if context.hooks:
        hooks.install()
    if os.environ.get(variables.TRIAL):
        from nblaunch.rank.trial import start_trial

        start_trial(_state)


def _write_checkpoint(context: RankContext, step: int, objects: dict[str, Any]) -> None:
    """With no `keep`: the program's own checkpoints may be those of its best model."""
    from nblaunch.training.checkpoints import write  # which imports torch

    write(context, step, None, objects)


def _flush() -> None:
    metrics.reset()
    hooks.finish()


def steps_done() -> int | None:
    return _state.steps_done if _state else None


def variable_edits() -> VariableEdits:
    """The new values that the plan has for the program's variables."""
    if _state is None:
        return NO_EDITS
    context, options = _state.context, _state.options

    def applied(name: str, where: str, old: object, new: object) -> None:
        options.applied(context.variables[name], VARIABLE, where, old, new)

    return VariableEdits(
        {name: context.value_of(o) for name, o in context.variables.items()}, applied
    )
