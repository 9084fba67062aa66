"""The real peak of a process's tensor memory. Only torch's profiler shows that of the CPU."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from nblaunch.compat.private import private

_FEATURE = "Measuring the tensor memory of a CPU rank"
_COLLECTIVE = "c10d::"


class PeakMemory:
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


def _changes(events: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """The time and the size of each allocation, and of each release with its sign changed.

    The profiler misses what gloo's threads release. That shows in an address which is given out
    again, or in a copy that a collective has made. Both count until the next collective has ended.
    """
    found = sorted(_walk(events), key=lambda pair: pair[0].start_time_ns)
    ends = sorted(event.end_time_ns for event, _ in found if event.name.startswith(_COLLECTIVE))
    live: dict[int, tuple[int, int, bool]] = {}  # by address: when, the size, whether gloo's

    def missed(time: int, size: int, _: bool) -> tuple[int, int]:
        return next(iter(ends[bisect.bisect(ends, time) :]), time), -size

    for event, in_collective in found:
        if not (size := getattr(event.extra_fields, "alloc_size", 0)):
            continue
        time, address = event.start_time_ns, event.extra_fields.ptr
        if earlier := live.pop(address, None):
            yield missed(*earlier) if size > 0 else (time, size)
        if size > 0:
            live[address] = time, size, in_collective
            yield time, size
    yield from (missed(*allocation) for allocation in live.values() if allocation[2])


def _walk(events: Iterable[Any], in_collective: bool = False) -> Iterator[tuple[Any, bool]]:
    for event in events:
        yield event, in_collective
        yield from _walk(event.children, in_collective or event.name.startswith(_COLLECTIVE))
