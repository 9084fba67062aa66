"""What the plan and the launcher tell a rank, and which of it the program has used."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from dataclasses import dataclass, field, fields
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.rank.events import own_rank, report, run_folder
from nblaunch.spec import variables
from nblaunch.spec.options import Training

_LAUNCHER_VARIABLES = {
    "local_rank": "LOCAL_RANK",
    "world_size": "WORLD_SIZE",
    "attempt": "TORCHELASTIC_RESTART_COUNT",
}


@dataclass(frozen=True, kw_only=True)
class Settings(Training):
    """The helpers read these freely, and call `use` for those that they really apply."""

    grad_accum: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    params: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    output_dir: str = "outputs"
    resume: bool = False
    deepspeed: str | None = None

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    attempt: int = 0

    _used: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def from_environment(cls) -> Settings:
        try:
            planned = dict(json.loads(os.environ.get(variables.CONFIG) or "{}"))
            for name, variable in _LAUNCHER_VARIABLES.items():
                if variable in os.environ:
                    planned[name] = int(os.environ[variable])
        except (ValueError, TypeError) as error:
            names = ", ".join([variables.CONFIG, *_LAUNCHER_VARIABLES.values()])
            raise LaunchError(f"One of {names} is malformed: {error}. Unset it.") from None
        known = {row.name for row in fields(cls)}
        given = {k: v for k, v in planned.items() if k in known and v is not None}
        return cls(**{**given, "rank": own_rank()})

    @property
    def dp(self) -> int:
        dp, remainder = divmod(self.world_size, self.tp * self.pp * self.cp)
        if remainder:
            raise LaunchError(
                f"tp {self.tp} × pp {self.pp} × cp {self.cp} does not divide a world of "
                f"{self.world_size}. Launch a multiple of {self.tp * self.pp * self.cp} ranks."
            )
        return dp

    @property
    def dp_rank(self) -> int:
        """Ranks are numbered as in the mesh: tp varies fastest, then cp, dp and pp."""
        return self.rank // (self.tp * self.cp) % self.dp

    @property
    def stage(self) -> int:
        """This rank's pipeline stage."""
        return self.rank // (self.world_size // self.pp)

    @property
    def chose_accumulation(self) -> bool:
        """False if `grad_accum` is 1 only because the launch says nothing about the batch."""
        return self.grad_accum > 1 or self.batch_size is not None

    @property
    def zero_stage(self) -> int | None:
        return {"zero1": 1, "zero2": 2, "zero3": 3}.get(self.strategy or "")

    @property
    def resuming(self) -> bool:
        return self.resume or self.attempt > 0

    def use(self, *names: str) -> None:
        """Report, once each, that these options had an effect."""
        if new := [name for name in names if name not in self._used]:
            self._used.update(new)
            report("read", names=new)

    def has_used(self, name: str) -> bool:
        return name in self._used

    def refuse_sizes(self, helper: str, *names: str) -> None:
        """Refuse the kinds of parallelism that a helper cannot apply."""
        for name in names:
            if (size := getattr(self, name)) > 1:
                way = (
                    "cfg.wrap(model)" if name == "tp" else f'cfg.mesh()["{name}"] in your own code'
                )
                raise LaunchError(
                    f"{helper} cannot apply {name} {size}. Use {way}, or launch without --{name}."
                )

    def note(self, text: str) -> None:
        """Tell the user something that holds for every rank, once."""
        if self.rank == 0:
            print(f"nblaunch: {text}", file=sys.stderr)
            report("note", text=text)


def job_name() -> str:
    """A name that stays the same over this job's restarts, and that no other job has."""
    if run := run_folder():
        launch = os.environ.get(variables.LAUNCH, "0")
        return run.path.name if launch == "0" else f"{run.path.name}-{launch}"
    return _name_outside_a_job(os.getpid())


@functools.cache
def _name_outside_a_job(pid: int) -> str:
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return f"torchrun-{os.environ.get('TORCHELASTIC_RUN_ID')}-{os.getppid()}"
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{pid}"
