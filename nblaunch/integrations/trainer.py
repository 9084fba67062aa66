"""The hooks on transformers' Trainer: its resume, its last checkpoint, its steps and its logs."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from nblaunch.integrations.announced_end import SAVING
from nblaunch.integrations.patching import after, before, hook
from nblaunch.integrations.pending import SHAPE
from nblaunch.integrations.state import HookState
from nblaunch.integrations.transformers import choose_checkpoint, own_checkpoint
from nblaunch.planning.checkpoints import TRAINING_FILE, last_checkpoint
from nblaunch.store.events import Noticed, OutputFolder, report

_LOGS = "following Trainer's steps and logs"
_RATE = "learning_rate"
_ONLY_WEIGHTS = (
    "Trainer has resumed from {}, which has only the weights, so the optimizer and the schedule "
    "have started again. Leave out save_only_model to resume exactly."
)


def install(module: ModuleType) -> None:
    after(module.Trainer, "__init__", _add_callback)
    before(module.Trainer, "train", _before_training)
    after(CallbackHandler, "on_save", _after_saving)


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
    if any(args[:1]) or keywords.get("trial"):  # a search of hyperparameters
        return None
    state.end.report_can_save()
    given = resume_from_checkpoint
    continues = bool(given and state.trainings[folder])  # the training before it
    state.trainings[folder] += not continues
    training = state.trainings[folder] - 1
    if given or state.options.is_read("resume"):
        found = own_checkpoint(state.context, folder, training)  # it is past the program's choice
    else:
        found = choose_checkpoint(state.context, folder, training)
    if given is True:  # for which Trainer would also take a partly written checkpoint
        given = last_checkpoint(folder, training=training) or True
    if found and not (isinstance(given, str) and os.path.abspath(given) == found):
        state.options.applied(
            "resume", "Trainer", "Trainer resumes from", given or "the start", found
        )
    if not (checkpoint := found or given) or checkpoint is True:
        return None
    if found and state.steps.count and not continues:  # its steps follow the earlier trainings'
        state.steps.count_from(state.steps.count + int(found.rpartition("-")[2]))
    state.steps.checkpoint = str(checkpoint)
    if arguments.save_only_model and not any(Path(checkpoint).glob("rng_state*")):
        report(Noticed("not-resumed", _ONLY_WEIGHTS.format(checkpoint)))
    return (trainer, checkpoint, *args), keywords


class LaunchCallback(TrainerCallback):  # type: ignore[misc]
    """It changes Trainer's control only to have a checkpoint saved before the job's end."""

    offset = 0  # the steps of the Trainers that ran before this one
    asked_at: int | None = None  # the step whose checkpoint is to be the last
    answer: tuple[int, str] | None = None  # the step of that checkpoint, and why it is missing

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _begin(self, state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _count(self.offset + state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A checkpoint after an epoch's last step would resume past that epoch's evaluation.
        if _is_announced() and state.epoch % 1:
            _ask_for_checkpoint(self, args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _ask_for_checkpoint(self, args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _add_checkpoint(self, args, state)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        _log(self.offset + state.global_step, logs or {}, state.log_history)


@hook(SAVING)
def _is_announced(state: HookState) -> bool:
    return state.end.count_step()


@hook(SAVING)
def _ask_for_checkpoint(
    state: HookState, callback: LaunchCallback, arguments: Any, trainer_state: Any, control: Any
) -> None:
    """After its last step the program is left to finish: a resumed Trainer would make one more."""
    is_over = control.should_training_stop or trainer_state.global_step >= trainer_state.max_steps
    if state.end.is_announced and not is_over:
        callback.asked_at = trainer_state.global_step
        control.should_save, arguments.save_only_model = True, False


@hook(SAVING)
def _add_checkpoint(
    state: HookState, callback: LaunchCallback, arguments: Any, trainer_state: Any
) -> None:
    step, folder = trainer_state.global_step, os.path.abspath(arguments.output_dir)
    checkpoint, error = Path(folder, f"checkpoint-{step}"), ""
    if arguments.should_save and not checkpoint.is_dir():
        error = f"save_total_limit has removed it, as {folder} has checkpoints of later steps."
    elif arguments.should_save and (training := state.trainings[folder] - 1) > 0:
        (checkpoint / TRAINING_FILE).write_text(str(training))
    elif arguments.should_save:
        (checkpoint / TRAINING_FILE).unlink(missing_ok=True)
    if step == callback.asked_at:
        callback.answer = callback.offset + step, error


@hook(SAVING)
def _after_saving(state: HookState, handler: Any, control: Any) -> None:
    """By now the program's callbacks have added their own files."""
    for callback in handler.callbacks:
        if isinstance(callback, LaunchCallback) and callback.answer:
            answer, callback.answer = callback.answer, None
            if not control.should_training_stop:  # as an evaluation at this step may have decided
                state.end.answer(*answer)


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
