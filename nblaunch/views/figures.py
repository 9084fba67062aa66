"""The panel's pictures of a plan: its batch, its learning rate, and which rank does what."""

from __future__ import annotations

import math

from nblaunch.spec.arithmetic import warmup_steps
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import count
from nblaunch.spec.schedules import Schedule
from nblaunch.store.records import Mark
from nblaunch.views.charts import COLOURS, Chart, Curve
from nblaunch.views.markup import Html, join, tag

MOST_CELLS = 32
POINTS = 200
STAND_IN_STEPS = 1000
_AXES = ("pp", "dp", "cp", "tp")  # as in the ranks' mesh: the last one varies fastest


def batch_sum(plan: Plan) -> Html:
    total = plan.global_batch_size
    if not total or total != (plan.batch_size or 0) * (plan.grad_accum or 0) * (plan.dp or 0):
        return tag("p.muted", "Any two of the batch numbers give the third.")
    product = f"{plan.batch_size:,} × {plan.grad_accum:,} × dp {plan.dp:,} = "
    tokens = join(", ", tag("b", count(total * plan.seq_len, "token"))) if plan.seq_len else ""
    return tag("p", tag("span.muted", product), tag("b", count(total, "sample")), tokens, " a step")


def rate_curve(plan: Plan) -> Chart | None:
    """The very function that the ranks' scheduler calls."""
    if plan.lr is None:
        return None
    stand_in = max(STAND_IN_STEPS, 10 * plan.warmup if isinstance(plan.warmup, int) else 0)
    steps = plan.steps or stand_in
    warmup = warmup_steps(plan.warmup or 0, steps) or 0
    schedule = Schedule(plan.schedule or "constant", plan.lr, plan.min_lr, warmup, steps)
    at = sorted({min(warmup, steps), *(steps * point // POINTS for point in range(POINTS + 1))})
    return Chart(
        "lr",
        [Curve(at, [schedule.lr(step) for step in at])],
        latest="" if plan.steps else f"if the run had {steps:,} steps",
        marks=[Mark(warmup, "")] if warmup else [],
    )


def rank_map(plan: Plan) -> Html:
    """A box for each node and a cell for each rank. One colour is one copy of the model."""
    if not (plan.world_size and plan.dp and plan.nproc):
        return Html()
    sizes = {axis: getattr(plan, axis) or 1 for axis in _AXES}
    shown = min(plan.world_size, MOST_CELLS)
    nodes = [
        tag(
            "div.node",
            plan.nnodes != 1 and tag("span.muted", f"node {first // plan.nproc}"),
            (_cell(rank, sizes) for rank in range(first, min(first + plan.nproc, shown))),
        )
        for first in range(0, shown, plan.nproc)
    ]
    product = " × ".join(f"{axis} {n}" for axis, n in sizes.items() if n > 1 or axis == "dp")
    more = plan.world_size > shown and f"; the first {shown} are drawn"
    caption = tag("p.muted", f"{count(plan.world_size, 'rank')} = {product}", more)
    return join(tag("div.nodes", nodes), caption)


def _cell(rank: int, sizes: dict[str, int]) -> Html:
    place = {
        axis: rank // math.prod(sizes[inner] for inner in _AXES[index + 1 :]) % sizes[axis]
        for index, axis in enumerate(_AXES)
    }
    roles = [f"{axis} {at}" for axis, at in place.items() if sizes[axis] > 1 or axis == "dp"]
    model_parallel = math.prod(sizes.values()) > sizes["dp"]
    colour = COLOURS[place["dp"] % len(COLOURS) if model_parallel else 0]
    return tag(
        "div.cell",
        tag("b", str(rank)),
        (tag("span", role) for role in roles),
        style=f"--nbl-tone: {colour}",
        title=f"Rank {rank}: {', '.join(roles)}",
    )
