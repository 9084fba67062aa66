"""OpenRLHF, with its old flags, its dotted ones, and the versions that mix the two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from nblaunch.dialects import dialect as d
from nblaunch.dialects.dialect import Context, Dialect, Field, Refused
from nblaunch.spec.problems import Problem, error, use, warning
from nblaunch.spec.settings import Arguments

# Each quantity's old flag, and then its dotted ones.
FLAGS = {
    "batch_size": ("--micro_train_batch_size", "--train.micro_batch_size"),
    "global_batch_size": ("--train_batch_size", "--train.batch_size"),
    "lr": ("--learning_rate", "--adam.lr", "--actor.adam.lr", "--actor_learning_rate"),
    "epochs": ("--max_epochs", "--train.max_epochs"),
    "seq_len": ("--max_len", "--data.max_len"),
    "tp": ("--ds_tensor_parallel_size", "--ds.tensor_parallel_size"),
    "cp": ("--ring_attn_size", "--ds.ring_attn_size"),
    "strategy": ("--zero_stage", "--ds.zero_stage"),
    "precision": ("--param_dtype", "--ds.param_dtype"),
}
SCHEDULES = {"cosine_with_min_lr": "cosine", "constant_with_warmup": "constant"}
_FAILING = {"cosine": "cosine", "linear": "linear"}  # they reject the floor that it always passes
_SCHEDULE = d.named("schedule", SCHEDULES | _FAILING | {"constant": "constant"}, "--lr_scheduler")
_DTYPES = {"bf16": "bf16", "fp16": "fp16"}


def _dotted(arguments: Arguments) -> bool:
    return any(name.startswith(("--train.", "--ds.", "--data.")) for name in arguments.names())


def _flag(arguments: Arguments, option: str) -> str:
    """The flag in use, or else the one that this version of OpenRLHF would have."""
    old, dotted, *_ = FLAGS[option]
    if option == "lr" and arguments.get("--optim") == "muon":
        return "--muon.lr"
    group = dotted.partition(".")[0] + "."
    renamed = _dotted(arguments) or any(name.startswith(group) for name in arguments.names())
    return arguments.find(*FLAGS[option]) or (dotted if renamed else old)


def _versioned(option: str, make: Callable[[str], dict[str, Field]]) -> Field:
    return Field(
        lambda a: make(_flag(a, option))[option].read(a),
        lambda a, new, context: make(_flag(a, option))[option].write(a, new, context),
    )


def _number(option: str) -> Field:
    return _versioned(option, lambda flag: d.number(option, flag))


_LR = _number("lr")
_DTYPE = _versioned("precision", lambda flag: d.named("precision", _DTYPES, flag))


def _read_floor(arguments: Arguments) -> float | None:
    ratio = d.value(arguments, "lr", "--min_lr_ratio")
    return d.scaled(_LR.read(arguments), 0.1 if ratio is None else ratio)


def _write_floor(arguments: Arguments, floor: float, context: Context) -> None:
    if not (arguments.find("--min_lr_ratio") or _dotted(arguments)):
        raise Refused("this version fixes the floor at a tenth of the learning rate")
    if not context.training.lr:
        raise Refused("its floor is a ratio of the learning rate, so give --lr too")
    arguments.set("--min_lr_ratio", d.share(floor, context.training.lr))


def _read_warmup(arguments: Arguments) -> float | None:
    ratio: float | None = d.value(arguments, "lr", "--lr_warmup_ratio")
    return 0 if ratio == 0 or arguments.get("--lr_scheduler") == "constant" else ratio


def _write_warmup(arguments: Arguments, warmup: float, _: Context) -> None:
    if warmup and not isinstance(warmup, float):
        raise Refused("it takes the warm-up as a ratio, such as 3%")
    if warmup and arguments.get("--lr_scheduler") == "constant":
        arguments.set("--lr_scheduler", "constant_with_warmup")
    arguments.set("--lr_warmup_ratio", warmup)


def _read_precision(arguments: Arguments) -> Any:
    if arguments.on("--bf16"):
        return "bf16"
    return _DTYPE.read(arguments) or ("bf16" if _dotted(arguments) else None)


def _write_precision(arguments: Arguments, precision: str, context: Context) -> None:
    if arguments.find(*FLAGS["precision"]) or _dotted(arguments):
        _DTYPE.write(arguments, precision, context)
    elif precision == "fp16":
        raise Refused("this version has only bf16 and fp32")
    else:
        arguments.switch("--bf16", precision == "bf16")


def _rules(arguments: Arguments, context: Context) -> Iterator[Problem]:
    t = context.training
    if (t.tp or 1) > 1 and t.precision == "fp16":
        message = "OpenRLHF's tensor parallelism needs bf16."
        yield error(message, "precision", *use("precision", "bf16"))
    if (t.cp or 1) > 1 and not arguments.find("--packing_samples", "--ds.packing_samples"):
        flag = "--ds.packing_samples" if _dotted(arguments) else "--packing_samples"
        yield error(f"Ring attention needs {flag}. Add it, or use cp 1.", "cp", *use("cp", 1))
    if (typed := arguments.get("--lr_scheduler")) in _FAILING:
        message = f"OpenRLHF hands its scheduler a floor, which {typed} does not take."
        yield warning(f"{message} Use cosine_with_min_lr.", "schedule")


OPENRLHF = Dialect(
    name="OpenRLHF",
    marks=(*FLAGS["batch_size"], "--ds.zero_stage", "--train.max_epochs", "--ring_attn_size"),
    entries=("openrlhf",),
    fields={
        **{name: _number(name) for name in FLAGS},
        "min_lr": Field(_read_floor, _write_floor),
        "schedule": Field(
            _SCHEDULE["schedule"].read,
            lambda a, new, _: a.set("--lr_scheduler", d.theirs(SCHEDULES, new)),
        ),
        "warmup": Field(_read_warmup, _write_warmup),
        "strategy": _versioned("strategy", lambda flag: d.named("strategy", d.ZERO_STAGES, flag)),
        "precision": Field(_read_precision, _write_precision),
    },
    defaults={
        "batch_size": 8,
        "global_batch_size": 128,
        "schedule": "cosine",
        "warmup": 0.03,
        "strategy": "zero2",
    },
    rules=_rules,
)
