"""The clocks that time a rank's steps. A mark is set now and read later, so no GPU has to wait."""

import time
from abc import ABC, abstractmethod
from typing import Any

import torch

from nblaunch.store.timing import PeakMemory
from nblaunch.system.own_usage import peak_resident_bytes, seconds_preempted


class Clock(ABC):
    card = ""  # the name of its GPU

    @abstractmethod
    def mark(self) -> Any:
        """This moment in the rank's work. None if no mark may be set just now."""

    @abstractmethod
    def has_passed(self, mark: Any) -> bool:
        """Whether this mark, and all before it, can be read."""

    @abstractmethod
    def seconds(self, begin: Any, end: Any) -> float: ...

    @abstractmethod
    def preempted(self) -> float:
        """The seconds so far by which other processes have held the work up."""

    @abstractmethod
    def peak_memory(self) -> PeakMemory: ...


class CpuClock(Clock):
    def mark(self) -> float:
        return time.perf_counter()

    def has_passed(self, mark: float) -> bool:
        return True

    def seconds(self, begin: float, end: float) -> float:
        return end - begin

    def preempted(self) -> float:
        return seconds_preempted()

    def peak_memory(self) -> PeakMemory:
        return PeakMemory(peak_resident_bytes(), "resident")


class GpuClock(Clock):
    """Its marks are events in one stream. A wait that queued kernels cover takes no time there."""

    def __init__(self, device: Any) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self.card = torch.cuda.get_device_name(device)

    def mark(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def has_passed(self, mark: Any) -> bool:
        return not torch.cuda.is_current_stream_capturing() and bool(mark.query())

    def seconds(self, begin: Any, end: Any) -> float:
        return float(begin.elapsed_time(end)) / 1000

    def preempted(self) -> float:
        return 0.0

    def peak_memory(self) -> PeakMemory:
        return PeakMemory(torch.cuda.max_memory_allocated(self._device), "allocated")


def clock_for(device: Any) -> Clock | None:
    """For a rank whose optimizer is on this device. None if that is neither a CPU nor a GPU."""
    if device.type == "cuda":
        return GpuClock(device)
    if device.type != "cpu":
        return None
    is_offloaded = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0
    return GpuClock(torch.cuda.current_device()) if is_offloaded else CpuClock()
