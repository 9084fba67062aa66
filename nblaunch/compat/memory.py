"""The real peak of a process's tensor memory. Only torch's profiler shows that of the CPU."""

from collections.abc import Iterable, Iterator
from typing import Any

from nblaunch.compat.private import private

_FEATURE = "Measuring the tensor memory of a CPU rank"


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
            torch.cuda.reset_peak_memory_stats()

    def stop(self) -> int:
        """The peak, in bytes."""
        import torch

        if self._profiler is None:
            return int(torch.cuda.max_memory_allocated())
        self._profiler.__exit__(None, None, None)
        events = private(self._profiler, "kineto_results.experimental_event_tree", _FEATURE)()
        return max(_totals(events), default=0)


def _totals(events: Iterable[Any]) -> Iterator[int]:
    """What the allocator held after each allocation."""
    for event in events:
        yield getattr(event.extra_fields, "total_allocated", 0)
        yield from _totals(event.children)
