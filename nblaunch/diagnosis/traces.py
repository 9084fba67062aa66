"""Reads a trace of torch's profiler: where a rank's steps went, and its costliest operations."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nblaunch.store.requests import STEP_MARK

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_LOADER = "enumerate(DataLoader)"
_COLLECTIVES = ("gloo:", "mpi:", "nccl", "rccl")
_MICROSECONDS = 1e6

TraceEvent = dict[str, Any]
Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class RankProfile:
    """The seconds of a mean step. The parts do not overlap, and add up to the step."""

    data: float  # NaN if no DataLoader gave a batch
    compute: float
    communication: float  # that no computation has hidden
    idle: float | None  # of a GPU, for any other reason
    operations: dict[str, tuple[float, float]]  # by name: the seconds, and the calls


def read_trace(trace: dict[str, Any]) -> RankProfile:
    """It raises ValueError or KeyError if the trace is not one that the hooks have made."""
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    on_cpu = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    first, *_, last = marks = sorted((e for e in on_cpu if e["name"] == STEP_MARK), key=_begin)
    own_thread = [event for event in on_cpu if event["tid"] == first["tid"]]
    loading = [_interval(event) for event in own_thread if event["name"].startswith(_LOADER)]
    window = _begin(first), _begin(last)

    if kernels := [event for event in events if event.get("cat") in _ON_GPU]:
        window = _on_gpu(window[0], events), _on_gpu(window[1], events)
        operations = [(kernel, [_interval(kernel)]) for kernel in kernels]
        computing = [_interval(kernel) for kernel in kernels if not _is_collective(kernel)]
        others = [event for event in on_cpu if event["name"].startswith("gloo:")]
        sending = [_interval(event) for event in (*filter(_is_collective, kernels), *others)]
        compute, communication, data = _in_order_of_claim(window, computing, sending, loading)
    else:
        operations = list(_own_intervals([e for e in own_thread if e["cat"] == "cpu_op"]))
        computing = [each for event, own in operations if _computes(event) for each in own]
        sending = [_interval(event) for event in on_cpu if _is_collective(event)]
        operations = [(event, own) for event, own in operations if _computes(event)]
        data, _, communication = _in_order_of_claim(window, loading, computing, sending)
        compute = window[1] - window[0] - data - communication  # with Python's own time

    steps = len(marks) - 1
    scale = _MICROSECONDS * steps
    idle = window[1] - window[0] - data - compute - communication
    return RankProfile(
        data=data / scale if loading else math.nan,
        compute=compute / scale,
        communication=communication / scale,
        idle=idle / scale if kernels else None,
        operations=_by_name(operations, window, steps),
    )


def _is_collective(event: TraceEvent) -> bool:
    return bool(event["name"].startswith(_COLLECTIVES))


def _computes(event: TraceEvent) -> bool:
    """Other operations, such as the hooks of FSDP, may have a wait in their own time."""
    return bool(event["name"].startswith("aten::") or "Compiled" in event["name"])


def _on_gpu(moment: float, events: Sequence[TraceEvent]) -> float:
    """When the GPU had done all that was launched before this moment."""
    launches = (e for e in events if e.get("cat") in _LAUNCHES and _begin(e) < moment)
    launched = {event["args"].get("correlation") for event in launches}
    kernels = (e for e in events if e.get("cat") in _ON_GPU)
    return max(
        [moment, *(_interval(k)[1] for k in kernels if k["args"]["correlation"] in launched)]
    )


def _own_intervals(events: Iterable[TraceEvent]) -> Iterator[tuple[TraceEvent, list[Interval]]]:
    """Each event of one thread, with the times in which no event inside it was running."""
    running: list[tuple[TraceEvent, list[float]]] = []  # with the moments at which it had a change

    def finish(until: float) -> Iterator[tuple[TraceEvent, list[Interval]]]:
        while running and _interval(running[-1][0])[1] <= until:
            event, moments = running.pop()
            moments.append(_interval(event)[1])
            yield event, list(zip(moments[::2], moments[1::2], strict=True))

    for event in sorted(events, key=lambda event: (_begin(event), -event["dur"])):
        yield from finish(_begin(event))
        if running:
            running[-1][1].extend(_interval(event))
        running.append((event, [_begin(event)]))
    yield from finish(math.inf)


def _in_order_of_claim(window: Interval, *kinds: list[Interval]) -> list[float]:
    """The time of each kind within the window. Where two overlap, the earlier kind has it."""
    covered = [_length(together, window) for together in itertools.accumulate(kinds)]
    return [after - before for before, after in itertools.pairwise([0.0, *covered])]


def _length(intervals: Iterable[Interval], window: Interval) -> float:
    """Of their union, within the window."""
    total, reached = 0.0, window[0]
    for begin, end in sorted(intervals):
        if (end := min(end, window[1])) > (begin := max(begin, reached)):
            total, reached = total + end - begin, end
    return total


def _by_name(
    operations: Iterable[tuple[TraceEvent, list[Interval]]], window: Interval, steps: int
) -> dict[str, tuple[float, float]]:
    seconds: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for event, own in operations:
        if window[0] <= _begin(event) < window[1] and not _is_collective(event):
            name = event["name"]
            seconds[name] = seconds.get(name, 0.0) + _length(own, window) / _MICROSECONDS
            calls[name] += 1
    return {name: (seconds[name] / steps, calls[name] / steps) for name in seconds}


def _begin(event: TraceEvent) -> float:
    return float(event["ts"])


def _interval(event: TraceEvent) -> Interval:
    return event["ts"], event["ts"] + event["dur"]
