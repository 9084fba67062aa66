"""An estimate: the memory and the FLOPs of one rank, found without running the job."""

from dataclasses import dataclass
from typing import Any, Literal

from nblaunch.spec.codec import encode
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size

PARTS = ("weights", "gradients", "optimizer", "activations", "other")
# Rules of thumb for a GPU: CUDA's context with its libraries, NCCL, and a share for fragmentation.
_CONTEXT, _NCCL, _FRAGMENTATION = 768 << 20, 768 << 20, 0.1
_HOW = "The program has really run, on fake tensors, until it ended or had made two steps."


@dataclass(frozen=True, kw_only=True, repr=False)
class Estimate:
    """What one rank's tensors take at their peak, over the first two optimizer steps.

    The numbers from `batch_size` to `precision` are those that the program was seen to use. One
    that was not seen is None.
    """

    parts: dict[str, int]  # bytes at the moment of the peak, by the names in `PARTS`
    flops_per_step: int | None = None  # of one rank, in one optimizer step
    device: Literal["cpu", "cuda"] = "cuda"  # what the estimate is for; it need not be here
    device_memory: int | None = None  # of one device, in bytes
    allowance_bytes: int = 0  # for what is not tensors. It is no part of the peak
    batch_size: int | None = None
    grad_accum: int | None = None
    world_size: int = 1
    strategy: str | None = None
    precision: str | None = None
    by_formula: bool = False  # the sharding was calculated, and not run
    notes: tuple[str, ...] = ()  # what the figures assume, or leave out

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        """Whether the peak and the allowance fit the device. None if its memory is not known."""
        if self.device_memory is None:
            return None
        return self.peak_bytes + self.allowance_bytes <= self.device_memory

    def to_json(self) -> dict[str, Any]:
        return {"peak_bytes": self.peak_bytes, "fits": self.fits, **encode(self)}

    def __repr__(self) -> str:
        formula = ", by formula" if self.by_formula else ""
        rows = [("peak", f"{format_size(self.peak_bytes)} of tensors on each rank{formula}")]
        rows += [(f"  {part}", format_size(size)) for part, size in self.parts.items()]
        if self.allowance_bytes:
            rows.append(("allowance", f"{format_size(self.allowance_bytes)} that is not tensors"))
        if self.device_memory is None:
            rows.append(("fits", "not known: give device_memory"))
        else:
            answer = "yes" if self.fits else "no"
            rows.append(("fits", f"{answer}: a device has {format_size(self.device_memory)}"))
        if self.flops_per_step is not None:
            rows.append(("FLOPs", f"{self.flops_per_step:.3g} in one step of one rank"))
        rows.append(("for", self.settings()))
        rows += [("note", note) for note in (*self.notes, _HOW)]
        return "\n".join(f"{label:<14} {text}" for label, text in rows)

    def settings(self) -> str:
        settings = (
            count(self.world_size, f"{self.device} rank"),
            self.strategy,
            self.precision,
            self.batch_size and f"batch size {self.batch_size}",
            self.grad_accum and f"accumulation {self.grad_accum}",
        )
        return ", ".join(str(setting) for setting in settings if setting)


def allowance(device: str, world_size: int, peak_bytes: int) -> int:
    """The bytes of a device that are not tensors. On a CPU only tensors are budgeted."""
    if device == "cpu":
        return 0
    return _CONTEXT + (_NCCL if world_size > 1 else 0) + round(_FRAGMENTATION * peak_bytes)
