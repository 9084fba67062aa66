"""`config()`: what the line or the panel chose, and the helpers that apply it.

Each helper is imported when it is called, so that reading a number needs no torch.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast

from nblaunch.rank.params import Params
from nblaunch.rank.settings import Settings
from nblaunch.spec.options import nearest

T = TypeVar("T")


class _Setting(Generic[T]):
    """A read-only attribute. Reading it counts as a use of the options `uses`, or of its own."""

    def __init__(self, *, uses: tuple[str, ...] | None = None) -> None:
        self._uses = uses

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cfg: Config | None, owner: type) -> T:
        if cfg is None:
            return cast(T, self)
        cfg._settings.use(*((self._name,) if self._uses is None else self._uses))
        return cast(T, getattr(cfg._settings, self._name))

    def __set__(self, cfg: Config, value: T) -> NoReturn:
        raise AttributeError(f"cfg.{self._name} is what the launch chose, and cannot be assigned.")


class Config:
    """An option that was not set is None, but for `grad_accum` and the parallel sizes: 1."""

    batch_size = _Setting[int | None]()
    grad_accum = _Setting[int]()
    global_batch_size = _Setting[int | None]()
    lr = _Setting[float | None]()
    min_lr = _Setting[float | None]()
    schedule = _Setting[str | None]()
    warmup = _Setting[int | float | None]()  # steps, or a ratio while the length is unknown
    steps = _Setting[int | None]()
    epochs = _Setting[int | float | None]()
    tokens = _Setting[int | None]()
    seq_len = _Setting[int | None]()
    strategy = _Setting[str | None]()
    tp = _Setting[int]()
    pp = _Setting[int]()
    cp = _Setting[int]()
    ep = _Setting[int]()
    precision = _Setting[str | None]()
    resume = _Setting[bool]()

    rank = _Setting[int](uses=())
    local_rank = _Setting[int](uses=())
    world_size = _Setting[int](uses=())
    dp = _Setting[int](uses=())
    dp_rank = _Setting[int](uses=())
    attempt = _Setting[int](uses=())

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.params: dict[str, Any] = Params(settings)

    @property
    def device(self) -> Any:
        """This rank's `torch.device`. A GPU also becomes the current one."""
        from nblaunch.rank.mesh import own_device

        return own_device(self._settings)

    @property
    def output_dir(self) -> Path:
        """The folder for checkpoints and other output, created on first use."""
        self._settings.use("output_dir")
        path = Path(self._settings.output_dir)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def mesh(self) -> Any:
        """The `DeviceMesh`, to be sliced by name: "pp", "dp", "cp", "tp" or "ep"."""
        from nblaunch.rank.mesh import device_mesh

        self._settings.use("tp", "pp", "cp", "ep")
        return device_mesh(self._settings)

    def wrap(self, model: Any, tp_plan: Any = None, **keywords: Any) -> Any:
        """The model on this rank's device, under the strategy, tensor parallelism and bf16.

        `tp_plan` is what `parallelize_module` takes; a transformers model may bring its own.
        Keywords go to DDP or to `fully_shard`. Make the optimizer afterwards.
        """
        from nblaunch.rank.wrapping import wrap

        return wrap(self._settings, model, tp_plan, keywords)

    def state_dict(self, model: Any) -> dict[str, Any] | None:
        """The whole weights, on the CPU. Every rank must call it; all but rank 0 get None."""
        from nblaunch.rank.weights import whole_weights

        return whole_weights(self._settings, model)

    def scheduler(self, optimizer: Any, steps: int | None = None) -> Any:
        """A scheduler to step after each optimizer step. It also takes `job.set(lr=...)`.

        `steps` is the length of the run, for when the launch does not give it.
        """
        from nblaunch.rank.scheduler import Scheduler

        return Scheduler(self._settings, optimizer, steps)

    def save(self, step: int, *, keep: int | None = None, **objects: Any) -> Path:
        """Checkpoint models, optimizers, schedulers and plain state after `step` finished steps.

        Every rank must call it. With `keep`, only that many of this job's checkpoints stay.
        """
        from nblaunch.rank.checkpoints import save

        return save(self._settings, step, keep, objects)

    def restore(self, **objects: Any) -> int:
        """On `--resume` or a restart, load the last checkpoint in place. Gives its step, or 0."""
        from nblaunch.rank.checkpoints import restore

        return restore(self._settings, objects)

    def accelerator(self, **keywords: Any) -> Any:
        """An `Accelerator` with the launch's strategy, precision and accumulation."""
        from nblaunch.rank.accelerator import accelerator

        return accelerator(self._settings, keywords)

    def training_arguments(self, **keywords: Any) -> Any:
        """`TrainingArguments` with all that the launch chose. Keywords give the rest."""
        from nblaunch.rank.trainer import training_arguments

        return training_arguments(self._settings, keywords)

    def deepspeed_config(self) -> dict[str, Any]:
        """The `config` for `deepspeed.initialize`: the launch's choices over `--config-file`."""
        from nblaunch.rank.zero import deepspeed_config

        return deepspeed_config(self._settings)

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
        s = self._settings
        shown = {"rank": s.rank, "world_size": s.world_size, **s.numbers(), "params": s.params}
        return f"Config({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


_config: Config | None = None


def config() -> Config:
    """This rank's settings. Under bare torchrun and in a plain process, no option is set."""
    global _config
    if _config is None:
        _config = Config(Settings.from_environment())
    return _config


def refresh() -> None:
    """Read the environment afresh, also for a `cfg` that an earlier cell of a group has kept."""
    if _config is not None:
        Config.__init__(_config, Settings.from_environment())


def reset() -> None:
    """Let the next `config()` read the environment afresh."""
    global _config
    _config = None


os.register_at_fork(after_in_child=reset)
