"""timm's `train.py`, which counts in epochs."""

from __future__ import annotations

from typing import Any

from nblaunch.dialects import dialect as d
from nblaunch.dialects.dialect import OTHER, Context, Dialect, Field
from nblaunch.spec.settings import Arguments

SCHEDULES = {
    "cosine": "cosine",
    "poly": "polynomial",
    "none": "constant",
    "constant": "constant",
    "wsd": "wsd",
    "rsqrt": "inverse-sqrt",
}
_DTYPES = {"float16": "fp16", "bfloat16": "bf16"}


def _read_precision(arguments: Arguments) -> Any:
    if not arguments.on("--amp"):
        return None
    return _DTYPES.get(arguments.get("--amp-dtype") or "float16", OTHER)


def _write_precision(arguments: Arguments, precision: str, _: Context) -> None:
    arguments.switch("--amp", precision != "fp32")
    if precision != "fp32":
        d.put(arguments, ["--amp-dtype"], d.theirs(_DTYPES, precision), add=precision == "bf16")


TIMM = Dialect(
    name="timm",
    marks=("--sched", "--lr-base", "--amp-dtype", "--cooldown-epochs", "--sched-on-updates"),
    fields={
        **d.number("batch_size", "--batch-size", "-b"),
        **d.number("grad_accum", "--grad-accum-steps"),
        **d.number("lr", "--lr"),
        **d.number("min_lr", "--min-lr"),
        **d.named("schedule", SCHEDULES, "--sched"),
        **d.warmup_in_epochs("--warmup-epochs"),
        **d.number("epochs", "--epochs"),
        "precision": Field(_read_precision, _write_precision),
    },
    defaults={"batch_size": 128, "grad_accum": 1, "schedule": "cosine", "precision": "fp32"},
    output=("--output",),
    lenient=True,
)
