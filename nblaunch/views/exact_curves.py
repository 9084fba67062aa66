"""A chart's curves from all of a metric's points: by rank, and on an axis of time or tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nblaunch.client.job import Job, Join
from nblaunch.metrics.exact import ExactCurve
from nblaunch.metrics.exact_history import ExactHistory
from nblaunch.views.charts import COLOURS, ChartCurve, UnknownAxis
from nblaunch.views.snapshot import JobSnapshot

MAX_RANKS = 16  # with a curve each
# What programs call the count of tokens so far.
TOKEN_COUNTS = (
    *("num_input_tokens_seen", "num_tokens", "tokens", "total_tokens", "tokens_seen"),
    *("consumed_tokens", "train/tokens", "train/num_tokens", "train/num_input_tokens_seen"),
)
_RANK_JITTER = 5.0  # seconds; a point that is older still than the one before is a dead attempt's


class _Placed(NamedTuple):
    curve: ExactCurve
    positions: NDArray[np.float64]  # rising
    note: str = ""


def exact_history(job: Job, joins: Sequence[Join], names: Sequence[str]) -> ExactHistory:
    earlier = [(w.exact_metrics(names), steps, w.ended) for _, w, steps, _ in joins if w]
    return ExactHistory(job.exact_metrics(names), earlier)


def exact_curves(
    snapshot: JobSnapshot, exact: ExactHistory, name: str, axis: str, by_rank: bool
) -> tuple[list[ChartCurve], list[str]]:
    """The curves, and notes on them. It raises UnknownAxis."""
    ranks = exact.ranks(name) if by_rank else []
    notes = [f"the first {MAX_RANKS} of {len(ranks):,} ranks"] if len(ranks) > MAX_RANKS else []
    curves = []
    shown: list[int | None] = [*ranks[:MAX_RANKS]] or [None]
    for rank in shown:
        if not (curve := exact.curve(name, rank)):
            continue
        if axis == "tokens":
            curve, positions, note = _by_tokens(curve, snapshot, exact)
        else:
            curve, positions, note = _by_time(curve) if axis == "time" else (curve, np.empty(0), "")
        steps, values, places = (_as_sequence(a) for a in (curve.steps, curve.values, positions))
        label, colour = "" if rank is None else f"rank {rank}", COLOURS[(rank or 0) % len(COLOURS)]
        curves.append(ChartCurve(steps, values, label, colour, positions=places))
        notes.append(note)
    return curves, notes


def _as_sequence(array: NDArray[Any]) -> Any:
    """It has Python's own numbers, and is no copy."""
    return np.ascontiguousarray(array).data


def _by_time(curve: ExactCurve) -> _Placed:
    latest = np.fmax.accumulate(curve.seconds)
    if not (known := curve.seconds >= latest - _RANK_JITTER).any():
        raise UnknownAxis("the times of its points are not known")
    distinct = np.arange(known.sum()) * 1e-9  # a chart has one point at each position
    return _Placed(curve if known.all() else curve.at(known), latest[known] + distinct)


def _by_tokens(curve: ExactCurve, snapshot: JobSnapshot, exact: ExactHistory) -> _Placed:
    for name in TOKEN_COUNTS:
        counts = exact.curve(name)
        if counts and len(counts.steps) > 1 and (np.diff(counts.values) > 0).all():
            within = curve.at((curve.steps >= counts.steps[0]) & (curve.steps <= counts.steps[-1]))
            if len(within.steps):
                positions = np.interp(within.steps, counts.steps, counts.values)
                return _Placed(within, positions, f"tokens by the metric {name}")
    if not (per_step := _tokens_a_step(snapshot.job)):
        raise UnknownAxis("tokens need --seq-len and the batch size, or a count named tokens")
    done = snapshot.summary.step or 0
    if not done / 2 - 1 <= curve.steps[-1] <= 2 * done + 1:
        raise UnknownAxis("its steps do not seem to be the optimizer's")
    if any(_tokens_a_step(join.writer) != per_step for join in snapshot.joins if join.writer):
        raise UnknownAxis("an earlier job had another number of tokens a step")
    from_zero = snapshot.summary.series[0].steps[0] == 0
    steps_done = (curve.steps + from_zero).astype(np.float64)
    return _Placed(curve, steps_done * per_step, f"{per_step:,} tokens a step")


def _tokens_a_step(job: Job) -> int:
    plan = job.plan
    return (job.observed.global_batch_size or plan.global_batch_size or 0) * (plan.seq_len or 0)
