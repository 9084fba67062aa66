"""The launch's options as `TrainingArguments`: by `cfg.training_arguments`, or else by a hook."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from accelerate import DistributedType
from transformers import TrainingArguments

from nblaunch.compat import transformers as compat
from nblaunch.errors import LaunchError
from nblaunch.integrations.accelerate import (
    accelerate_precision,
    launcher_configured_deepspeed,
    prepare_state,
)
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.deepspeed import base_config, read_config
from nblaunch.integrations.patching import before, hook
from nblaunch.integrations.pending import SHAPE
from nblaunch.integrations.state import HookState
from nblaunch.planning.checkpoints import last_checkpoint
from nblaunch.spec.arithmetic import BATCH, divisors, warmup_steps
from nblaunch.spec.schedules import Schedule
from nblaunch.store.events import Noticed, Restored, report, run_folder
from nblaunch.system.files import stat_of

_METHOD, _ROUTE = "training_arguments()", "TrainingArguments"
_BATCH_FIELDS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_BATCH_NOT_KEPT = (
    "The global batch is not the command's own, as an accumulation of {} cannot make up for the "
    "new number of ranks. Give --global-batch-size, or adjust --lr."
)

# The options that Trainer takes as they are, under another name.
_RENAMED = {
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "steps": "max_steps",
}


def training_arguments(context: RankContext, cls: Any, keywords: dict[str, Any]) -> Any:
    cls = cls or TrainingArguments
    if not (isinstance(cls, type) and issubclass(cls, TrainingArguments)):
        raise LaunchError(
            f"{_METHOD} takes a subclass of TrainingArguments, such as SFTConfig, and then only "
            f"keywords. It was given {cls!r:.60}."
        )
    sharding = prepare_state(context, _METHOD)
    own = {name: getattr(cls, name) for name in ("learning_rate", "lr_scheduler_type")}
    options = _number_arguments(context) | _schedule_arguments(context, own | keywords)
    arguments = context.override(keywords, options)
    if "output_dir" not in arguments:
        arguments["output_dir"] = context.output_dir
        context.mark_used("output_dir")
    arguments |= _device_arguments(context, sharding, arguments)
    context.mark_used("resume")
    if checkpoint := choose_checkpoint(context, os.path.expanduser(arguments["output_dir"])):
        arguments["resume_from_checkpoint"] = checkpoint
        step = int(checkpoint.rpartition("-")[2])
        compat.resume_by_default(checkpoint, on_resume=lambda: report(Restored(step)))
    context.mark_used(*_RENAMED, "grad_accum", "global_batch_size", "precision", "strategy")
    return cls(**arguments)


def install(module: ModuleType) -> None:
    before(module.TrainingArguments, "__post_init__", _apply_options)


@hook("applying options to TrainingArguments")
def _apply_options(state: HookState, arguments: Any) -> None:
    """By now the code, a parser or a YAML file has set the fields, and nothing has used them."""
    options = state.options
    left, fields = options.left_for(_ROUTE), {f.name for f in dataclasses.fields(arguments)}

    def change(option: str, values: dict[str, Any]) -> None:
        for name, new in values.items():
            old = getattr(arguments, name)
            where = f"{type(arguments).__name__}.{name}"
            options.applied(option, _ROUTE, where, getattr(old, "value", old), new)
            setattr(arguments, name, new)

    for option, values in _batch_arguments(state, left, arguments):
        change(option, values)
    for option in ("lr", "steps", "epochs", "warmup", "precision"):
        if option in left and not (option == "epochs" and "steps" in left):
            change(option, _number_arguments(state.context.only({option})))
    if "precision" in left:  # Trainer falls back on it, and an older one has set it in the kernel
        os.environ["ACCELERATE_MIXED_PRECISION"] = accelerate_precision(left["precision"])
    # If Trainer lacks the schedule, the optimizer's hook applies it.
    with contextlib.suppress(LaunchError):
        shape = _schedule_arguments(state.context.only(left), vars(arguments))
        for option in (name for name in SHAPE if name in left and shape):
            if option != "min_lr" or shape["lr_scheduler_kwargs"]:
                change(option, shape)
    for option, value in left.items():
        if (name := option.removeprefix("params.")) in fields and (
            name != option or name == "output_dir"
        ):
            change(option, {name: value})
    if not left.keys().isdisjoint(("strategy", "config_file")):
        try:
            change("strategy", _strategy_arguments(state.context.only(left), vars(arguments)))
        except LaunchError as reason:
            options.not_applied("strategy", str(reason))
    if arguments.bf16 and state.context.device == "cpu":  # or it would refuse bf16
        change("devices", {"use_cpu": True})


def _batch_arguments(
    state: HookState, left: dict[str, Any], arguments: Any
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each option with its argument. A global batch alone keeps the code's batch size."""
    context, (size, accum, total) = state.context, map(left.get, BATCH)
    own_size, own_accum = (getattr(arguments, name) for name in _BATCH_FIELDS)
    if total and not (size and accum):
        per_rank, remainder = divmod(total, context.dp * (accum or 1))
        size = size or max(n for n in divisors(per_rank or 1) if accum or n <= own_size)
        if remainder or per_rank % size:
            reason = f"{total} does not divide among {context.dp} ranks of batch size {size}."
            state.options.not_applied("global_batch_size", reason)
            return
        accum = total // (context.dp * size)
    elif context.dp_change and not accum and own_accum not in state.kept_accumulations:
        old, new = context.dp_change
        accum, remainder = divmod(own_accum * old, new)
        if remainder:
            accum = None
            report(Noticed("plan-differs", _BATCH_NOT_KEPT.format(own_accum)))
        else:
            state.kept_accumulations.add(accum)  # so that a copy of the arguments stays as it is
    for option, name, value in zip(BATCH, _BATCH_FIELDS, (size, accum), strict=False):
        if value:
            yield option, {name: value}
    if total:
        yield "global_batch_size", {_BATCH_FIELDS[1]: accum}


def _strategy_arguments(context: RankContext, own: dict[str, Any]) -> dict[str, Any]:
    """They replace the code's own way to shard, unless that is of the same kind."""
    sharding = prepare_state(context, _ROUTE)
    unset = {"fsdp": TrainingArguments.fsdp, "deepspeed": None}
    if sharding == DistributedType.FSDP:
        unset["fsdp"] = own["fsdp"] or None
    elif sharding and own["deepspeed"] and not context.deepspeed:
        given = own["deepspeed"]
        given = copy.deepcopy(given) if isinstance(given, dict) else read_config(given)
        unset["deepspeed"] = base_config(context, _ROUTE, given)
    return unset | _device_arguments(context, sharding, own | unset)


def _device_arguments(context: RankContext, sharding: Any, own: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if sharding == DistributedType.FSDP:
        if own.get("fsdp") in (None, True, False, ""):
            arguments |= compat.fsdp_arguments(own.get("fsdp_config"))
    elif sharding == DistributedType.DEEPSPEED and not launcher_configured_deepspeed():
        arguments["deepspeed"] = own.get("deepspeed") or _deepspeed_config(context)
    if context.on_cpu:
        arguments["use_cpu"] = True
        if sharding:  # keep the state that `prepare_state` made
            given = own.get("accelerator_config") or {}
            given = given if isinstance(given, dict) else vars(given)
            arguments["accelerator_config"] = {**given, "use_configured_state": True}
    return arguments


def _number_arguments(context: RankContext) -> dict[str, Any]:
    planned = context.numbers()
    numbers = {argument: planned[name] for name, argument in _RENAMED.items() if name in planned}
    if context.sets_accumulation:
        numbers["gradient_accumulation_steps"] = context.grad_accum
    if context.epochs and not context.steps:  # Trainer would go by the steps
        numbers.update(num_train_epochs=context.epochs, max_steps=-1)
        context.mark_used("epochs")
    if context.precision:
        numbers.update(bf16=context.precision == "bf16", fp16=context.precision == "fp16")
    if context.warmup is not None:
        numbers |= compat.warmup_arguments(context.warmup)
        context.mark_used("warmup")
    return numbers


TrainerSchedule = tuple[str, dict[str, Any]]  # `lr_scheduler_type` and `lr_scheduler_kwargs`


def _wsd(s: Schedule) -> TrainerSchedule:
    if s.steps is None:
        raise LaunchError("Trainer's wsd schedule needs the run's length. Launch with --steps.")
    ratio = s.floor / s.peak if s.floor else 0.0
    extra = {"num_decay_steps": s.decay_steps, "min_lr_ratio": ratio}
    if compat.has_first_wsd():
        extra["num_stable_steps"] = s.steps - s.warmup - s.decay_steps
    return "warmup_stable_decay", extra


def _inverse_sqrt(s: Schedule) -> TrainerSchedule:
    if s.floor or not s.warmup:
        raise LaunchError(
            "Trainer's inverse-sqrt schedule needs a --warmup and takes no --min-lr. Change those "
            "options, or use cfg.scheduler() in a loop of your own."
        )
    return "inverse_sqrt", {}


_SCHEDULES: dict[str, Callable[[Schedule], TrainerSchedule]] = {
    "constant": lambda s: ("constant_with_warmup", {}),  # its `constant` ignores the warm-up
    "linear": lambda s: ("polynomial", {"lr_end": s.floor}) if s.floor else ("linear", {}),
    "cosine": lambda s: ("cosine_with_min_lr", {"min_lr": s.floor}) if s.floor else ("cosine", {}),
    "wsd": _wsd,
    "inverse-sqrt": _inverse_sqrt,
    "polynomial": lambda s: ("polynomial", {} if s.floor is None else {"lr_end": s.floor}),
}


def _schedule_arguments(context: RankContext, keywords: dict[str, Any]) -> dict[str, Any]:
    own_kind = getattr(keywords["lr_scheduler_type"], "value", keywords["lr_scheduler_type"])
    kind = context.schedule or own_kind
    if kind not in _SCHEDULES or not (context.schedule or context.min_lr or context.warmup):
        return {}
    peak = context.lr or keywords["learning_rate"]
    steps = context.steps or (
        None if context.epochs else max(keywords.get("max_steps", 0), 0) or None
    )
    own = keywords.get("warmup_steps") or keywords.get("warmup_ratio") or 0
    asked = own if context.warmup is None else context.warmup
    warmup = warmup_steps(asked, steps)
    schedule = Schedule(kind, peak, context.min_lr, 1 if warmup is None else warmup, steps)
    name, extra = _SCHEDULES[kind](schedule)
    if kind == "wsd" and schedule.floor and schedule.warmup and not compat.has_first_wsd():
        context.note("Trainer's wsd schedule warms up from the floor, not from 0.")
    context.mark_used("schedule", *(() if kind == "constant" else ("min_lr",)))
    if name == own_kind:
        extra = {**(keywords.get("lr_scheduler_kwargs") or {}), **extra}
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": extra}


def _deepspeed_config(context: RankContext) -> dict[str, Any]:
    config = base_config(context, _METHOD)
    config.setdefault("train_micro_batch_size_per_gpu", "auto")
    config.setdefault("gradient_accumulation_steps", "auto")
    config.setdefault("gradient_clipping", "auto")
    for precision in ("bf16", "fp16"):
        config.setdefault(precision, {"enabled": "auto"})
    # Without it, Trainer saves a ZeRO-3 model with no weights.
    config["zero_optimization"].setdefault("stage3_gather_16bit_weights_on_model_save", True)
    if context.schedule:
        config.pop("scheduler", None)  # it would win over the launch's
    return config


def choose_checkpoint(context: RankContext, folder: str, training: int = 0) -> str | None:
    """The checkpoint to resume from: this job's on a restart, or else any job's on `--resume`."""
    if own := own_checkpoint(context, folder, training):
        return own
    if context.resume:
        if not (checkpoint := last_checkpoint(folder, training=training)):
            context.note(f"There is no checkpoint in {folder}, so the job starts from step 0.")
        return checkpoint
    if last_checkpoint(folder, before=_submitted()):
        context.note(
            f"{folder} has checkpoints of an earlier job, which Trainer may overwrite. "
            "Launch with --resume to continue from them, or use another folder."
        )
    return None


def own_checkpoint(context: RankContext, folder: str, training: int) -> str | None:
    """The last checkpoint of this job's earlier attempts."""
    return last_checkpoint(folder, _submitted(), training=training) if context.attempt else None


def _submitted() -> float:
    run = run_folder()
    return stat_of(run.manifest_file).st_mtime if run else 0
