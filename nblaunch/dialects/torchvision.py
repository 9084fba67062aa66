"""torchvision's reference scripts, which count in epochs and have no accumulation."""

from __future__ import annotations

from nblaunch.dialects import dialect as d
from nblaunch.dialects.dialect import Context, Dialect, Field, Refused
from nblaunch.spec.settings import Arguments


def _write_precision(arguments: Arguments, precision: str, _: Context) -> None:
    if precision == "bf16":
        raise Refused("it has only fp32, fp16")
    arguments.switch("--amp", precision == "fp16")


TORCHVISION = Dialect(
    name="torchvision",
    marks=("--lr-warmup-epochs", "--lr-warmup-method", "--lr-warmup-decay", "--lr-step-size"),
    fields={
        **d.number("batch_size", "--batch-size", "-b"),
        **d.number("lr", "--lr"),
        **d.number("min_lr", "--lr-min"),
        **d.named("schedule", {"cosineannealinglr": "cosine"}, "--lr-scheduler"),
        **d.warmup_in_epochs("--lr-warmup-epochs"),
        **d.number("epochs", "--epochs"),
        "precision": Field(lambda a: "fp16" if a.on("--amp") else None, _write_precision),
    },
    defaults={"precision": "fp32"},
    output=("--output-dir",),
    lenient=True,
)
