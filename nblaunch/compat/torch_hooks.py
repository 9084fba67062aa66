"""The private tables in which torch keeps hooks. Importing this does not import torch."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from nblaunch.compat.private import private

_SENDING = "Sending a hook"
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MODULES, _OPTIMIZERS = "torch.nn.modules.module", "torch.optim.optimizer"
_FULL_BACKWARD = "_global_is_full_backward_hook"

HookTable = dict[int, Any]  # by the id of each hook's handle: the hook, or a flag of it


def tensor_tables(tensor: Any) -> dict[str, HookTable]:
    tables = {name: private(tensor, name, _SENDING) for name in _TENSOR_TABLES}
    return {name: table for name, table in tables.items() if table}


def set_tensor_tables(tensor: Any, tables: dict[str, HookTable]) -> None:
    """The tables themselves are used, since the handles that remove hooks refer to them."""
    for name, table in tables.items():
        setattr(tensor, name, table)
    if tables and tensor.grad_fn:
        private(tensor.grad_fn, "_register_hook_dict", _SENDING)(tensor)


def grad_dtype(leaf: Any) -> Any:
    """An older torch gives every gradient its tensor's dtype."""
    return getattr(leaf, "grad_dtype", leaf.dtype)


def is_optimizer_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def global_tables() -> dict[tuple[str, str], HookTable]:
    """The hooks for all modules and for all optimizers, by each table's module and name."""
    return {
        (module, name): table
        for module in (_MODULES, _OPTIMIZERS)
        for name, table in getattr(sys.modules.get(module), "__dict__", {}).items()
        if name.startswith("_global_") and isinstance(table, dict)
    }


def global_table_kind(name: str) -> str:
    """Such as "forward pre"."""
    return name.removeprefix("_global_").partition("_hooks")[0].replace("_", " ")


def has_full_backward_hooks() -> bool | None:
    """Whether the global backward hooks are of the newer kind. None if there have been none."""
    return private(_MODULES, _FULL_BACKWARD, _SENDING)  # type: ignore[no-any-return]


def set_full_backward_hooks(is_full: bool | None) -> None:
    if is_full is not None:
        setattr(sys.modules[_MODULES], _FULL_BACKWARD, is_full)


def class_with_step(function: Any) -> type | None:
    """The optimizer class whose `step` this is, if torch has wrapped it to call the hooks."""
    if function.__globals__.get("__name__") != _OPTIMIZERS or "hooked" not in vars(function):
        return None
    kinds = _subclasses(sys.modules[_OPTIMIZERS].Optimizer)
    return next((kind for kind in kinds if vars(kind).get("step") is function), None)


def _subclasses(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def wrapped_step(kind: Any) -> Any:
    """The class's `step`, wrapped to call the hooks. torch does that for its first instance."""
    private(kind, "_patch_step_function", _SENDING)(object.__new__(kind))
    return kind.step


def unwrap_scheduled_step(function: Any) -> tuple[Any, Any] | None:
    """The optimizer and its class's `step`, if a scheduler has put this function in its place."""
    is_from_scheduler = function.__globals__.get("__name__") == "torch.optim.lr_scheduler"
    if not (is_from_scheduler and "_wrapped_by_lr_sched" in vars(function)):
        return None
    variables = SimpleNamespace(**inspect.getclosurevars(function).nonlocals)
    return private(variables, "opt_ref", _SENDING)(), private(variables, "func", _SENDING)


def scheduled_step(optimizer: Any, step: Any) -> Callable[..., Any]:
    """The reverse of `unwrap_scheduled_step`. A scheduler warns if `step` leaves no such marks."""

    @functools.wraps(step)
    def marking_step(*args: Any, **keywords: Any) -> Any:
        optimizer._opt_called = True
        return step(optimizer, *args, **keywords)

    vars(marking_step)["_wrapped_by_lr_sched"] = True
    return marking_step
