"""Resumes Lightning's Trainer, and has it save when the job's end is announced.

Lightning's checkpoints may lie anywhere, so each job lists its own in its output folder. They hold
no random state and no position in the data: for the last one, each rank saves those beside it.
"""

import contextlib
import functools
import inspect
import os
import pickle
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nblaunch.compat import lightning as compat
from nblaunch.integrations.announced_end import SAVING, first_line
from nblaunch.integrations.context import RankContext, job_name
from nblaunch.integrations.patching import after, before, hook
from nblaunch.integrations.random_state import random_state, set_random_state
from nblaunch.integrations.state import HookState
from nblaunch.spec.codec import decode, encode
from nblaunch.store.events import Saved, report
from nblaunch.system.files import Tail, append_line, bytes_of, stat_of

_RESUMING = "resuming Lightning"
_LIST = "lightning.jsonl"


@dataclass(frozen=True)
class ListedCheckpoint:
    path: str
    fit: int  # how many calls of `fit` came before the one that saved it
    time: float


@dataclass(frozen=True)
class DataPosition:
    """Of one rank."""

    world_size: int
    batches: int  # that are done in the epoch
    epoch_state: Any  # the random state from which the epoch's order was drawn
    state: Any


@dataclass
class _Fit:
    number: int
    step: int | None = None  # Lightning's count, after the latest batch
    epoch_state: Any = None
    resumed: DataPosition | None = None  # until its epoch has begun
    has_position: bool = False


_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()  # by Trainer


def install(module: ModuleType) -> None:
    trainer, save = module.Trainer, module.Trainer.save_checkpoint

    @functools.wraps(save)
    def save_checkpoint(
        self: Any, filepath: Any, weights_only: Any = None, *a: Any, **k: Any
    ) -> Any:
        result = save(self, filepath, weights_only, *a, **k)
        if not weights_only:
            _add_to_list(self, filepath)
        return result

    fit_loop, epoch_loop = compat.loop_classes(module.__name__)
    trainer.save_checkpoint = save_checkpoint
    before(trainer, "fit", functools.partial(_before_fit, inspect.signature(trainer.fit)))
    before(epoch_loop, "on_run_start", _before_epoch)
    after(epoch_loop, "on_run_start", _find_position)
    after(epoch_loop, "on_advance_end", _after_batch)
    before(fit_loop, "on_advance_end", _before_epoch_end)
    after(fit_loop, "on_advance_end", _after_epoch)


@hook(_RESUMING)
def _before_fit(state: HookState, signature: inspect.Signature, /, *args: Any, **more: Any) -> Any:
    try:
        call = signature.bind(*args, **more)
    except TypeError:  # which `fit` raises too
        return None
    context, trainer, given = state.context, args[0], call.arguments.get("ckpt_path")
    fit = _fits[trainer] = _Fit(state.trainings[_LIST])
    state.trainings[_LIST] += 1
    state.end.report_can_save()
    _leave_requeue_to_the_job(state, trainer)
    found = _last_listed(context, job_name(), fit.number) if context.attempt else None
    if not found and context.resume and not (given or state.options.is_read("resume")):
        found = _of_an_earlier_job(context, fit.number)
    if not found:
        return None
    state.options.applied("resume", "Trainer", "Trainer resumes from", given or "the start", found)
    call.arguments["ckpt_path"] = found
    if "weights_only" in signature.parameters and call.arguments.get("weights_only") is None:
        call.arguments["weights_only"] = False  # or it refuses hyperparameters that are objects
    return call.args, call.kwargs


def _leave_requeue_to_the_job(state: HookState, trainer: Any) -> None:
    """Without torchrun, Lightning sees Slurm, and would run `scontrol requeue` at SIGUSR1."""
    environment = compat.cluster_environment(trainer)
    if getattr(environment, "auto_requeue", False) and state.end.options().requeue:
        environment.auto_requeue = False


def _folder(context: RankContext) -> Path:
    return Path(context.output_dir, "checkpoints").absolute()


def _last_listed(context: RankContext, jobs: str, fit: int) -> str | None:
    listed = []
    for file in _folder(context).glob(f"{jobs}/{_LIST}"):
        for record in Tail(file).records():
            with contextlib.suppress(TypeError, ValueError):
                listed.append(decode(ListedCheckpoint, record))
    newest_first = sorted(listed, key=lambda each: -each.time)
    return next((c.path for c in newest_first if c.fit == fit and os.path.exists(c.path)), None)


def _of_an_earlier_job(context: RankContext, fit: int) -> str | None:
    found = _last_listed(context, "*", fit)
    if not found and not fit and not any(_folder(context).glob(f"*/{_LIST}")):
        files = map(str, Path(context.output_dir).absolute().rglob("*.ckpt"))
        found = max(files, key=lambda file: stat_of(file).st_mtime, default=None)
    if not found:
        folder = context.output_dir
        context.note(f"There is no checkpoint in {folder}, so the job starts from step 0.")
    return found


@hook(_RESUMING)
def _add_to_list(state: HookState, trainer: Any, path: Any) -> None:
    if not (fit := _fits.get(trainer)) or not state.end.can_come or "://" in str(path):
        return
    if trainer.is_global_zero:
        folder = _folder(state.context) / job_name()
        folder.mkdir(parents=True, exist_ok=True)
        listed = ListedCheckpoint(os.path.abspath(path), fit.number, time.time())
        append_line(folder / _LIST, encode(listed))
    report(Saved(state.steps.count))


def _position_file(context: RankContext, checkpoint: Any) -> Path:
    return Path(f"{checkpoint}.rank-{context.rank}")


@hook(_RESUMING)
def load_position(state: HookState, trainer: Any) -> None:
    """At the start of the training, when Lightning has loaded its checkpoint."""
    if not (fit := _fits.get(trainer)):
        return
    fit.step = trainer.global_step
    if trainer.ckpt_path and (data := bytes_of(_position_file(state.context, trainer.ckpt_path))):
        position = DataPosition(**pickle.loads(data))
        if position.world_size == state.context.world_size:
            fit.resumed = position
            _set_state(trainer, position.state)


@hook(SAVING)
def _before_epoch(state: HookState, loop: Any, *_: Any, **__: Any) -> None:
    if fit := _fits.get(loop.trainer):
        begun = fit.resumed if fit.resumed and fit.resumed.batches else None
        fit.epoch_state = begun.epoch_state if begun else _state(loop.trainer)


@hook(_RESUMING)
def _find_position(state: HookState, loop: Any, _: None) -> None:
    trainer = loop.trainer
    if not (fit := _fits.get(trainer)) or not (position := fit.resumed):
        return
    fit.resumed, fit.has_position = None, True
    if not any(hasattr(loader, "load_state_dict") for loader in compat.train_loaders(trainer)):
        _set_state(trainer, fit.epoch_state)
        compat.skip_batches(trainer, position.batches)
    if position.batches:
        _set_state(trainer, position.state)


@hook(_RESUMING)
def _before_epoch_end(state: HookState, loop: Any) -> None:
    if (fit := _fits.get(loop.trainer)) and fit.has_position:
        compat.end_epoch_as_usual(loop.trainer)


def _generators(trainer: Any) -> list[Any]:
    found = (getattr(loader, "generator", None) for loader in compat.train_loaders(trainer))
    return [generator for generator in found if hasattr(generator, "get_state")]


def _state(trainer: Any) -> Any:
    return random_state(), [generator.get_state() for generator in _generators(trainer)]


def _set_state(trainer: Any, state: Any) -> None:
    set_random_state(state[0])
    for generator, own in zip(_generators(trainer), state[1], strict=False):
        generator.set_state(own)


@hook(SAVING)
def _after_batch(state: HookState, loop: Any, _: None) -> None:
    trainer = loop.trainer
    if not (fit := _fits.get(trainer)) or fit.step == trainer.global_step:  # it accumulates
        return
    fit.step, done = trainer.global_step, compat.batches_done(trainer)
    ends_epoch = trainer.is_last_batch or done >= trainer.num_training_batches
    if state.end.count_step() and not ends_epoch:
        _save(state, trainer, fit, done)


@hook(SAVING)
def _after_epoch(state: HookState, loop: Any, _: None) -> None:
    if state.end.is_announced and (fit := _fits.get(loop.trainer)):
        _save(state, loop.trainer, fit, batches=0)


def _save(state: HookState, trainer: Any, fit: _Fit, batches: int) -> None:
    is_over = 0 <= trainer.max_steps <= trainer.global_step
    if trainer.should_stop or is_over or 0 <= trainer.max_epochs <= trainer.current_epoch:
        return
    context, step, error = state.context, state.steps.count, ""
    path = _folder(context) / job_name() / f"lightning-{step}.ckpt"
    try:
        if not batches:
            compat.close_epoch(trainer)
        path.parent.mkdir(parents=True, exist_ok=True)
        position = DataPosition(context.world_size, batches, fit.epoch_state, _state(trainer))
        _position_file(context, path).write_bytes(pickle.dumps(vars(position)))
        trainer.save_checkpoint(path, weights_only=False)
        trainer.strategy.checkpoint_io.teardown()  # which waits for one that saves in a thread
    except Exception as cause:
        error = first_line(cause)
    for logger in trainer.loggers:
        with contextlib.suppress(Exception):  # the checkpoint matters more
            logger.save()
    state.end.answer(step, error)
