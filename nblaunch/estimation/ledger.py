"""Adds up the memory of a rank's tensors as they come and go, and keeps what made the peak."""

from dataclasses import dataclass

from nblaunch.spec.estimate import PARTS

_CUDA_ALIGNMENT = 512  # torch's allocator rounds each size up to it


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage, which any number of tensors may share."""

    size: int
    on_device: bool  # it takes the memory that is estimated, and not that of a GPU's host
    has_values: bool  # it holds what it would hold in a real run
    part: str  # one of `PARTS`. It may become known only after the peak
    share: float = 1  # of its size that this rank holds, where sharding is calculated


class Ledger:
    def __init__(self, is_gpu: bool) -> None:
        self._alignment = _CUDA_ALIGNMENT if is_gpu else 1
        self.live: dict[Allocation, int] = {}
        self.total = self.peak = 0
        self._at_peak: dict[Allocation, int] | None = None  # None while the peak is the present

    def set_size(self, allocation: Allocation, size: int) -> None:
        """Records an allocation or a resize. A size of 0 frees it."""
        allocation.size = size
        size = round(size * allocation.share)
        taken = size + -size % self._alignment if allocation.on_device else 0
        change = taken - self.live.get(allocation, 0)
        if change < 0 and self._at_peak is None:
            self._at_peak = self.live.copy()
        if taken:
            self.live[allocation] = taken
        else:
            self.live.pop(allocation, None)
        self.total += change
        if self.total > self.peak:
            self.peak, self._at_peak = self.total, None

    def set_share(self, allocation: Allocation, share: float) -> None:
        allocation.share = share
        self.set_size(allocation, allocation.size)

    def parts(self) -> dict[str, int]:
        """The peak, by what its bytes were for."""
        parts = dict.fromkeys(PARTS, 0)
        for allocation, size in list((self._at_peak or self.live).items()):
            parts[allocation.part] += size
        return parts
