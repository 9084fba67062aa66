"""A plan: exactly what a launch will run, with the numbers that follow and the problems."""

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from nblaunch.spec.options import OPTIONS, PARALLEL_SIZES, TRAINING, Training
from nblaunch.spec.problems import Problem, count
from nblaunch.spec.secrets import mask_words


@dataclass(frozen=True)
class Change:
    """One edit that an option made to a typed command, or to a copy of its config file."""

    what: str  # "--learning_rate", or "ds.json: train_batch_size"
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{self.what}: {self.old or 'not set'} → {self.new or 'not set'}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Training):
    """What a launch will run: `command`, `problems`, and each number that can be derived.

    Those are `nproc`, `nnodes`, `world_size`, `dp`, and the training options by their Python names.
    A number that is not known is None. `assumed` has the framework's defaults for those.
    """

    engine: str  # torchrun, accelerate, deepspeed, or bash until a script calls one of them
    command: list[str]
    entry: str | None  # the script or module that the ranks run
    cwd: str
    env: dict[str, str] = field(default_factory=dict)  # set on top of the caller's environment
    files: dict[str, str] = field(default_factory=dict)  # path to text; written before the launch
    nproc: int | None = None
    nnodes: int | str = 1
    node_rank: int = 0
    world_size: int | None = None
    dp: int | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    gpus: tuple[str, ...] = ()  # those it may take `nproc` of, as CUDA_VISIBLE_DEVICES names them
    gpu_uuids: dict[str, str] = field(default_factory=dict)  # by those names, where they are known
    takes_all_gpus: bool = False  # the user listed them, so the job gets them all
    loopback: bool = False  # the launcher is handed a socket that is bound to 127.0.0.1
    restarts: int = 0  # how often the launcher starts failed ranks again
    output_dir: str | None = None
    dialect: str | None = None
    own: dict[str, Any] = field(default_factory=dict)  # the code's values for options, where read
    needs: tuple[str, ...] = ()  # as in `CodeFacts`
    constants: dict[str, Any] = field(default_factory=dict)  # its other variables, for `--set`
    # By option: how it would reach the program, or "" if it may not. None in an old run folder.
    routes: dict[str, str] | None = None
    # The options that a flag or a config file gives the program. `--set K=V` is "params.K".
    carried: tuple[str, ...] = ()
    assumed: dict[str, Any] = field(default_factory=dict)  # by option; the program may differ
    timescale: int | None = None  # of an inverse-sqrt schedule with no warm-up; see `Schedule`
    changes: tuple[Change, ...] = ()
    problems: tuple[Problem, ...] = ()
    notice: str = ""  # what making this plan has done, if anything

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.level == "error"]

    @property
    def provisional(self) -> bool:
        """Whether it only starts a bash script, whose launcher calls get plans of their own."""
        return self.engine == "bash"

    def to_json(self) -> dict[str, Any]:
        """What `nblaunch run --dry-run --json` prints."""
        names = ("entry", "nproc", "nnodes", "world_size", "dp", *TRAINING)
        return {
            "engine": self.engine,
            "command": mask_words(self.command),
            **{name: getattr(self, name) for name in names},
            "problems": [{"level": p.level, "message": p.message} for p in self.problems],
        }

    def __repr__(self) -> str:
        rows = [("command", shlex.join(mask_words(self.command)))]
        if self.world_size:
            nodes = "" if self.nnodes == 1 else f" on {self.nnodes} nodes"
            rows.append(("ranks", f"{count(self.world_size, self.device + ' rank')}{nodes}"))
            rows.append(("dp", str(self.dp or "?")))
        for name, value in self.numbers().items():
            if value != 1 or name not in PARALLEL_SIZES:
                rows.append((name.replace("_", " "), OPTIONS[name].kind.write(value)))
        for name, value in self.assumed.items():
            rows.append((name.replace("_", " "), f"{OPTIONS[name].kind.write(value)} (assumed)"))
        rows += [("changed", str(change)) for change in self.changes]
        rows += [(problem.level, problem.message) for problem in self.problems]
        rows += [("note", self.notice)] if self.notice else []
        return "\n".join(f"{label:<18} {text}" for label, text in rows)
