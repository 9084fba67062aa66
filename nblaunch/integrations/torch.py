"""The hooks on torch's optimizers, schedulers, DataLoaders, backward passes and DDP."""

import functools
import sys
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import BatchSampler, DataLoader

from nblaunch.compat import torch as compat
from nblaunch.compat.accelerate import is_moving_optimizer
from nblaunch.compat.stdlib import callers
from nblaunch.integrations import speed
from nblaunch.integrations.announced_end import SAVING
from nblaunch.integrations.batches import shuffles
from nblaunch.integrations.patching import after, before, hook
from nblaunch.integrations.peaks import rate_of
from nblaunch.integrations.pending import LOADER
from nblaunch.integrations.state import HookState

_STEPS = "following the optimizer's steps"
_OBSERVING = "observing the batches, the precision and the weights"
_BATCH_SIZE = "setting the batch size of DataLoaders"
_NEAR = 12  # frames, among which the library function is that has led to a hook


class _Stepping:
    """Which call of `step` counts. One optimizer may wrap another, or call its base class."""

    outermost: FrameType | None = None  # of torch's wrapper around that call
    in_engine = False  # DeepSpeed steps its optimizer once for each parameter group
    engine_steps = False  # the engine's call is the last of an accumulation


def install_for_torch(_: ModuleType) -> None:
    register_optimizer_step_pre_hook(compat.without_dynamo(_before_step))
    register_optimizer_step_post_hook(compat.without_dynamo(_after_step))
    after(Optimizer, "add_param_group", _add_group)
    after(Optimizer, "__setstate__", _add_shipped_optimizer)
    _hook_loading()
    after(lr_scheduler.LRScheduler, "__init__", _add_scheduler)
    after(DataLoader, "__init__", _set_batch_size)
    DataLoader.__setstate__ = _restore_loader
    after(compat.loader_iterator(), "_next_index", _add_indices)
    after(compat.loader_iterator(), "__next__", _add_batch)
    before(torch.autograd, "backward", _before_backward)
    after(torch.nn.parallel.DistributedDataParallel, "__init__", _add_wrapper("ddp"))
    speed.install()


def install_for_fsdp(module: ModuleType) -> None:
    after(module.FullyShardedDataParallel, "__init__", _add_wrapper("fsdp1"))


def install_for_deepspeed(module: ModuleType) -> None:
    after(module.DeepSpeedEngine, "__init__", _add_wrapper("deepspeed"))
    before(module.DeepSpeedEngine, "step", _enter_engine)
    after(module.DeepSpeedEngine, "step", _leave_engine)


def _add_wrapper(kind: str) -> Any:
    @hook(_OBSERVING)
    def add(state: HookState, wrapper: Any, _: None) -> None:
        getattr(state.steps.wrappers, kind).add(wrapper)

    return add


@hook(_STEPS)
def _enter_engine(state: HookState, engine: Any, *_: Any, **__: Any) -> None:
    _Stepping.in_engine = True
    _Stepping.engine_steps = engine.is_gradient_accumulation_boundary()
    if _Stepping.engine_steps:
        if not state.steps.framework_length:  # or else the framework's callback counts
            state.steps.count_from(engine.global_steps)
        state.steps.end_step()
        state.steps.prepare()  # while the optimizer still shows all its groups
        speed.begin_optimizer()


def _leave_engine(engine: Any, _: None) -> None:
    if _Stepping.engine_steps:
        speed.end_optimizer(engine.device, ends_step=True)
    _Stepping.in_engine = _Stepping.engine_steps = False


def _wrapper_frame() -> FrameType | None:
    """The frame in which torch calls the hooks of an optimizer, and between them its `step`."""
    return next((frame for frame in callers(_NEAR) if frame.f_code.co_name == "wrapper"), None)


def _before_step(optimizer: Any, *_: Any) -> None:
    if _begin(optimizer):
        _observe_before(optimizer)
        _follow_loop(optimizer)
        if not _Stepping.in_engine:
            speed.begin_optimizer()


def _after_step(optimizer: Any, *_: Any) -> None:
    if _Stepping.outermost is not None and _Stepping.outermost is _wrapper_frame():
        _Stepping.outermost = None
        if not _Stepping.in_engine:
            _time(optimizer)
        _end(optimizer)
        _observe_after(optimizer)


@hook(_STEPS)
def _begin(state: HookState, optimizer: Any) -> bool:
    if _Stepping.outermost is not None:
        if _Stepping.outermost in callers():
            return False
        state.steps.rates.restore()  # that step has raised
    is_zero = not any(map(rate_of, optimizer.param_groups))
    if is_zero and compat.is_state_initialization(callers(2 * _NEAR)):
        return False
    _Stepping.outermost = _wrapper_frame()
    state.steps.before_step(optimizer, may_begin=not _Stepping.in_engine)
    return True


@hook(_STEPS)
def _end(state: HookState, optimizer: Any) -> None:
    state.steps.after_step(optimizer)


@hook(_STEPS)
def _time(state: HookState, optimizer: Any) -> None:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if (first := next(parameters, None)) is not None:
        speed.end_optimizer(first.device, ends_step=state.steps.begins_step)


@hook(SAVING)
def _follow_loop(state: HookState, optimizer: Any) -> None:
    state.before_step(optimizer)


@hook(_OBSERVING)
def _observe_before(state: HookState, optimizer: Any) -> None:
    state.steps.observer.before_step(optimizer)


@hook(_OBSERVING)
def _observe_after(state: HookState, optimizer: Any) -> None:
    state.steps.observe(optimizer)


@hook(_STEPS)
def _add_group(state: HookState, optimizer: Any, _: None) -> None:
    if optimizer not in state.steps.rates.optimizers:
        state.steps.add_optimizer()
    state.steps.rates.facts(optimizer).first_rates.append(rate_of(optimizer.param_groups[-1]))


@hook(_STEPS)
def _add_shipped_optimizer(state: HookState, optimizer: Any, _: None) -> None:
    if optimizer not in state.steps.rates.optimizers:  # `load_state_dict` comes here too
        state.steps.add_optimizer()
        facts = state.steps.rates.facts(optimizer)
        facts.first_rates, facts.shipped = list(map(rate_of, optimizer.param_groups)), True


@hook(_STEPS)
def _add_scheduler(state: HookState, scheduler: Any, _: None) -> None:
    optimizer = scheduler.optimizer
    while optimizer not in state.steps.rates.optimizers and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer  # Accelerate and DeepSpeed wrap it
    state.steps.rates.facts(optimizer).schedulers.add(scheduler)
    if isinstance(scheduler, lr_scheduler.CyclicLR):
        state.steps.expect_zero_rate()


def _hook_loading() -> None:
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, *args: Any, **keywords: Any) -> Any:
        rates = _rates_before_loading(self)
        result = load(self, *args, **keywords)
        if rates is not None:
            _after_loading(self, rates)
        return result

    Optimizer.load_state_dict = load_state_dict


@hook(_STEPS)
def _rates_before_loading(state: HookState, optimizer: Any) -> list[float | None] | None:
    if is_moving_optimizer(callers(_NEAR)):
        return None
    facts = state.steps.rates.facts(optimizer)
    return [facts.declared_peak(*numbered) for numbered in enumerate(optimizer.param_groups)]


@hook(_STEPS)
def _after_loading(state: HookState, optimizer: Any, rates: list[float | None]) -> None:
    if state.steps.note_resume():
        state.steps.rates.resume(optimizer, rates)


def _restore_loader(loader: Any, attributes: dict[str, Any]) -> None:
    """A DataLoader from the kernel is unpickled, and never passes through `__init__`."""
    vars(loader).update(attributes)
    _set_batch_size(loader, None)


@hook(_BATCH_SIZE)
def _set_batch_size(state: HookState, loader: Any, _: None) -> None:
    """At once, since a program may take its schedule's length from `len(loader)`."""
    batches, size = loader.batch_sampler, state.options.left_for(LOADER).get("batch_size")
    if size and type(batches) is BatchSampler and shuffles(batches):
        where = "batch_size of the DataLoader that shuffles"
        state.options.applied("batch_size", LOADER, where, batches.batch_size, size)
        batches.batch_size = size
        if loader.batch_size is not None:
            vars(loader)["batch_size"] = size  # which the class does not let anyone assign


def _is_training(state: HookState) -> bool:
    """Without gradients a batch is an evaluation's, and a backward pass is within another."""
    return state.steps.observer.is_watching and torch.is_grad_enabled()


@hook(_OBSERVING)
def _add_indices(state: HookState, iterator: Any, indices: Any) -> None:
    if _is_training(state):
        state.steps.observer.batches.add_indices(compat.index_sampler(iterator), indices)


@hook(_OBSERVING)
def _add_batch(state: HookState, iterator: Any, batch: Any) -> None:
    if _is_training(state):
        state.steps.observer.batches.add_batch(compat.index_sampler(iterator), batch)


@hook(_OBSERVING)
def _before_backward(state: HookState, tensors: Any, *_: Any, **__: Any) -> None:
    if _is_training(state):
        observe = state.steps.observer.before_backward
        (compat.without_dynamo(_call) if "torch._dynamo" in sys.modules else _call)(
            observe, tensors
        )


def _call(function: Any, *args: Any) -> None:
    function(*args)
