"""Ordinary notebook values that pickle gets wrong or refuses, and how each is sent instead."""

from __future__ import annotations

import functools
import sys
import typing
import weakref
from collections.abc import Callable
from typing import Any

# Each process has its own. A copy would write nowhere, or draw the same numbers on every rank.
_SINGLETONS = (
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("sys", "__stdout__"),
    ("sys", "__stderr__"),
    ("os", "environ"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "_HAS_DEFAULT_FACTORY"),
)


def singletons() -> dict[int, Any]:
    """The reduction of each such object, by its id."""
    return {
        id(value): (getattr, (sys.modules[module], name))
        for module, name in _SINGLETONS
        if (value := getattr(sys.modules.get(module), name, None)) is not None
    }


def _in_notebook(value: Any) -> bool:
    return value.__module__ == "__main__" or "<locals>" in getattr(value, "__qualname__", "")


def _reduce_cache(cached: Any) -> Any:
    if not _in_notebook(cached):
        return NotImplemented
    return _cache, (cached.__wrapped__, cached.cache_parameters())


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(cached: Any) -> Any:
    return functools.cached_property, (cached.func,), {"attrname": cached.attrname}


def _reduce_new_type(new: Any) -> Any:
    if not _in_notebook(new):
        return NotImplemented
    return typing.NewType, (new.__name__, new.__supertype__), {"__module__": new.__module__}


def _reduce_type_parameter(parameter: Any) -> Any:
    return type(parameter), (parameter.__name__,)


def _reduce_type_alias(alias: Any) -> Any:
    return (
        (type(alias), (alias.__name__, alias.__value__)) if _in_notebook(alias) else NotImplemented
    )


def _reduce_weak_keys(mapping: Any) -> Any:
    return weakref.WeakKeyDictionary, (), None, None, iter(list(mapping.items()))


def reduce_compiled(function: Any) -> Any:
    """For what `torch.compile` made of a function: compile it again, with the same settings."""
    if getattr(function, "_torchdynamo_wrapper_id", None) != id(function):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "self" not in cells:
        return None
    return _compile, (cells["self"].cell_contents, function._torchdynamo_orig_callable)


def _compile(context: Any, function: Any) -> Any:
    return context(function)


def _reduce_compile_context(context: Any) -> Any:
    make, arguments, state = context.__reduce__()
    return make, arguments, state | {"fullgraph": getattr(context, "fullgraph", False)}


REDUCERS: dict[str, Callable[[Any], Any]] = {
    "functools._lru_cache_wrapper": _reduce_cache,
    "functools.cached_property": _reduce_cached_property,
    "torch._dynamo.eval_frame.OptimizeContext": _reduce_compile_context,
    "typing.NewType": _reduce_new_type,
    "typing.ParamSpec": _reduce_type_parameter,
    "typing.TypeVarTuple": _reduce_type_parameter,
    "typing.TypeAliasType": _reduce_type_alias,
    "weakref.WeakKeyDictionary": _reduce_weak_keys,
}
