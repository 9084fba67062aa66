"""The rule that finds a point to be behind: it is worse than the others' median at its step."""

import bisect
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nblaunch.store.job import PRUNED

_FEWEST_OTHERS = 2
_FIRST_SHARE, _LAST_SHARE = 0.1, 0.9  # of its steps, between which a point may be pruned
_WINDOW = 0.2  # the share of its steps so far over which a noisy metric is averaged
_OLDEST_CHECK = 0.25  # the same, for the earliest check that still says how it is doing


@dataclass(frozen=True)
class Checks:
    """What a point's metric has been."""

    values: dict[int, float]  # at the first step that has the metric from 1, 2, 4, 8 and so on
    last_step: int
    last: float

    def up_to(self, step: int) -> "Checks":
        values = {each: value for each, value in self.values.items() if each <= step}
        values.setdefault(step, self.last)
        return Checks(values, step, values[step])


@dataclass(frozen=True)
class Behind:
    step: int
    reason: str


def checks_of(steps: Sequence[int], values: Sequence[float]) -> Checks:
    """`steps` rise. Points that log at the same steps get their checks at the same steps."""
    checks, least = {}, 1
    while (index := bisect.bisect_left(steps, least)) < len(steps):
        step = int(steps[index])
        recent = values[bisect.bisect_right(steps, step * (1 - _WINDOW)) : index + 1]
        checks[step] = float(sum(recent) / len(recent))
        least = 1 << step.bit_length()
    return Checks(checks, int(steps[-1]), float(values[-1]))


def find_behind(
    own: Checks, share_done: float, others: Iterable[Mapping[int, float]], metric: str, mode: str
) -> Behind | None:
    """It compares at the point's latest check that enough others have, at exactly that step."""
    if not _FIRST_SHARE <= share_done <= _LAST_SHARE:
        return None
    if not math.isfinite(own.last):
        step = own.last_step
        return Behind(step, f"{PRUNED} at step {step:,}: its {metric} was {own.last}.")
    others = list(others)
    for step, value in reversed(own.values.items()):
        if step < _OLDEST_CHECK * own.last_step:
            break
        theirs = [each[step] for each in others if math.isfinite(each.get(step, math.nan))]
        if len(theirs) >= _FEWEST_OTHERS and math.isfinite(value):
            median = statistics.median(theirs)
            if value <= median if mode == "min" else value >= median:
                return None
            return Behind(
                step,
                f"{PRUNED}: in the steps up to {step:,}, its recent {metric} averaged {value:.4g}. "
                f"The median of {len(theirs)} other points there was {median:.4g}.",
            )
    return None
