"""The hooks that time and profile a rank's steps.

Most are added only at the end of the first step, so a program that does not train has none.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from nblaunch.compat.profiler import at_end_of_backward, buffer_broadcast
from nblaunch.compat.torch import index_sampler, loader_iterator
from nblaunch.integrations.clocks import clock_for
from nblaunch.integrations.patching import Hook, after, before, hook
from nblaunch.integrations.profiler import StepProfiler
from nblaunch.integrations.state import HookState
from nblaunch.integrations.timeline import Draws, Phase, Timeline
from nblaunch.integrations.timer import BatchSizes, StepTimer

_TIMING, _PROFILING = "timing the steps", "answering job.profile()"

_Leave = Callable[[Any], None]  # takes the call's result, which is None if it has raised


def install() -> None:
    before(torch.autograd.profiler.profile, "__init__", _add_profiler)
    after(torch.autograd.profiler.profile, "__exit__", _remove_profiler)


@functools.cache
def _install_timing() -> None:
    _around(DataLoader, "__iter__", _begin_epoch)
    _around(loader_iterator(), "__next__", _draw_batch)
    after(loader_iterator(), "_next_index", _add_indices)
    _around(torch.autograd, "backward", _begin_backward)
    if dist.is_available():
        _around(dist.Work, "wait", _communicate)
        _around(*buffer_broadcast(), _communicate)


def _around(owner: Any, name: str, enter: Hook) -> None:
    """`enter` gets the function's arguments, and returns what to call after it, if anything."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def hooked(*args: Any, **keywords: Any) -> Any:
        leave, result = enter(*args, **keywords), None
        try:
            result = function(*args, **keywords)
            return result
        finally:
            if leave:
                _leave(leave, result)

    setattr(owner, name, torch.compiler.disable(hooked))


@hook(_TIMING)
def _leave(_: HookState, leave: _Leave, result: Any) -> None:
    leave(result)


def _timeline(state: HookState) -> Timeline | None:
    """None if this step is left out, and inside a DataLoader, where all is a wait for data."""
    timeline = state.timer and state.timer.timeline
    if not timeline or timeline.is_spoiled or isinstance(timeline.part, Draws):
        return None
    return timeline


@hook(_TIMING)
def begin_optimizer(state: HookState) -> None:
    if timeline := _timeline(state):
        timeline.begin_optimizer()


def end_optimizer(device: Any, ends_step: bool) -> None:
    """Of several optimizers, the first ends the step: nothing shows which will be the last."""
    _end_optimizer(device, ends_step)
    if ends_step:
        _profile()


@hook(_TIMING)
def _end_optimizer(state: HookState, device: Any, ends_step: bool) -> None:
    if state.timer is None:
        if state.run and (clock := clock_for(device)):
            _install_timing()
            state.timer = StepTimer(state.context, state.run, clock, state.earlier_peak)
    elif timeline := state.timer.timeline:
        if ends_step:
            state.timer.counts_samples = state.steps.observer.stated_batch is None
            state.timer.end_step()
        else:
            timeline.end_optimizer()


@hook(_TIMING)
def _begin_epoch(state: HookState, loader: Any) -> _Leave | None:
    if not (timer := state.timer) or not (timeline := _timeline(state)):
        return None
    draws, part = Draws(is_new=True, has_gradients=torch.is_grad_enabled()), timeline.part
    timeline.switch_to(draws)

    def leave(iterator: Any) -> None:
        timeline.switch_to(part)
        if iterator is not None:
            timer.draws[iterator] = draws

    return leave


@hook(_TIMING)
def _add_indices(state: HookState, iterator: Any, indices: Any) -> None:
    if state.timer:
        if (sizes := state.timer.batch_sizes.get(iterator)) is None:
            sizes = state.timer.batch_sizes[iterator] = BatchSizes()
        sizes.add(indices)


@hook(_TIMING)
def _draw_batch(state: HookState, iterator: Any) -> _Leave | None:
    if not (timer := state.timer) or not (timeline := _timeline(state)):
        return None
    first = Draws(is_new=False, has_gradients=torch.is_grad_enabled())
    draws, part = timer.draws.setdefault(iterator, first), timeline.part
    draws.loader = id(index_sampler(iterator))
    timeline.switch_to(draws)

    def leave(batch: Any) -> None:
        timeline.switch_to(part)
        if batch is None:
            draws.has_ended = True
        else:
            sizes = timer.batch_sizes.get(iterator)
            draws.add_batch(sizes.take() if sizes else None, _tokens(batch, state.context.seq_len))

    return leave


def _tokens(batch: Any, seq_len: int | None) -> int | None:
    """With padding. Only the name `input_ids`, or the launch's length, shows what tokens are."""
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
        return ids.numel() if isinstance(ids, torch.Tensor) else None
    ids = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if not seq_len or not isinstance(ids, torch.Tensor) or ids.is_floating_point():
        return None
    # A batch may have one more token in each row, for the last label.
    return len(ids) * seq_len if ids.ndim == 2 and ids.shape[1] - seq_len in (0, 1) else None


@hook(_TIMING)
def _begin_backward(state: HookState, tensors: Any, *_: Any, **__: Any) -> _Leave | None:
    if not (timeline := _timeline(state)) or timeline.is_in_backward:
        return None
    part, handle = timeline.part, None
    timeline.begin_backward()
    if state.context.world_size > 1:
        loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        handle = at_end_of_backward(loss, lambda: _wait_for_gradients(timeline))

    def leave(_: None) -> None:
        timeline.end_backward(part)
        if handle:
            handle.remove()

    return leave


@hook(_TIMING)
def _wait_for_gradients(_: HookState, timeline: Timeline) -> None:
    timeline.switch_to(Phase.COMMUNICATION)


@hook(_TIMING)
def _communicate(state: HookState, *_: Any, **__: Any) -> _Leave | None:
    if not (timeline := _timeline(state)):
        return None
    part = timeline.part
    timeline.switch_to(Phase.COMMUNICATION)
    return lambda _: timeline.switch_to(part)


@hook(_PROFILING)
def _profile(state: HookState) -> None:
    if not (state.run and state.timer):
        return
    on_gpu = bool(state.timer.clock.card)
    state.profiler = state.profiler or StepProfiler(state.context, state.run, on_gpu)
    if state.profiler.end_step():
        state.timer.leave_out_step()


@hook(_PROFILING)
def _add_profiler(state: HookState, profiler: Any, /, enabled: bool = True, **_: Any) -> None:
    if enabled:
        StepProfiler.others.add(profiler)
        if state.profiler:
            state.profiler.make_way()


def _remove_profiler(profiler: Any, _: Any) -> None:
    StepProfiler.others.discard(profiler)
