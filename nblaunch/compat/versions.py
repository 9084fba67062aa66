"""The oldest supported version of each library, and the features that need a later one."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from nblaunch.compat.private import Unsupported

OLDEST = {"torch": "2.4", "accelerate": "1.0", "transformers": "4.46"}

# Gives a package's version in some Python, or None if it is not installed there.
VersionOf = Callable[[str], str | None]


def release(version: str | None) -> tuple[int, ...]:
    """The first two numbers, so that a build such as 2.6.0a0+git counts as 2.6."""
    return tuple(map(int, re.findall(r"\d+", version or "")[:2]))


def installed(package: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=package)), None)


def is_before(package: str, first: str, version_of: VersionOf = installed) -> bool:
    """Whether the package is older than `first`. An unknown version counts as new."""
    version = version_of(package)
    return version is not None and release(version) < release(first)


@dataclass(frozen=True)
class Feature:
    name: str
    needs: dict[str, str]  # each package's first version that has it
    alternative: str

    def why_unavailable(self, version_of: VersionOf = installed) -> str:
        """Empty if every package is new enough."""
        old = [name for name, first in self.needs.items() if is_before(name, first, version_of)]
        needed = " and ".join(f"{name} {self.needs[name]}" for name in old)
        found = " and ".join(f"{name} {version_of(name)}" for name in old)
        message = f"{self.name} needs {needed} or later, and the job's Python has {found}."
        return f"{message} Upgrade, or {self.alternative}." if old else ""

    def require(self) -> None:
        if reason := self.why_unavailable():
            raise Unsupported(reason)


_USE_DDP = "use --strategy ddp"
FSDP2 = Feature("FSDP2", {"torch": "2.6"}, _USE_DDP)
ACCELERATE_FSDP2 = Feature("FSDP2", {**FSDP2.needs, "accelerate": "1.7"}, _USE_DDP)
TRAINER_FSDP2 = Feature("FSDP2", {**ACCELERATE_FSDP2.needs, "transformers": "4.52"}, _USE_DDP)
REPLICATED_STAGES = Feature("--pp with replicas", FSDP2.needs, "launch one rank for each stage")
FSDP2_ON_CPU = Feature("FSDP2 on a CPU", {"torch": "2.8"}, "use plain DDP")
TP = Feature("--tp", {"torch": "2.6"}, "leave it out")
TRANSFORMERS_TP = Feature(
    "--tp by a transformers model's own plan",
    {"transformers": "5.23"},
    "give cfg.wrap() a plan of torch's ColwiseParallel and RowwiseParallel",
)
ESTIMATE = Feature("An estimate", {"torch": "2.6"}, "measure the peak in a short job")
