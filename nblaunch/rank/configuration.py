"""`config()`: the options of the launch, and the methods that apply them.

Each method imports its module when it is called, so that reading a number needs no torch.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast

from nblaunch.integrations.context import RankContext
from nblaunch.integrations.patching import hook, suspended
from nblaunch.rank import metrics
from nblaunch.spec.options import OPTIONS, nearest

T = TypeVar("T")


class _ConfigValue(Generic[T]):
    """A read-only attribute of `Config`. If it is an option, reading it marks it as used."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cfg: Config | None, owner: type) -> T:
        if cfg is None:
            return cast(T, self)
        if self._name in OPTIONS:
            cfg._context.mark_used(self._name)
        return cast(T, getattr(cfg._context, self._name))

    def __set__(self, cfg: Config, value: T) -> NoReturn:
        raise AttributeError(f"cfg.{self._name} is what the launch chose, and cannot be assigned.")


class Params(dict[str, Any]):
    """`cfg.params`: a dict of the `--set` values that marks each one that is read as used."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context.params)
        self._context = context

    def _mark_used(self, *keys: str) -> None:
        self._context.mark_used(*(f"params.{key}" for key in keys if key in self))

    def __getitem__(self, key: str) -> Any:
        self._mark_used(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(f"{key} is not set. Launch with --set {key}=VALUE, or use params.get().")

    def get(self, key: str, default: Any = None) -> Any:
        self._mark_used(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._mark_used(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._mark_used(key)
        return super().setdefault(key, default)

    def items(self) -> Any:
        self._mark_used(*self)
        return super().items()

    def values(self) -> Any:
        self._mark_used(*self)
        return super().values()

    def __iter__(self) -> Iterator[str]:
        """Overridden so that `**params`, `dict(params)` and `|` go through `__getitem__`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Config:
    """An option that was not set is None, except that `grad_accum` and the parallel sizes are 1."""

    batch_size = _ConfigValue[int | None]()
    grad_accum = _ConfigValue[int]()
    global_batch_size = _ConfigValue[int | None]()
    lr = _ConfigValue[float | None]()
    min_lr = _ConfigValue[float | None]()
    schedule = _ConfigValue[str | None]()
    warmup = _ConfigValue[int | float | None]()  # steps, or a ratio while the length is unknown
    steps = _ConfigValue[int | None]()
    epochs = _ConfigValue[int | float | None]()
    tokens = _ConfigValue[int | None]()
    seq_len = _ConfigValue[int | None]()
    strategy = _ConfigValue[str | None]()
    tp = _ConfigValue[int]()
    pp = _ConfigValue[int]()
    cp = _ConfigValue[int]()
    ep = _ConfigValue[int]()
    precision = _ConfigValue[str | None]()
    resume = _ConfigValue[bool]()

    rank = _ConfigValue[int]()
    local_rank = _ConfigValue[int]()
    world_size = _ConfigValue[int]()
    dp = _ConfigValue[int]()
    dp_rank = _ConfigValue[int]()
    attempt = _ConfigValue[int]()

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.params: dict[str, Any] = Params(context)

    @property
    def device(self) -> Any:
        """This rank's `torch.device`. A GPU also becomes the current one."""
        return self._context.select_device()

    @property
    def output_dir(self) -> Path:
        """The folder for checkpoints and other output, created on first use."""
        self._context.mark_used("output_dir")
        path = Path(self._context.output_dir)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def mesh(self) -> Any:
        """The `DeviceMesh`, to be sliced by name: "pp", "dp", "cp", "tp" or "ep"."""
        from nblaunch.training.mesh import device_mesh

        self._context.mark_used("tp", "pp", "cp", "ep")
        return device_mesh(self._context)

    def wrap(self, model: Any, tp_plan: Any = None, **keywords: Any) -> Any:
        """The model on this rank's device, under the strategy, tensor parallelism and bf16.

        `tp_plan` is what `parallelize_module` takes; a transformers model may bring its own.
        Keywords go to DDP or to `fully_shard`. Make the optimizer afterwards.
        """
        from nblaunch.training.wrapping import wrap

        return wrap(self._context, model, tp_plan, keywords)

    def state_dict(self, model: Any) -> dict[str, Any] | None:
        """The full weights, on the CPU. Every rank must call it; all but rank 0 get None."""
        from nblaunch.training.weights import full_state_dict

        return full_state_dict(self._context, model)

    def scheduler(self, optimizer: Any, steps: int | None = None) -> Any:
        """A scheduler to step after each optimizer step. It also takes `job.set(lr=...)`.

        `steps` is the length of the run, for when the launch does not give it.
        """
        from nblaunch.training.scheduler import Scheduler

        return Scheduler(self._context, optimizer, steps)

    def save(self, step: int, *, keep: int | None = None, **objects: Any) -> Path:
        """Checkpoint models, optimizers, schedulers and plain state after `step` finished steps.

        Every rank must call it. With `keep`, only that many of this job's checkpoints stay.
        """
        from nblaunch.training.checkpoints import save

        return save(self._context, step, keep, objects)

    def restore(self, **objects: Any) -> int:
        """On `--resume` or a restart, load the last checkpoint in place. Returns its step, or 0."""
        from nblaunch.training.checkpoints import restore

        step = restore(self._context, objects)
        if step is not None:
            metrics.count_from(step)
            _count_steps_from(step)
        return step or 0

    def accelerator(self, **keywords: Any) -> Any:
        """An `Accelerator` with the launch's strategy, precision and accumulation."""
        from nblaunch.integrations.accelerate import accelerator

        with suspended():
            return accelerator(self._context, keywords)

    def training_arguments(self, cls: Any = None, /, **keywords: Any) -> Any:
        """`TrainingArguments`, or a subclass such as `SFTConfig`, with the launch's options.

        Keywords give the other arguments.
        """
        from nblaunch.integrations.transformers import training_arguments

        with suspended():
            return training_arguments(self._context, cls, keywords)

    def deepspeed_config(self) -> dict[str, Any]:
        """The `config` for `deepspeed.initialize`: the launch's options over `--config-file`."""
        from nblaunch.integrations.deepspeed import deepspeed_config

        return deepspeed_config(self._context)

    def __getattr__(self, name: str) -> NoReturn:
        if name in vars(self).get("params", ()):
            hint = f" Values from --set are in cfg.params: cfg.params[{name!r}]."
        else:
            near = nearest(name, (known for known in dir(self) if not known.startswith("_")))
            hint = f" Did you mean {near}?" if near else ""
        raise AttributeError(f"config() has no {name}.{hint}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A `cfg` from an earlier cell must become the rank's own, not the kernel's empty one."""
        return config, ()

    def __repr__(self) -> str:
        c = self._context
        shown = {"rank": c.rank, "world_size": c.world_size, **c.numbers(), "params": c.params}
        return f"Config({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


@hook("following the optimizer's steps")
def _count_steps_from(state: Any, step: int) -> None:
    state.steps.count_from(step)


_config: Config | None = None


def config() -> Config:
    """This rank's settings. Under bare torchrun and in a plain process, no option is set."""
    global _config
    if _config is None:
        _config = Config(RankContext.current())
    return _config


def is_used() -> bool:
    """Whether the program has called `config()`."""
    return _config is not None


def options_read() -> Set[str]:
    """The options that the program has read from `config()`, or that a method of it has applied."""
    return _config._context.used if _config else frozenset()


def refresh() -> None:
    """Read the environment again, also for a `cfg` that an earlier cell of a group has kept."""
    if _config is not None:
        Config.__init__(_config, RankContext.current())


def reset() -> None:
    """Let the next `config()` read the environment again."""
    global _config
    _config = None


os.register_at_fork(after_in_child=reset)
