"""The real peak of a process's tensor memory. Only torch's profiler shows that of the CPU."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nblaunch.compat.private import private

_FEATURE = "Measuring the tensor memory of a CPU rank"
_COLLECTIVE, _FUNCTIONAL_COLLECTIVE = "c10d::", "_c10d_functional::"
_FLATTEN = "aten::flatten_dense_tensors"  # which makes the buffer of DDP's first broadcast


class PeakMeter:
    """Measures what torch's allocator holds, from now until `stop`. Use it in one thread.

    On a CPU it slows the program down, leaves out the tensors that exist already, and cannot run
    together with another profiler.
    """

    def __init__(self, device: str) -> None:
        import torch

        self._profiler = None
        if device == "cpu":
            self._profiler = torch.autograd.profiler.profile(profile_memory=True)
            self._profiler.__enter__()
        else:
            torch.cuda.init()  # the allocator has no statistics before that
            torch.cuda.reset_peak_memory_stats()

    def stop(self) -> int:
        """The peak, in bytes."""
        import torch

        if self._profiler is None:
            return int(torch.cuda.max_memory_allocated())
        self._profiler.__exit__(None, None, None)
        events = private(self._profiler, "kineto_results.experimental_event_tree", _FEATURE)()
        return max(itertools.accumulate(size for _, size in sorted(_changes(events))), default=0)


class _Block(NamedTuple):
    address: int
    size: int  # negative for a release
    time: int
    collective: str  # the innermost one that has allocated it, if any


def _changes(events: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """The time and the size of each allocation and each release.

    The profiler misses a release in one of gloo's threads, which may be the last to hold a
    collective's tensor. That shows in memory which is given out again, or which a collective has
    allocated and seems to keep. gloo's own copy then counts until the collective has ended, and
    any other tensor until the next allocation after that, which is the result of its use.
    """
    found = sorted(_walk(events, ""), key=lambda pair: pair[0].start_time_ns)
    ends = sorted(event.end_time_ns for event, _ in found if event.name.startswith(_COLLECTIVE))
    blocks = [
        _Block(event.extra_fields.ptr, size, event.start_time_ns, collective)
        for event, collective in found
        if (size := getattr(event.extra_fields, "alloc_size", 0))
    ]
    live: list[_Block] = []  # by address
    missed: list[_Block] = []
    for block in blocks:
        first = bisect.bisect(live, block.address, key=lambda old: old.address + old.size)
        last = bisect.bisect_left(live, block.address + abs(block.size), key=lambda b: b.address)
        if block.size > 0 or first < last:
            yield block.time, block.size
        missed += live[first:last] if block.size > 0 else []
        live[first:last] = [block] if block.size > 0 else []
    allocations = [block.time for block in blocks if block.size > 0]
    for block in live:
        is_sent = block.time < _next(ends, block.time) < _next(allocations, block.time)
        missed += [block] if block.collective and (is_sent or block.collective != _FLATTEN) else []
    for block in missed:
        end = _next(ends, block.time)
        is_gloos = block.collective.startswith(_COLLECTIVE)
        yield end if is_gloos else _next(allocations, end) + 1, -block.size


def _next(times: list[int], time: int) -> int:
    index = bisect.bisect(times, time)
    return times[index] if index < len(times) else time


def _walk(events: Iterable[Any], collective: str) -> Iterator[tuple[Any, str]]:
    for event in events:
        yield event, collective
        is_collective = event.name.startswith((_COLLECTIVE, _FUNCTIONAL_COLLECTIVE, _FLATTEN))
        yield from _walk(event.children, event.name if is_collective else collective)
