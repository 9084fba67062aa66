"""Adds up the memory of a rank's tensors as they come and go, and keeps what made the peak."""

from dataclasses import dataclass

from nblaunch.spec.estimate import PARTS

_CUDA_ALIGNMENT = 512  # torch's allocator rounds each size up to it


@dataclass(eq=False, slots=True, kw_only=True)
class Allocation:
    """One storage, which any number of tensors may share."""

    size: int
    has_values: bool  # it holds what it would hold in a real run
    on_gpu: bool
    part: str  # one of `PARTS`. It may become known only after the peak
    share: float = 1  # of its size that counts. Less for a calculated shard, and 0 for a file


class Total:
    """The sum of some allocations."""

    def __init__(self) -> None:
        self.live: dict[Allocation, int] = {}
        self.now = self.peak = 0
        self._at_peak: dict[Allocation, int] | None = None  # None while the peak is the present

    def set(self, allocation: Allocation, size: int) -> None:
        change = size - self.live.get(allocation, 0)
        if change < 0 and self._at_peak is None:
            self._at_peak = self.live.copy()
        if size:
            self.live[allocation] = size
        else:
            self.live.pop(allocation, None)
        self.now += change
        if self.now > self.peak:
            self.peak, self._at_peak = self.now, None

    def parts(self) -> dict[str, int]:
        """The peak, by what its bytes were for."""
        parts = dict.fromkeys(PARTS, 0)
        for allocation, size in (self._at_peak or self.live).copy().items():
            parts[allocation.part] += size
        return parts


class Ledger:
    def __init__(self) -> None:
        self.everywhere, self.on_gpu = Total(), Total()

    def set_size(self, allocation: Allocation, size: int) -> None:
        """Records an allocation or a resize. A size of 0 frees it."""
        allocation.size = size
        counted = round(size * allocation.share)
        self.everywhere.set(allocation, counted)
        if allocation.on_gpu:
            self.on_gpu.set(allocation, counted + -counted % _CUDA_ALIGNMENT)

    def set_share(self, allocation: Allocation, share: float) -> None:
        allocation.share = share
        self.set_size(allocation, allocation.size)
