"""Sums up a rank's recent steps, so that a rare long step does not change the figures."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median

from nblaunch.integrations.timeline import MeasuredStep
from nblaunch.store.timing import RankTiming, StepTime

_MIN_REGULAR = 0.25  # of the steps. With fewer, the epochs are so short that all steps count
_MAX_PAUSES = 2  # more long steps than this are part of the routine
_LONG = 3  # times the longest of the other steps

_Average = Callable[[list[float]], float]


def summarize(recent: Sequence[MeasuredStep]) -> RankTiming:
    """Workers often deliver batches in bursts, which only a mean shows, and no median."""
    if not recent:
        return RankTiming()
    regular = [step for step in recent if step.is_regular]
    steps = _without_pauses(regular if len(regular) >= _MIN_REGULAR * len(recent) else recent)
    times, middle = [step.time for step in steps], len(steps) // 2
    mean = _combined(times, fmean)
    return RankTiming(
        steps=len(steps),
        median=_combined(times, median),
        mean=mean,
        halves=tuple(_combined(half, fmean) for half in (times[:middle], times[middle:]) if half),
        work_deviation=math.sqrt(fmean((time.work - mean.work) ** 2 for time in times)),
        samples=_of_known([step.samples for step in steps], fmean),
        tokens=_of_known([step.tokens for step in steps], fmean),
    )


def _without_pauses(steps: Sequence[MeasuredStep]) -> Sequence[MeasuredStep]:
    """Such as a compilation, or a checkpoint."""
    longest_first = sorted((step.time.step for step in steps), reverse=True)
    limit = _LONG * longest_first[min(_MAX_PAUSES, len(steps) // 2)]
    return [step for step in steps if step.time.step - (step.time.data or 0) <= limit]


def _combined(times: Sequence[StepTime], average: _Average) -> StepTime:
    return StepTime(
        step=average([time.step for time in times]),
        data=_of_known([time.data for time in times], average),
        optimizer=_of_known([time.optimizer for time in times], average),
        communication=average([time.communication for time in times]),
        preempted=average([time.preempted for time in times]),
    )


def _of_known(values: Sequence[float | None], average: _Average) -> float | None:
    """None unless nearly every step has a value: a batch may serve many steps, as in PPO."""
    known = [value for value in values if value is not None]
    return average(known) if len(known) >= 0.9 * len(values) else None
