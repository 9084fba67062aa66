"""The usual names, as flags or `key=value` overrides, in a program of no known framework.

Nothing is known of its parser, so only a setting that is already there is read or written.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from nblaunch.dialects import dialect as d
from nblaunch.dialects.dialect import OTHER, Context, Dialect, Field, Refused, Unreadable
from nblaunch.dialects.trainer import SCHEDULES as TRAINER_SCHEDULES
from nblaunch.spec.problems import Problem, warning
from nblaunch.spec.settings import Arguments

# Patterns for the end of a key, so that `optim.lr=…` and `--optimizer.lr …` are both `lr`.
NAMES = {
    "batch_size": r"-b|((per_(device|gpu)|micro|local|device)_(train_)?)?batch_size(_per_gpu)?"
    r"|train_micro_batch_size_per_gpu",
    "grad_accum": r"(grad(ient)?_)?accum(ulation)?(_steps|_iter)?|accumulate_grad_batches",
    "global_batch_size": r"global_(train_)?batch_size",
    "lr": r"lr|learning_rate|(max|peak)_lr",
    "min_lr": r"min_lr|lr_min|min_learning_rate",
    "schedule": r"(lr_)?schedule(r|r_type|r\.name|r\.type)?",
    "warmup": r"(lr_|num_)?warmup_(steps|iters|ratio|epochs)",
    "steps": r"(max_|total_|num_)?(train_|training_)?steps|max_iters",
    "epochs": r"(max_|num_|n_|total_)?(train_)?epochs",
    "seq_len": r"(max_)?seq_len(gth)?|sequence_length|block_size",
    "strategy": r"zero_stage",
    "tp": r"tp(_size)?|tensor_(model_)?parallel_(size|degree)",
    "pp": r"pp(_size)?|pipeline_(model_)?parallel_(size|degree)",
    "cp": r"cp_size|context_parallel_(size|degree)",
    "ep": r"ep_size|expert_(model_)?parallel_(size|degree)",
    "precision": r"(mixed_)?precision|dtype|bf16|fp16",
}
AMBIGUOUS = r"(train|total)_batch_size"
SCHEDULES = {"constant": "constant", **TRAINER_SCHEDULES, "wsd": "wsd"}
# A program is given a new precision in the vocabulary that its present one belongs to.
_PRECISIONS = (
    {"no": "fp32", "bf16": "bf16", "fp16": "fp16"},
    {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16"},
    {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    {"32-true": "fp32", "32": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16", "16": "fp16"},
)
_NOT_TRAINING = re.compile(
    r"(^|[-._])(eval\w*|val|valid\w*|test|infer\w*|generat\w+|sampl\w+|rollout|log\w*|diffusion"
    r"|noise\w*|checkpoint\w*|profil\w+)[._]"
)


def _keys(arguments: Arguments, pattern: str) -> list[str]:
    ending = re.compile(rf"(--|.*\.)?({pattern})")
    return [k for k in arguments.names() if ending.fullmatch(k) and not _NOT_TRAINING.search(k)]


def _schedule(arguments: Arguments, key: str) -> dict[str, Field]:
    return d.named("schedule", SCHEDULES, key)


def _strategy(arguments: Arguments, key: str) -> dict[str, Field]:
    return d.named("strategy", d.ZERO_STAGES, key)


def _precision(arguments: Arguments, key: str) -> dict[str, Field]:
    if (own := key[-4:]) in ("bf16", "fp16"):

        def write(_: Arguments, precision: str, context: Context) -> None:
            if precision not in (own, "fp32"):
                raise Refused(f"it has only {arguments.label(key)}")
            arguments.switch(key, precision == own)

        return {"precision": Field(lambda _: own if arguments.on(key) else None, write)}
    fitting = [names for names in _PRECISIONS if arguments.get(key) in names] or [{}]
    return d.named("precision", fitting[0 if "mixed" in key else -1], key)


def _warmup(arguments: Arguments, key: str) -> dict[str, Field]:
    if key.endswith("epochs"):
        return d.warmup_in_epochs(key)

    def write(_: Arguments, warmup: float, context: Context) -> None:
        if not key.endswith("ratio"):
            warmup = context.warmup_steps()
        elif warmup and not isinstance(warmup, float):
            if not context.training.steps:
                raise Refused("it takes the warm-up as a ratio, such as 3%")
            warmup = d.share(warmup, context.training.steps)
        arguments.set(key, warmup)

    return {"warmup": Field(lambda _: d.value(arguments, "warmup", key), write)}


_KINDS: dict[str, Callable[[Arguments, str], dict[str, Field]]] = {
    "schedule": _schedule,
    "strategy": _strategy,
    "precision": _precision,
    "warmup": _warmup,
}


def _field(option: str) -> Field:
    def found(arguments: Arguments) -> Field | None:
        keys = _keys(arguments, NAMES[option])
        if len(keys) > 1:
            raise Refused(f"{' and '.join(map(arguments.label, keys))} could each be meant")
        if not keys:
            return None
        kind = _KINDS.get(option, lambda _, key: d.number(option, key))
        return kind(arguments, keys[0])[option]

    def read(arguments: Arguments) -> Any:
        with contextlib.suppress(Refused, Unreadable):  # such as `lr=${base}`, or `--steps -1`
            return field.read(arguments) if (field := found(arguments)) else None
        return OTHER

    def write(arguments: Arguments, new: Any, context: Context) -> None:
        if field := found(arguments):
            field.write(arguments, new, context)
        elif option.endswith("batch_size") and (doubt := _doubt(arguments)):
            raise Refused(doubt)

    return Field(read, write)


def _doubt(arguments: Arguments) -> str | None:
    for key in _keys(arguments, AMBIGUOUS):
        return f"{arguments.label(key)} is per device in some programs and global in others"
    return None


def _rules(arguments: Arguments, context: Context) -> Iterator[Problem]:
    if (doubt := _doubt(arguments)) and context.training.batch_size is None:
        yield warning(f"{doubt}, so the plan leaves the batch unknown.", "batch_size")


def speaks(arguments: Arguments) -> bool:
    return bool(_keys(arguments, "|".join([*NAMES.values(), AMBIGUOUS])))


PLAIN = Dialect(
    name="plain",
    fields={option: _field(option) for option in NAMES},
    rules=_rules,
    output=("--output_dir",),
    lenient=True,
)
