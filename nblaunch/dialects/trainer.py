"""Hugging Face Trainer, and the scripts that borrow its flags."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from nblaunch.dialects import dialect as d
from nblaunch.dialects.dialect import OTHER, Context, Dialect, Field, Refused, Unreadable
from nblaunch.spec.problems import Problem, warning
from nblaunch.spec.schedules import Schedule
from nblaunch.spec.settings import Arguments

TYPE, KWARGS = "--lr_scheduler_type", "--lr_scheduler_kwargs"
COUNT, RATIO = ("--warmup_steps", "--num_warmup_steps"), "--warmup_ratio"
DEFAULT_LR = 5e-5
SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "constant_with_warmup": "constant",
    "constant": "constant",
    "polynomial": "polynomial",
    "inverse_sqrt": "inverse-sqrt",
    "warmup_stable_decay": "wsd",
}
_FLOORS, _FLOOR_RATIOS = ("min_lr", "lr_end"), ("min_lr_rate", "min_lr_ratio")


def _kwargs(arguments: Arguments) -> dict[str, Any]:
    try:
        return dict(json.loads(arguments.get(KWARGS) or "{}"))
    except (ValueError, TypeError):
        raise Unreadable(f"""{KWARGS} takes a JSON object, as in '{{"min_lr": 1e-6}}'.""") from None


def _read_floor(arguments: Arguments) -> Any:
    lr = d.value(arguments, "lr", "--learning_rate") or DEFAULT_LR
    for key, floor in _kwargs(arguments).items():
        if key in (*_FLOORS, *_FLOOR_RATIOS) and isinstance(floor, int | float):
            return floor if key in _FLOORS else d.scaled(lr, floor)
    return None


def _write_schedule(arguments: Arguments, _: Any, context: Context) -> None:
    """The shape and the floor are written together, as each shape names its floor differently."""
    t, typed = context.training, arguments.get(TYPE) or "linear"
    if t.schedule is None:
        raise Refused(f"its {typed} schedule has no floor")
    same = SCHEDULES.get(typed) == t.schedule
    name = typed if same else d.theirs(SCHEDULES, t.schedule)
    kept = _kwargs(arguments).items() if same else ()
    kwargs = {key: item for key, item in kept if key not in (*_FLOORS, *_FLOOR_RATIOS)}
    ratio = d.share(t.min_lr or 0, t.lr or DEFAULT_LR)
    if t.schedule == "cosine" and t.min_lr is not None:
        name = "cosine_with_min_lr" if name == "cosine" else name
        kwargs["min_lr"] = t.min_lr
    elif t.schedule == "polynomial" and t.min_lr is not None:
        kwargs["lr_end"] = t.min_lr
    elif t.schedule == "wsd":
        kwargs |= {"min_lr_ratio": ratio} if ratio else {}
        if "num_decay_steps" not in kwargs:
            if not t.steps:
                raise Refused("its wsd schedule needs the length in steps, so give --steps too")
            shape = Schedule("wsd", 1, warmup=context.warmup_steps(), steps=t.steps)
            kwargs["num_decay_steps"] = shape.decay_steps
    if name != typed:
        arguments.set(TYPE, name)
    arguments.set(KWARGS, json.dumps(kwargs) if kwargs else None)


def _write_floor(arguments: Arguments, floor: float, context: Context) -> None:
    if floor and context.training.schedule not in ("cosine", "polynomial", "wsd"):
        raise Refused("only its cosine, polynomial and wsd schedules have a floor")
    _write_schedule(arguments, floor, context)


def _typed_warmup(arguments: Arguments) -> Any:
    if count := d.value(arguments, "warmup", *COUNT):
        return count
    return d.value(arguments, "lr", RATIO) or (0 if arguments.find(*COUNT, RATIO) else None)


def _read_warmup(arguments: Arguments) -> Any:
    return 0 if arguments.get(TYPE) == "constant" else _typed_warmup(arguments)


def _write_warmup(arguments: Arguments, warmup: float, context: Context) -> None:
    if warmup and arguments.get(TYPE) == "constant":
        arguments.set(TYPE, "constant_with_warmup")
    typed = d.value(arguments, "warmup", *COUNT)
    ratio = isinstance(warmup, float)
    # Before version 5 a ratio has a flag of its own, and --warmup_steps takes only a count.
    old = (context.version("transformers") or "5").startswith(("3.", "4."))
    counted = context.training.steps or warmup >= 1 or arguments.find("--num_warmup_steps")
    if (ratio or not warmup) and (arguments.find(RATIO) or (old and not counted)):
        d.put(arguments, COUNT, None, add=False)
        arguments.set(RATIO, warmup)
        return
    as_ratio = ratio and warmup < 1 and (isinstance(typed, float) or not counted)
    d.put(arguments, COUNT, warmup if as_ratio else context.warmup_steps())
    arguments.set(RATIO, None)


def _read_strategy(arguments: Arguments) -> Any:
    if arguments.on("--fsdp") and arguments.get("--fsdp") != "":
        return "ddp" if "no_shard" in str(arguments.get("--fsdp")) else "fsdp"
    return OTHER if arguments.find("--deepspeed") else None


def _write_strategy(arguments: Arguments, strategy: str, _: Context) -> None:
    if strategy.startswith("zero"):
        if not arguments.find("--deepspeed"):
            raise Refused("it takes ZeRO from a DeepSpeed JSON file, so give --config-file too")
        return
    arguments.set("--deepspeed", None)
    arguments.set("--fsdp", "full_shard auto_wrap" if strategy == "fsdp" else None)
    if strategy == "ddp":
        arguments.set("--fsdp_config", None)


def _resume(arguments: Arguments, checkpoint: str | None) -> None:
    if checkpoint:
        arguments.set("--resume_from_checkpoint", checkpoint)
        arguments.switch("--overwrite_output_dir", False)


def _rules(arguments: Arguments, context: Context) -> Iterator[Problem]:
    typed, kwargs = arguments.get(TYPE), _kwargs(arguments)
    if typed == "constant" and _typed_warmup(arguments):
        message = "Trainer's constant schedule ignores the warm-up. Use constant_with_warmup."
        yield warning(message, "warmup")
    if typed == "warmup_stable_decay" and "num_decay_steps" not in kwargs:
        yield warning(f"{typed} needs num_decay_steps in {KWARGS}.", "schedule")
    if str(typed).endswith("with_min_lr") and _read_floor(arguments) is None:
        yield warning(f"{typed} needs a floor. Give --min-lr.", "min_lr")


TRAINER = Dialect(
    name="Trainer",
    marks=(
        "--per_device_train_batch_size",
        "--per_device_eval_batch_size",
        "--per_gpu_train_batch_size",
        "--save_strategy",
        "--eval_strategy",
        "--evaluation_strategy",
        TYPE,
    ),
    unless=("--train_batch_size", "--batch_size"),
    fields={
        **d.number("batch_size", "--per_device_train_batch_size", "--per_gpu_train_batch_size"),
        **d.number("grad_accum", "--gradient_accumulation_steps"),
        **d.number("lr", "--learning_rate"),
        "schedule": Field(d.named("schedule", SCHEDULES, TYPE)["schedule"].read, _write_schedule),
        "min_lr": Field(_read_floor, _write_floor),
        "warmup": Field(_read_warmup, _write_warmup),
        **d.steps_or_epochs(("--max_steps", "--max_train_steps"), "--num_train_epochs"),
        **d.number(
            "seq_len",
            *("--model_max_length", "--max_seq_length", "--block_size", "--cutoff_len"),
            "--max_length",
            add=False,
        ),
        **d.precision_switches(),
        "strategy": Field(_read_strategy, _write_strategy),
    },
    defaults={
        "batch_size": 8,
        "grad_accum": 1,
        "lr": DEFAULT_LR,
        "schedule": "linear",
        "epochs": 3,
        "precision": "fp32",
    },
    rules=_rules,
    output=("--output_dir",),
    default_output="trainer_output",
    resume=_resume,
    deepspeed=("--deepspeed",),
)
