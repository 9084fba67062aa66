"""Derives and checks the layout, batch and length numbers that follow from the chosen ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nblaunch.spec.options import Training
from nblaunch.spec.problems import Fix, Problem, count, either, error, use, warning
from nblaunch.spec.values import Warmup, whole

Numbers = dict[str, Any]


@dataclass(frozen=True)
class Resolved:
    training: Training
    dp: int | None  # None if the layout does not divide
    problems: tuple[Problem, ...]


def resolve(training: Training, world: int, nnodes: int = 1) -> Resolved:
    """Fill in all that follows from `training` on `world` ranks."""
    numbers: Numbers = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, **training.numbers()}
    dp, remainder = divmod(world, numbers["tp"] * numbers["pp"] * numbers["cp"])
    if remainder:
        problems = [_bad_layout(numbers, world, nnodes)]
    else:
        problems = [*_experts(numbers, world), *_batch(numbers, dp)]
    lengths = [*_length(numbers), *_warmup(numbers)]
    if problems and "batch_size" in numbers and "global_batch_size" not in numbers:
        lengths = [p for p in lengths if p.fixes]  # tokens will convert once the layout is mended
    problems += [*lengths, *_rates(numbers)]
    return Resolved(Training(**numbers), None if remainder else dp, tuple(problems))


def warmup_steps(warmup: Warmup, steps: int | None, tokens_a_step: int | None = None) -> int | None:
    """The warm-up in steps, if the numbers at hand give it. A ratio rounds up, as in Trainer."""
    if isinstance(warmup, str):
        return whole(warmup.removesuffix("-tokens")) // tokens_a_step if tokens_a_step else None
    if isinstance(warmup, float):
        return None if steps is None else math.ceil(round(warmup * steps, 9))
    return warmup


def multiples_near(value: int, unit: int) -> list[int]:
    """The positive multiples of `unit` on either side of `value`."""
    below = value // unit * unit
    return [multiple for multiple in (below, below + unit) if multiple]


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _bad_layout(n: Numbers, world: int, nnodes: int) -> Problem:
    sizes = {axis: n[axis] for axis in ("tp", "pp", "cp") if n[axis] > 1}
    model = math.prod(sizes.values())
    fixes = []
    for axis, size in sizes.items():
        rest = model // size
        if world % rest == 0:
            fit = max(d for d in divisors(world // rest) if d <= size)
            fixes.append(Fix(f"Use {axis} {fit}", {axis: fit}))
    for ranks in multiples_near(world, math.lcm(model, nnodes)):
        fixes.append(Fix(f"Use {count(ranks, 'rank')}", {"nproc": ranks // nnodes}))
    layout = " × ".join(f"{axis} {size}" for axis, size in sizes.items())
    ways = either(*(fix.label.removeprefix("Use ") for fix in fixes))
    message = f"{layout} cannot run on {count(world, 'rank')}: it needs a multiple of {model}."
    return error(f"{message} Use {ways}.", next(iter(sizes)), *fixes)


def _experts(n: Numbers, world: int) -> Iterator[Problem]:
    ranks = world // n["pp"]
    if ranks % n["ep"]:
        fit = max(d for d in divisors(ranks) if d <= n["ep"])
        message = f"ep {n['ep']} does not divide the {count(ranks, 'rank')} of a pipeline stage."
        yield error(f"{message} Use ep {fit}.", "ep", *use("ep", fit))


def _batch(n: Numbers, dp: int) -> Iterator[Problem]:
    size, accum, total = n.get("batch_size"), n.get("grad_accum"), n.get("global_batch_size")
    if total is None:
        if size:
            n.update(grad_accum=accum or 1, global_batch_size=size * (accum or 1) * dp)
    elif size and accum:
        if size * accum * dp != total:
            yield _disagreement(size, accum, dp, total)
    elif total % (unit := dp * (size or accum or 1)):
        near = multiples_near(total, unit)
        each = f" of batch size {size}" if size else f" with accumulation {accum}" if accum else ""
        message = f"Global batch {total} does not divide among {count(dp, 'rank')}{each}."
        fixes = use("global_batch_size", *near)
        yield error(f"{message} Use {either(*near)}.", "global_batch_size", *fixes)
    else:
        size = size or total // unit
        n.update(batch_size=size, grad_accum=total // (size * dp))


def _disagreement(size: int, accum: int, dp: int, total: int) -> Problem:
    product = size * accum * dp
    fixes = [Fix(f"Use global batch {product}", {"global_batch_size": product})]
    if total % (size * dp) == 0:
        fit = total // (size * dp)
        fixes.append(Fix(f"Use accumulation {fit}", {"grad_accum": fit}))
    ways = either(*(fix.label.removeprefix("Use ") for fix in fixes))
    message = f"Batch size {size} × accumulation {accum} × dp {dp} is {product}, not {total}."
    return error(f"{message} Use {ways}.", "global_batch_size", *fixes)


def _tokens_a_step(n: Numbers) -> int:
    return int(n.get("global_batch_size", 0) * n.get("seq_len", 0))


def _no_token_count(n: Numbers, option: str) -> Problem:
    needs = {"seq_len": "--seq-len", "global_batch_size": "--batch-size or --global-batch-size"}
    missing = ", and ".join(flag for name, flag in needs.items() if name not in n)
    return error(f"Tokens cannot be turned into steps without {missing}.", option)


def _length(n: Numbers) -> Iterator[Problem]:
    per_step = _tokens_a_step(n)
    if "tokens" not in n:
        if per_step and "steps" in n:
            n["tokens"] = n["steps"] * per_step
    elif not per_step:
        yield _no_token_count(n, "tokens")
    elif (steps := n["tokens"] // per_step) == 0:
        message = f"{count(n['tokens'], 'token')} are less than one step. Use {per_step} or more."
        yield error(message, "tokens", *use("tokens", per_step))
    elif n.setdefault("steps", steps) != steps:
        message = f"{count(n['tokens'], 'token')} are {count(steps, 'step')}, not {n['steps']:,}."
        fixes = Fix("Go by tokens", {"steps": None}), Fix("Go by steps", {"tokens": None})
        yield error(f"{message} Give only one of the two.", "steps", *fixes)


def _warmup(n: Numbers) -> Iterator[Problem]:
    if "warmup" not in n:
        return
    asked, steps = n["warmup"], n.get("steps")
    length = warmup_steps(asked, steps, _tokens_a_step(n))
    if length is not None:
        n["warmup"] = length
    if length is None and isinstance(asked, str):
        yield _no_token_count(n, "warmup")
    elif length and steps and length > steps:
        message = f"A warm-up of {count(length, 'step')} is longer than the run of {steps:,}."
        fixes = [
            *use("warmup", "10%"),
            Fix(f"Run {length} steps", {"steps": length, "tokens": None}),
        ]
        yield error(f"{message} Use at most {steps}, such as 10%.", "warmup", *fixes)
    elif isinstance(asked, float) and asked > 1:
        message = f"A warm-up of {asked:.0%} is longer than the run. Use at most 100%."
        yield error(message, "warmup", *use("warmup", "10%"))


def _rates(n: Numbers) -> Iterator[Problem]:
    if "lr" in n and n.get("min_lr", 0) > n["lr"]:
        tenth = float(f"{n['lr'] / 10:g}")
        message = f"The floor {n['min_lr']:g} is above the peak learning rate {n['lr']:g}."
        yield error(
            f"{message} Use a lower one, such as {tenth:g}.", "min_lr", *use("min_lr", tenth)
        )
    if n.get("lr") == 0:
        yield warning("With a learning rate of 0 the model will not change.", "lr")
