"""The part of a failure's advice that uses the job's own numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from nblaunch.spec.arithmetic import divisors, multiples_near
from nblaunch.spec.options import Training
from nblaunch.spec.problems import either

Advice = tuple[str, dict[str, Any]]  # a sentence, and the options with which a rerun may pass
_NOTHING: Advice = ("", {})


def tailored(kind: str, message: str, numbers: Training, dp: int | None) -> Advice:
    return _TAILORS[kind](message, numbers, dp) if kind in _TAILORS else _NOTHING


def _smaller_batch(message: str, numbers: Training, dp: int | None) -> Advice:
    size, accum = numbers.batch_size, numbers.grad_accum or 1
    if size is None:
        return "Halve the batch size and double the accumulation, which keeps the global batch.", {}
    if size == 1:
        return "The batch size is 1 already.", {}
    smaller = max(d for d in divisors(size * accum) if d <= size // 2)
    more = size * accum // smaller
    total = numbers.global_batch_size or (dp and size * accum * dp)
    return (
        f"Use batch size {smaller} with accumulation {more}, in place of {size} with {accum}: "
        f"that keeps the global batch{f' of {total}' if total else ''}.",
        {"batch_size": smaller, "grad_accum": more},
    )


def _deepspeed_product(message: str, numbers: Training, dp: int | None) -> Advice:
    if not (match := re.search(r"!= (\d{1,9}) \* (\d{1,9}) \* (\d{1,9})", message)):
        return _NOTHING
    product = math.prod(map(int, match.groups()))
    sizes = "Batch size {} × accumulation {} × dp {}".format(*match.groups())
    return f"{sizes} is {product}, and train_batch_size must be that.", {}


def _nearest_multiple(message: str, numbers: Training, dp: int | None) -> Advice:
    sizes = [int(size) for size in re.findall(r"[(=]([1-9]\d{0,9})\)", message)]
    if len(sizes) < 2:
        return _NOTHING
    unit = math.prod(sizes[1:])
    near = either(*multiples_near(sizes[0], unit))
    return f"{sizes[0]} is no multiple of {unit}: use {near}.", {}


_TAILORS: dict[str, Callable[[str, Training, int | None], Advice]] = {
    "gpu-oom": _smaller_batch,
    "host-oom": _smaller_batch,
    "host-oom-kill": _smaller_batch,
    "deepspeed-batch-size": _deepspeed_product,
    "parallel-size-divisibility": _nearest_multiple,
}
