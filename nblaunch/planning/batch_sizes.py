"""The decisions of `--batch-size auto`: which sizes it may take, and which one to measure next."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nblaunch.planning.fixes import Planner
from nblaunch.spec.arithmetic import divisors
from nblaunch.spec.options import AUTO, TRAINING, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, Problem, error
from nblaunch.store.batch_search import Measurement

MARGIN = 0.1  # of the memory stays free: for fragmentation, and for batches larger than the first
LARGEST = 65_536
FIRST = 2  # BatchNorm cannot train on one sample
TRIAL_GROWTH = 4  # times a size that fits: a trial takes real memory
_CLOSE = 1.025  # a size that is this close to a measured one is not measured

NEEDS_BUDGET = (
    "On a CPU, --batch-size auto needs a budget for the tensors of one rank. "
    "Give one, such as --device-memory 2GB."
)
_NOTHING_TO_CHOOSE = error(
    "The accumulation and the global batch fix the batch size, so auto has nothing to choose. "
    "Leave out --grad-accum.",
    "batch_size",
    Fix("Derive the accumulation", {"grad_accum": None}),
)


def allowed_sizes(global_batch: int | None, dp: int | None) -> Sequence[int]:
    if global_batch and dp and global_batch % dp == 0:
        return divisors(global_batch // dp)
    return range(1, LARGEST + 1)


def sizes_around(size: int, per_step: int | None) -> list[int]:
    """A few sizes between which the memory at others can be interpolated.

    `per_step` is a rank's share of a fixed global batch. Only that size has no accumulation.
    """
    sizes = divisors(per_step) if per_step else range(1, LARGEST + 1)
    largest = sizes[-2:] if per_step else [at_most(sizes, 4 * size)]
    return sorted({at_most(sizes, min(FIRST, size - 1)), size, *largest})


def plan_before_search(options: Options, planner: Planner) -> Plan:
    """The plan for batch size 1, in which all that depends on the batch size is unknown."""
    if options.grad_accum and options.global_batch_size:
        plan = planner(options.updated({"batch_size": None}))
        return replace(plan, problems=(_NOTHING_TO_CHOOSE, *plan.problems))
    plan, other = (planner(options.updated({"batch_size": size})) for size in (1, 2))
    # An option or the program's flags may hold the global batch, whatever the batch size.
    total = plan.global_batch_size if plan.global_batch_size == other.global_batch_size else None
    if (second := allowed_sizes(total, plan.dp)[:2][-1]) != 2:
        other = planner(options.updated({"batch_size": second}))
    unknown = {name: None for name in TRAINING if getattr(plan, name) != getattr(other, name)}
    changes = (each if each in other.changes else replace(each, new=AUTO) for each in plan.changes)
    notice = "Launch finds the batch size. The command is shown for batch size 1."
    return replace(
        plan,
        **unknown,  # type: ignore[arg-type]
        changes=tuple(changes),
        problems=(*_obstacles(options, plan, total), *plan.problems),
        notice=f"{plan.notice} {notice}".strip(),
    )


def _obstacles(options: Options, plan: Plan, total: int | None) -> Iterator[Problem]:
    on_cluster = bool(options.hosts or options.slurm)
    by_hand = plan.nnodes != 1 and not (on_cluster or options.estimate)
    reasons = {
        "measures the ranks by their hooks. Leave out --no-hooks": options.no_hooks,
        "needs new ranks for each trial. Leave out --group": options.group,
        "has to start every node. Use --hosts or --slurm": by_hand,
        "needs the number of ranks, to divide the global batch. Give -n": total and not plan.dp,
    }
    for reason, holds in reasons.items():
        if holds:
            yield error(f"--batch-size auto {reason}, or give a number.", "batch_size")
    if plan.device == "cpu" and not (options.device_memory or on_cluster or options.estimate):
        yield error(NEEDS_BUDGET, "device_memory")


def limit_for_tensors(memory: int, not_tensors: int) -> int:
    return max(round(memory * (1 - MARGIN)) - not_tensors, 0)


def largest_that_fits(measured: Sequence[Measurement]) -> int:
    """0 if none does."""
    return max((each.batch_size for each in measured if each.fits), default=0)


def at_most(sizes: Sequence[int], size: float) -> int:
    """The largest of the sorted sizes that is no larger, or else the smallest."""
    return sizes[max(bisect.bisect_right(sizes, size) - 1, 0)]


def next_size(
    sizes: Sequence[int], measured: Sequence[Measurement], growth: int, slope: float | None = None
) -> int | None:
    """The size to measure next, or None once the largest that fits is known to within 5%.

    It is at most `growth` times a size that fits. `slope` is bytes for each sample, from elsewhere.
    """
    low, high = _bracket(measured)
    between = sizes[
        bisect.bisect_right(sizes, low * _CLOSE) : bisect.bisect_left(sizes, high / _CLOSE)
    ]
    return at_most(between, expected_size(measured, growth, slope)) if between else None


def expected_size(
    measured: Sequence[Measurement], growth: int, slope: float | None = None
) -> float:
    """Where the peak reaches the limit: by the secant method, or else by bisection."""
    low, high = _bracket(measured)
    slope = slope_of(measured) or slope
    last = next((each for each in reversed(measured) if each.peak_bytes is not None), None)
    size = math.inf
    if last and slope:
        size = last.batch_size + ((last.limit_bytes or 0) - (last.peak_bytes or 0)) / slope
    if not low <= size < high and high < math.inf:
        size = math.sqrt(low * high) if low else high / 2 if size > 0 else 0
    return min(size, low * growth) if low else size


def slope_of(measured: Sequence[Measurement]) -> float | None:
    """Bytes for each sample, by the last two peaks. None unless the larger size took more."""
    peaks = [(m.batch_size, m.peak_bytes) for m in measured if m.peak_bytes is not None][-2:]
    if len(peaks) < 2:
        return None
    (size, peak), (other_size, other_peak) = peaks
    slope = (other_peak - peak) / (other_size - size)
    return slope if slope > 0 else None


def largest_effective(measured: Sequence[Measurement], keeps_global_batch: bool) -> int | None:
    """The size beyond which the program's batches do not grow, as when they hold all its data.

    It is 0 if they do not follow the batch size at all, and None if no such size has shown.
    """
    peaks = sorted((m for m in measured if m.peak_bytes is not None), key=lambda m: m.batch_size)
    for small, large in itertools.pairwise(peaks):
        if (seen := small.seen_batch_size) and seen == large.seen_batch_size:
            return seen if seen <= small.batch_size else 0
        if seen == small.batch_size and seen < (large.seen_batch_size or 0) < large.batch_size:
            return large.seen_batch_size
        # Equal peaks alone prove little: with small batches the peak is in the optimizer's step.
        same_flops = small.flops_per_step and small.flops_per_step == large.flops_per_step
        is_proven = (same_flops and not keeps_global_batch) or large.batch_size == LARGEST
        is_far = large.batch_size >= 2 * small.batch_size
        if is_proven and is_far and small.peak_bytes == large.peak_bytes:
            first = next(m.batch_size for m in peaks if m.peak_bytes == small.peak_bytes)
            return first if first > FIRST else 0
    return None


def _bracket(measured: Sequence[Measurement]) -> tuple[int, float]:
    """The largest size that fits, and the smallest larger one that does not."""
    low = largest_that_fits(measured)
    return low, min((m.batch_size for m in measured if m.batch_size > low), default=math.inf)
