"""`cfg.training_arguments`: the launch's choices in the words of transformers' Trainer."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import DistributedType
from transformers import Trainer, TrainingArguments

from nblaunch.errors import LaunchError
from nblaunch.rank.accelerator import launcher_set_up_deepspeed, on_cpu, overlay, prepare_state
from nblaunch.rank.events import report, run_folder
from nblaunch.rank.settings import Settings
from nblaunch.rank.zero import shared_config
from nblaunch.spec.arithmetic import warmup_steps
from nblaunch.spec.schedules import Schedule

HELPER = "training_arguments()"

_PLAIN = {
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "steps": "max_steps",
}


def training_arguments(settings: Settings, keywords: dict[str, Any]) -> Any:
    sharding = prepare_state(settings, HELPER)
    arguments = overlay(settings, keywords, _numbers(settings) | _curve(settings, keywords))
    if "output_dir" not in arguments:
        arguments["output_dir"] = settings.output_dir
        settings.use("output_dir")
    if sharding == DistributedType.FSDP:
        arguments["fsdp"] = arguments.get("fsdp") or True
    elif sharding == DistributedType.DEEPSPEED and not launcher_set_up_deepspeed():
        arguments.setdefault("deepspeed", _deepspeed(settings))
    if on_cpu(settings):
        _for_cpu(arguments, sharding)
    if checkpoint := _checkpoint(settings, Path(arguments["output_dir"]).expanduser()):
        arguments["resume_from_checkpoint"] = str(checkpoint)
        _resume_by_default(checkpoint)
    settings.use(*_PLAIN, "grad_accum", "global_batch_size", "precision", "strategy", "resume")
    return TrainingArguments(**arguments)


def _numbers(settings: Settings) -> dict[str, Any]:
    numbers = {_PLAIN[name]: value for name, value in settings.numbers().items() if name in _PLAIN}
    if settings.chose_accumulation:
        numbers["gradient_accumulation_steps"] = settings.grad_accum
    if settings.epochs and not settings.steps:  # Trainer would go by the steps
        numbers.update(num_train_epochs=settings.epochs, max_steps=-1)
        settings.use("epochs")
    if settings.precision:
        numbers.update(bf16=settings.precision == "bf16", fp16=settings.precision == "fp16")
    if settings.warmup is not None:
        # Trainer takes a ratio of exactly 1 for one step.
        is_ratio = isinstance(settings.warmup, float)
        whole_run = is_ratio and settings.warmup == 1
        numbers["warmup_steps"] = math.nextafter(1, 0) if whole_run else settings.warmup
        settings.use("warmup")
    return numbers


Named = tuple[str, dict[str, Any]]


def _linear(s: Schedule) -> Named:
    return ("polynomial", {"lr_end": s.floor}) if s.floor else ("linear", {})


def _wsd(s: Schedule) -> Named:
    if s.steps is None:
        raise LaunchError("Trainer's wsd schedule needs the run's length. Launch with --steps.")
    ratio = s.floor / s.peak if s.floor else 0.0
    return "warmup_stable_decay", {"num_decay_steps": s.decay_steps, "min_lr_ratio": ratio}


def _inverse_sqrt(s: Schedule) -> Named:
    if s.floor or not s.warmup:
        raise LaunchError(
            "Trainer's inverse-sqrt schedule needs a --warmup and takes no --min-lr. Launch it so, "
            "or use cfg.scheduler() in a loop of your own."
        )
    return "inverse_sqrt", {}


_SCHEDULES: dict[str, Callable[[Schedule], Named]] = {
    "constant": lambda s: ("constant_with_warmup", {}),  # its `constant` ignores the warm-up
    "linear": _linear,
    "cosine": lambda s: ("cosine_with_min_lr", {"min_lr": s.floor}) if s.floor else ("cosine", {}),
    "wsd": _wsd,
    "inverse-sqrt": _inverse_sqrt,
    "polynomial": lambda s: ("polynomial", {} if s.floor is None else {"lr_end": s.floor}),
}


def _curve(settings: Settings, keywords: dict[str, Any]) -> dict[str, Any]:
    kind = settings.schedule or keywords.get("lr_scheduler_type", "linear")
    if kind not in _SCHEDULES or not (settings.schedule or settings.min_lr or settings.warmup):
        return {}
    peak = settings.lr or keywords.get("learning_rate", TrainingArguments.learning_rate)
    steps = settings.steps or (None if settings.epochs else keywords.get("max_steps"))
    asked = keywords.get("warmup_steps", 0) if settings.warmup is None else settings.warmup
    warmup = warmup_steps(asked, steps)
    schedule = Schedule(kind, peak, settings.min_lr, 1 if warmup is None else warmup, steps)
    name, extra = _SCHEDULES[kind](schedule)
    if kind == "wsd" and schedule.floor and schedule.warmup:
        settings.note("Trainer's wsd schedule warms up from the floor, not from 0.")
    settings.use("schedule", *(() if kind == "constant" else ("min_lr",)))
    if name == keywords.get("lr_scheduler_type"):
        extra = {**(keywords.get("lr_scheduler_kwargs") or {}), **extra}
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": extra}


def _deepspeed(settings: Settings) -> dict[str, Any]:
    config = shared_config(settings, HELPER)
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        config.setdefault(key, "auto")
    config.setdefault("gradient_clipping", "auto")
    for precision in ("bf16", "fp16"):
        config.setdefault(precision, {"enabled": "auto"})
    # Without it, Trainer saves a ZeRO-3 model with no weights.
    config["zero_optimization"].setdefault("stage3_gather_16bit_weights_on_model_save", True)
    if settings.schedule:
        config.pop("scheduler", None)  # it would win over the launch's
    return config


def _for_cpu(arguments: dict[str, Any], sharding: Any) -> None:
    arguments["use_cpu"] = True
    if sharding:  # keep the state that `prepare_state` made
        given = arguments.get("accelerator_config") or {}
        arguments["accelerator_config"] = {**given, "use_configured_state": True}


def _checkpoint(settings: Settings, folder: Path) -> Path | None:
    """The newest whole checkpoint that this job may go on from."""
    saved = {
        state.parent: state.stat().st_mtime
        for state in folder.glob("checkpoint-*/trainer_state.json")  # the last file to be written
        if _is_whole(state)
    }
    run = run_folder()
    if not settings.resume and run and run.manifest_file.exists():
        began = run.manifest_file.stat().st_mtime
        if any(time < began for time in saved.values()):
            settings.note(
                f"{folder} has checkpoints of an earlier job, which Trainer may overwrite. "
                "Launch with --resume to go on from them, or use another folder."
            )
        saved = {path: time for path, time in saved.items() if time >= began}
    if settings.resume and not saved:
        settings.note(f"There is no checkpoint in {folder}, so the job starts from step 0.")
    return max(saved, key=saved.__getitem__, default=None) if settings.resuming else None


def _is_whole(state: Path) -> bool:
    try:
        return "global_step" in json.loads(state.read_bytes())
    except (OSError, ValueError):
        return False


def _resume_by_default(checkpoint: Path) -> None:
    """Trainer itself ignores `args.resume_from_checkpoint`, and would start again from 0."""
    train = Trainer.train

    @functools.wraps(train)
    def resuming(self: Any, resume_from_checkpoint: Any = None, *args: Any, **more: Any) -> Any:
        ours = self.args.resume_from_checkpoint == str(checkpoint)
        if ours and resume_from_checkpoint in (None, str(checkpoint)):
            resume_from_checkpoint = str(checkpoint)
            report("restored", step=int(checkpoint.name.rpartition("-")[2]))
        return train(self, resume_from_checkpoint, *args, **more)

    Trainer.train = resuming
