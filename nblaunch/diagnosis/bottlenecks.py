"""Says what holds a job up, if that is clear: its input, or a rank for which the others wait.

Ranks that exchange gradients all have the same step time. The slow one is the one that waits
least in collectives, or longest for its data.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean, median_low

from nblaunch.diagnosis.stacks import name_ranks
from nblaunch.spec.times import format_seconds
from nblaunch.store.timing import RankTiming, StepTime

_MIN_STEPS = 6
_MIN_SECONDS = 0.01  # lost in each step
_MIN_TOTAL = 0.3  # seconds lost in all the steps
_INPUT_SHARE, _LATE_SHARE = 0.3, 0.2  # of a step
_STANDARD_ERRORS = 4  # batches of different lengths make now one rank late, and now another

_FASTER_INPUT = (
    "Give the DataLoader more workers (num_workers, with persistent_workers=True), prepare the "
    "samples before the training, or read them from a faster disk."
)
_SLOW_LOADER = (
    "Look at the disk or network that it reads from, at the size of its samples, and at the CPUs "
    "of its workers. More workers (num_workers) may hide the wait."
)
_SLOW_WORK = (
    "Look for work that no other rank does, such as logging or saving, for longer batches, and "
    "for a device that is slower, hot or shared. job.profile() shows each rank's operations."
)

Times = Mapping[int, StepTime]  # by rank


def input_bound(timings: Mapping[int, RankTiming]) -> str:
    """The numbers and what to try. Empty unless most ranks wait long for their data."""
    means, starved = _means(timings), _throughout(timings, _starved)
    if 2 * len(starved) <= len(means):
        return ""
    data, step = _mean(means, starved, _data), _mean(means, starved, _step)
    if not _is_worth_saying(data, timings):
        return ""
    who = "The training" if len(starved) == len(means) else name_ranks(starved)
    verb = "wait" if len(starved) < len(means) else "waits"
    return (
        f"The job is bound by its input. {who} {verb} {format_seconds(data)} for data in a step of "
        f"{format_seconds(step)} ({data / step:.0%}). {_FASTER_INPUT}"
    )


def slow_rank(timings: Mapping[int, RankTiming]) -> str:
    """For ranks that work together. Empty unless some of them clearly hold up the others."""
    means = _means(timings)
    if late := _throughout(timings, _late_for_data):
        part, cause, advice = _data, "for data", _SLOW_LOADER
    elif late := _beyond_chance(timings, _throughout(timings, _late_for_work)):
        part, cause, advice = _own_time, "for its own work", _SLOW_WORK
    else:
        return ""
    others = means.keys() - late
    own, theirs = _mean(means, late, part), _mean(means, others, part)
    if not others or not _is_worth_saying(own - theirs, timings):
        return ""
    subject = "holds up the others: it" if len(late) == 1 else "hold up the others: each"
    step = format_seconds(_mean(means, late, _step))
    return (
        f"{name_ranks(late)} {subject} needs {format_seconds(own)} {cause} in a step of {step}, "
        f"where the others need {format_seconds(theirs)}. {advice}"
    )


def _starved(times: Times) -> Iterator[int]:
    """On a busy machine even a trivial loader takes many milliseconds."""
    for rank, time in times.items():
        if_idle = _data(time) * time.work / _own_time(time) if _data(time) else 0.0
        if if_idle >= _MIN_SECONDS and _data(time) >= _INPUT_SHARE * time.step:
            yield rank


def _late_for_data(times: Times) -> Iterator[int]:
    """A rank that had to share its CPU more than the others is not to blame for that."""
    data, preempted = _usual(times, _data), _usual(times, lambda time: time.preempted)
    step = _usual(times, _step)
    for rank, time in times.items():
        excess = _data(time) - data
        others_wait = time.step - step < excess / 2
        if others_wait and _is_large(excess - max(0, time.preempted - preempted), time):
            yield rank


def _late_for_work(times: Times) -> Iterator[int]:
    """It also takes others that were seen to wait: ranks may simply do different things."""
    work = _usual(times, lambda time: time.work)
    waiting = -_usual(times, lambda time: -time.communication)
    for rank, time in times.items():
        if _is_large(min(time.work - work, waiting - time.communication), time):
            yield rank


def _is_large(seconds: float, time: StepTime) -> bool:
    return seconds >= max(_MIN_SECONDS, _LATE_SHARE * (time.step - time.preempted))


def _beyond_chance(timings: Mapping[int, RankTiming], late: set[int]) -> set[int]:
    if not late:
        return late
    means = _means(timings)
    work = _usual(means, lambda time: time.work)
    errors = {rank: t.work_deviation / math.sqrt(t.steps) for rank, t in timings.items()}
    usual = median_low(errors.values())
    limits = {rank: work + _STANDARD_ERRORS * math.hypot(errors[rank], usual) for rank in late}
    return {rank for rank in late if means[rank].work > limits[rank]}


def _throughout(
    timings: Mapping[int, RankTiming], find: Callable[[Times], Iterator[int]]
) -> set[int]:
    """The ranks that are found both in the earlier steps and in the later ones."""
    if not timings or any(timing.steps < _MIN_STEPS for timing in timings.values()):
        return set()
    earlier, later = ({rank: t.halves[half] for rank, t in timings.items()} for half in (0, 1))
    return set(find(earlier)) & set(find(later))


def _is_worth_saying(seconds: float, timings: Mapping[int, RankTiming]) -> bool:
    return seconds * min(timing.steps for timing in timings.values()) >= _MIN_TOTAL


def _means(timings: Mapping[int, RankTiming]) -> Times:
    return {rank: timing.mean for rank, timing in timings.items() if timing.mean}


def _usual(times: Times, part: Callable[[StepTime], float]) -> float:
    """Of two ranks it is the lower."""
    return median_low(map(part, times.values()))


def _mean(times: Times, ranks: set[int], part: Callable[[StepTime], float]) -> float:
    return fmean(part(times[rank]) for rank in ranks) if ranks else 0.0


def _step(time: StepTime) -> float:
    return time.step


def _data(time: StepTime) -> float:
    return time.data or 0.0


def _own_time(time: StepTime) -> float:
    return time.step - time.communication
