"""Decides which points of the jobs that a job resumed from lead up to its own."""

import bisect
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nblaunch.metrics.names import find_name, is_evaluation

Points = Mapping[str, Mapping[int, float]]  # by name, and then by rising step


class EarlierSteps(NamedTuple):
    """The part of an earlier job that ends with the checkpoint which the next job loaded."""

    start: int  # the step that it resumed from itself, or 0
    end: int  # the checkpoint's step
    done: int  # the optimizer's steps by then: more, if the program numbers checkpoints by epoch
    reached: int  # the steps that it has done in all


def joined_names(own: Collection[str], earlier: Sequence[Collection[str]]) -> list[str]:
    """Each metric once, as the newest job that has it spells it."""
    names = list(own)
    for others in earlier:
        taken = {find_name(name, others) for name in names}
        names += [name for name in others if name not in taken]
    return names


def joined_points(
    own: Points, earlier: Sequence[tuple[Points, EarlierSteps]]
) -> dict[str, dict[int, float]]:
    """A job's points after those of the earlier jobs, of which the newest is first."""
    result = {}
    for name in joined_names(own, [points for points, _ in earlier]):
        curves = [points.get(find_name(name, points) or name, {}) for points, _ in earlier]
        parts = [(list(curve), part) for curve, (_, part) in zip(curves, earlier, strict=True)]
        counts = kept_counts(name, list(own.get(name, ())), parts)
        joined: dict[int, float] = {}
        for curve, count in reversed(list(zip(curves, counts, strict=True))):
            joined.update(itertools.islice(curve.items(), count))
        if joined := joined | dict(own.get(name, {})):
            result[name] = joined
    return result


def kept_counts(
    name: str, own: Sequence[int], earlier: Sequence[tuple[Sequence[int], EarlierSteps]]
) -> list[int]:
    """How many of its first points each earlier job gives to a metric. The newest is first."""
    counts = []
    later = own[0] if len(own) else math.inf  # the first step of all that follows
    for steps, part in earlier:
        last = min(_last_step(name, steps, part, later), later - 1) if len(steps) else 0
        counts.append(bisect.bisect_right(steps, last))
        later = steps[0] if counts[-1] else later
    return counts


def _last_step(name: str, steps: Sequence[int], part: EarlierSteps, later: float) -> float:
    end = part.done if part.end < part.done <= later < math.inf else part.end
    if part.reached <= end:
        return end
    if later == math.inf and 2 * steps[-1] < end:
        return -math.inf  # it may count epochs, and only a later point shows the checkpoint's
    # In a loop that counts from 0, the point of that number comes after the checkpoint.
    return end - (steps[0] == part.start and not is_evaluation(name))
