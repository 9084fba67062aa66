"""The hooks on Lightning's Trainer and Fabric: one world, the launch's options, and the logs."""

import functools
import math
import os
from types import ModuleType
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.integrations import lightning_checkpoints
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.models import world_size
from nblaunch.integrations.patching import before, hook
from nblaunch.integrations.state import HookState
from nblaunch.spec.problems import count

_OPTIONS, _LOGS = "applying options to Lightning", "following Lightning's steps and logs"
_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_STRATEGIES = {
    "ddp": "ddp",
    "fsdp": "fsdp",
    **{f"zero{stage}": f"deepspeed_stage_{stage}" for stage in (1, 2, 3)},
}
_STARTS_RANKS = ("ddp_spawn", "ddp_fork", "ddp_notebook")
_DEFAULTS = {
    "accumulate_grad_batches": 1,
    "devices": "auto",
    "max_steps": -1,
    "num_nodes": 1,
    "precision": "32-true",
    "strategy": "auto",
}


def install_for_trainer(module: ModuleType) -> None:
    callback = _callback_class(module.Callback)
    before(module.Trainer, "__init__", functools.partial(_apply_to_trainer, callback))
    lightning_checkpoints.install(module)


def install_for_fabric(module: ModuleType) -> None:
    before(module.Fabric, "__init__", _apply_to_fabric)


class _Keywords:
    """The keywords of a Trainer or a Fabric, with the options that both take."""

    def __init__(self, state: HookState, owner: Any, values: dict[str, Any]) -> None:
        self._options, self._route, self.values = state.options, type(owner).__name__, values
        self.left = state.options.left_for(self._route)
        # After the ranks have joined, one device is how Lightning's docs test on a single rank.
        if not (world_size() > 1 and values.get("devices") == 1):
            self._join(state.context)
            self._set_strategy(state.context)
        if precision := self.left.get("precision"):
            own, name = values.get("precision"), _PRECISIONS[precision]
            is_same = str(own).partition("-")[0] == name.partition("-")[0]  # such as bf16-true
            self.change("precision", "precision", own if is_same else name)

    def change(self, option: str, name: str, new: Any) -> None:
        old = self.values.get(name, _DEFAULTS.get(name))
        self._options.applied(option, self._route, f"{self._route}({name}=…)", old, new)
        self.values[name] = new

    def _join(self, context: RankContext) -> None:
        """The launcher has started the ranks. Lightning must neither start more nor ignore them."""
        local = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        devices = self.values.get("devices", "auto")
        own = len(devices) if isinstance(devices, list | tuple) else devices
        if str(own).isdecimal() and 1 < int(own) != local and "nproc" not in self.left:
            raise OptionError(
                f"{self._route}(devices={devices!r}) needs {own} ranks, and this job has "
                f"{count(local, 'rank')} on each node. Launch with -n {own}."
            )
        if context.world_size > 1 or own != "auto":
            self.change("nproc", "devices", local)
            self.change("nnodes", "num_nodes", context.world_size // local)
        elif not context.on_cpu:  # it would start a rank for each GPU that it can see
            self.values["devices"] = 1
        strategy = self.values.get("strategy")
        if isinstance(strategy, str) and strategy.startswith(_STARTS_RANKS):
            self.change("nproc", "strategy", "_".join(["ddp", *strategy.split("_")[2:]]))

    def _set_strategy(self, context: RankContext) -> None:
        if not (asked := self.left.get("strategy")):
            return
        own, name = self.values.get("strategy", "auto"), _STRATEGIES[asked]
        own_name = own if isinstance(own, str) else type(own).__name__.lower()
        if asked != "ddp" and context.on_cpu:
            self._options.not_applied("strategy", f"Lightning runs {asked} only on GPUs.")
        else:
            self.change("strategy", "strategy", own if own_name.startswith(name) else name)


@hook(_OPTIONS)
def _apply_to_fabric(state: HookState, fabric: Any, /, *args: Any, **values: Any) -> Any:
    return (fabric, *args), _Keywords(state, fabric, values).values


@hook(_OPTIONS)
def _apply_to_trainer(
    state: HookState, callback: Any, trainer: Any, /, *args: Any, **values: Any
) -> Any:
    keywords = _Keywords(state, trainer, values)
    left = keywords.left
    if "grad_accum" in left:
        keywords.change("grad_accum", "accumulate_grad_batches", left["grad_accum"])
    if "steps" in left:
        keywords.change("steps", "max_steps", left["steps"])
        keywords.change("steps", "max_epochs", -1)
    elif isinstance(left.get("epochs"), int):
        keywords.change("epochs", "max_epochs", left["epochs"])
        keywords.change("epochs", "max_steps", -1)
    elif "epochs" in left:
        state.options.not_applied("epochs", "Lightning takes whole epochs. Give --steps instead.")
    if "output_dir" in left:
        keywords.change("output_dir", "default_root_dir", left["output_dir"])
    own = values.get("callbacks") or []
    values["callbacks"] = [*(own if isinstance(own, list) else [own]), callback()]
    return (trainer, *args), values


def _callback_class(base: Any) -> Any:
    """Lightning has two packages, and a Trainer takes only the callbacks of its own."""

    class LightningObserver(base):  # type: ignore[misc]
        def __init__(self) -> None:
            self.logged: dict[str, Any] = {}  # the tensor that was last recorded for each name
            self.step = 0

        def __reduce__(self) -> tuple[Any, ...]:
            return base, ()  # a copy, as for a spawned worker, has nothing to record

        def on_train_start(self, trainer: Any, module: Any) -> None:
            _begin(self, trainer, module)
            lightning_checkpoints.load_position(trainer)

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            _log(self, trainer, after_batch=True)

        def on_train_end(self, trainer: Any, module: Any) -> None:
            _log(self, trainer, after_batch=False)

        on_train_epoch_start = on_validation_end = on_test_end = on_train_end

    return LightningObserver


@hook(_LOGS)
def _begin(state: HookState, callback: Any, trainer: Any, module: Any) -> None:
    """With several optimizers, Lightning counts a step for each. The hooks count one for all."""
    steps, optimizers = state.steps, 1 if module.automatic_optimization else len(trainer.optimizers)
    done = trainer.global_step // max(optimizers, 1)
    offset = max(0, steps.count - done)
    steps.count_from(offset + done)
    steps.checkpoint = str(trainer.ckpt_path or "")
    callback.step = steps.count
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    lengths = [trainer.max_steps // max(optimizers, 1)] if trainer.max_steps > 0 else []
    if (trainer.max_epochs or 0) > 0 and math.isfinite(per_epoch):
        lengths.append(trainer.max_epochs * math.ceil(per_epoch))
    steps.framework_length = offset + min(lengths) if lengths else None


@hook(_LOGS)
def _log(state: HookState, callback: Any, trainer: Any, after_batch: bool) -> None:
    step = state.steps.count
    if not trainer.is_global_zero or (after_batch and step == callback.step):
        return
    metrics, logged, callback.step = trainer.callback_metrics, callback.logged, step
    # Lightning keeps each value until it is logged again, and a new one is always a new tensor.
    new = {
        name: value
        for name, value in metrics.items()
        if name not in logged or logged[name].data_ptr() != value.data_ptr()
    }
    logged.update(new)
    if not trainer.sanity_checking:
        forked = {name.rpartition("_")[0] for name in metrics if name.endswith(("_step", "_epoch"))}
        values = {name: value for name, value in new.items() if name not in forked}
        state.log(step, {name: value for name, value in values.items() if value.numel() == 1})
