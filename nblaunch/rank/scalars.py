"""Turns what a user logs into floats, without waiting for a GPU."""

from __future__ import annotations

import sys
from typing import Any

from nblaunch.errors import LaunchError

_KINDS_OF_NUMBER = "biuf"  # NumPy's codes; it would also make floats of text and complex numbers


class InFlight:
    """A GPU's scalar on its way to the host. It may be read once `arrived()`."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = cuda.Event()
        self._copied.record(cuda.current_stream(tensor.device))

    def arrived(self) -> bool:
        return bool(self._copied.query())

    def __float__(self) -> float:
        return float(self._copy)


def scalar(name: str, value: Any) -> float | InFlight:
    """The one real number in `value`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex() and not value.is_meta:
            value = value.detach()
            if hasattr(value, "full_tensor"):
                value = value.full_tensor()
            return InFlight(value) if value.is_cuda else float(value)
    elif hasattr(value, "dtype") and hasattr(value, "item"):
        if value.size == 1 and value.dtype.kind in _KINDS_OF_NUMBER:
            return float(value.item())
    elif hasattr(value, "__float__"):
        try:
            return float(value)
        except (OverflowError, TypeError, ValueError):
            pass
    raise LaunchError(f"log() takes one real number for each name, and {name} {_instead(value)}")


def _instead(value: Any) -> str:
    kind = type(value).__name__
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return (
            f"is a {kind} of {value.dtype} with shape {tuple(value.shape)}. "
            "Reduce it first, as with .mean()."
        )
    if isinstance(value, dict):
        return "is a dict. Pass it alone, as in log(values, step=step)."
    return f"is {value!r:.60} ({kind}). Leave it out, or print it."
