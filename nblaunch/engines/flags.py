"""The launchers' own flags."""

from __future__ import annotations


def launcher_arity(flag: str) -> int | None:
    """How many values torchrun or Accelerate gives this flag; None if neither has it."""
    return {"standalone": 0, "monitor_interval": 1}.get(flag.lstrip("-").replace("-", "_"))
