"""The hooks on transformers' Trainer: its resume, its count of steps and its logs."""

import os
from types import ModuleType
from typing import Any

from transformers.trainer_callback import TrainerCallback

from nblaunch.integrations.patching import after, before, hook
from nblaunch.integrations.pending import SHAPE
from nblaunch.integrations.state import HookState
from nblaunch.integrations.transformers import choose_checkpoint
from nblaunch.planning.checkpoints import last_checkpoint
from nblaunch.store.events import OutputFolder, report

_LOGS = "following Trainer's steps and logs"
_RATE = "learning_rate"


def install(module: ModuleType) -> None:
    after(module.Trainer, "__init__", _add_callback)
    before(module.Trainer, "train", _before_training)


@hook(_LOGS)
def _add_callback(state: HookState, trainer: Any, _: None) -> None:
    trainer.callback_handler.callbacks.insert(0, LaunchCallback())  # before those that print
    if trainer.lr_scheduler is not None:  # which makes Trainer ignore its arguments' schedule
        state.options.release(*SHAPE)


@hook("resuming Trainer")
def _before_training(
    state: HookState, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **keywords: Any
) -> Any:
    arguments = trainer.args
    folder = os.path.abspath(arguments.output_dir)
    report(OutputFolder(folder))
    if hasattr(arguments, "steps_per_generation"):  # its loader gives the prompts of many steps
        numbers = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
        state.steps.observer.stated_batch = numbers
    if given := resume_from_checkpoint:
        state.steps.checkpoint = last_checkpoint(folder) if given is True else str(given)
    if resume_from_checkpoint or any(args[:1]) or keywords.get("trial"):
        return None
    if state.options.is_read("resume") or not (found := choose_checkpoint(state.context, folder)):
        return None
    state.options.applied("resume", "Trainer", "Trainer resumes from", "the start", found)
    state.steps.checkpoint = found
    return (trainer, found, *args), keywords


class LaunchCallback(TrainerCallback):  # type: ignore[misc]
    """It returns None from every method, which leaves Trainer's control as it is."""

    offset = 0  # the steps of the Trainers that ran before this one

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _begin(self, state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _count(self.offset + state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        _log(self.offset + state.global_step, logs or {}, state.log_history)


@hook(_LOGS)
def _begin(state: HookState, callback: LaunchCallback, trainer_state: Any) -> None:
    steps = state.steps
    callback.offset = max(0, steps.count - trainer_state.global_step)
    steps.framework_length = callback.offset + trainer_state.max_steps
    steps.count_from(callback.offset + trainer_state.global_step)


@hook(_LOGS)
def _count(state: HookState, steps_done: int) -> None:
    """In fp16, Trainer also counts a step that the optimizer has skipped."""
    state.steps.count_from(steps_done)


@hook(_LOGS)
def _log(state: HookState, step: int, logs: dict[str, Any], history: list[Any]) -> None:
    values = {name: value for name, value in logs.items() if type(value) in (int, float)}
    values |= {name: value for name, value in logs.items() if getattr(value, "shape", 1) == ()}
    if _RATE in logs and state.steps.used_rates:
        values[_RATE] = state.steps.used_rates[0]
        if state.steps.rates.overrides:  # so that its other loggers have the real rate too
            for record in (logs, *history[-1:]):
                record[_RATE] = values[_RATE]
    if "train_runtime" in values and "train_loss" in values:
        values["train_loss_mean"] = values.pop("train_loss")
    state.log(step, values)
