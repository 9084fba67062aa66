"""Sends what torch's pickle of an optimizer drops: its hooks, its attributes and a patched `step`.

Pickles call `_fill`, `_class_step` and `_scheduled_step`: keep their names and parameters.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nblaunch.compat import torch_hooks


def reducer_for(kind: Any) -> Callable[[Any], Any] | None:
    module = sys.modules.get("torch.optim.optimizer")
    is_optimizer = module and issubclass(kind, module.Optimizer)
    return _reduce if is_optimizer and not _overrides(kind, "__reduce__", "__reduce_ex__") else None


def _overrides(kind: type, *methods: str) -> bool:
    base = sys.modules["torch.optim.optimizer"].Optimizer
    return any(getattr(kind, name) is not getattr(base, name) for name in methods)


def _reduce(optimizer: Any) -> Any:
    make, arguments, state, *_ = optimizer.__reduce_ex__(5)
    attributes = dict(vars(optimizer))
    if _overrides(type(optimizer), "__getstate__"):  # it has chosen among its own attributes
        attributes = {
            name: value
            for name, value in attributes.items()
            if name == "step" or torch_hooks.is_optimizer_table(name)
        }
    return make, arguments, (attributes, state), None, None, _fill


def _fill(optimizer: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, own_state = state
    vars(optimizer).update(attributes)
    if own_state is not None:
        optimizer.__setstate__(own_state)


def reduce_step(function: FunctionType) -> Any:
    """Makes the receiver wrap an optimizer's `step` as torch has. None for any other function."""
    if scheduled := torch_hooks.unwrap_scheduled_step(function):
        return _scheduled_step, scheduled
    kind = torch_hooks.class_with_step(function)
    # A class of the notebook is sent with its body, which holds the wrapper.
    if kind and kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__:
        return _class_step, (kind,)
    return None


def _class_step(kind: type) -> Any:
    return torch_hooks.wrapped_step(kind)


def _scheduled_step(optimizer: Any, step: Any) -> Any:
    return torch_hooks.scheduled_step(optimizer, step)
