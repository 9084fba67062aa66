"""A rank's options and its place in the job, and which options the program has used."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.spec import variables
from nblaunch.spec.options import TRAINING
from nblaunch.spec.rank_config import RankConfig
from nblaunch.store.events import Note, OptionsUsed, own_rank, report, run_folder

_LAUNCHER_VARIABLES = {
    "local_rank": "LOCAL_RANK",
    "world_size": "WORLD_SIZE",
    "attempt": "TORCHELASTIC_RESTART_COUNT",
}


@dataclass(frozen=True, kw_only=True)
class RankContext(RankConfig):
    """The plan's `RankConfig` with defaults filled in, and what the launcher sets for this rank.

    Reading a field reports nothing. Code that applies an option calls `mark_used`.
    """

    grad_accum: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    output_dir: str = "outputs"

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    attempt: int = 0

    used: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def current(cls) -> RankContext:
        """Read this process's context from its environment variables."""
        try:
            planned = vars(RankConfig.from_env(os.environ))
            values = {name: value for name, value in planned.items() if value is not None}
            for name, variable in _LAUNCHER_VARIABLES.items():
                if variable in os.environ:
                    values[name] = int(os.environ[variable])
            earlier = int(os.environ.get(variables.FIRST_ATTEMPT, 0))
            values["attempt"] = earlier + values.get("attempt", 0)
        except (ValueError, TypeError) as error:
            names = ", ".join([variables.CONFIG, *_LAUNCHER_VARIABLES.values()])
            raise LaunchError(f"One of {names} is malformed: {error}. Unset it.") from None
        return cls(**values, rank=own_rank())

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
    def pp_rank(self) -> int:
        """The index of this rank's pipeline stage."""
        return self.rank // (self.world_size // self.pp)

    @property
    def sets_accumulation(self) -> bool:
        """False if `grad_accum` is 1 only because the launch has no batch options."""
        return self.grad_accum > 1 or self.batch_size is not None

    @property
    def zero_stage(self) -> int | None:
        return {"zero1": 1, "zero2": 2, "zero3": 3}.get(self.strategy or "")

    @property
    def on_cpu(self) -> bool:
        return bool(self.select_device().type == "cpu")

    def value_of(self, option: str) -> Any:
        """An option's value, by its name or as "params.K". None if it is not one for ranks."""
        name, _, key = option.partition(".")
        return self.params.get(key) if key else getattr(self, name, None)

    def only(self, options: Collection[str]) -> RankContext:
        """A copy in which no other training option is set."""
        unset = {name: getattr(RankContext, name) for name in TRAINING if name not in options}
        return replace(
            self, **unset, deepspeed=self.deepspeed if "config_file" in options else None
        )

    def select_device(self) -> Any:
        """Returns this rank's `torch.device`. A GPU also becomes the current device."""
        import torch

        if self.device == "cpu" or (self.device is None and not torch.cuda.is_available()):
            return torch.device("cpu")
        torch.cuda.set_device(self.local_rank)
        return torch.device("cuda", self.local_rank)

    def mark_used(self, *names: str) -> None:
        """Report, once each, that these options had an effect."""
        if new := [name for name in names if name not in self.used]:
            self.used.update(new)
            report(OptionsUsed(new))

    def reject_parallelism(self, method: str, *names: str) -> None:
        """Raise LaunchError if the launch has a kind of parallelism that `method` cannot apply."""
        for name in names:
            fix = "cfg.wrap(model)" if name == "tp" else f'cfg.mesh()["{name}"] in your own code'
            if (size := getattr(self, name)) > 1:
                raise LaunchError(
                    f"{method} cannot apply {name} {size}. Use {fix}, or launch without --{name}."
                )

    def override(self, keywords: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """Merge the launch's options over the code's keywords, with a note for each conflict."""
        for name, value in options.items():
            if keywords.get(name, value) != value:
                self.note(f"The launch's {name}={value!r} replaces the code's {keywords[name]!r}.")
        return {**keywords, **options}

    def note(self, text: str) -> None:
        """Show the user a message that is true for every rank. Only rank 0 reports it."""
        if self.rank == 0:
            print(f"nblaunch: {text}", file=sys.stderr)
            report(Note(text))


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
