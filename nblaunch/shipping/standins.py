"""Reducers for ordinary notebook values that pickle gets wrong or refuses.

Released pickles call `_cache` and `_compile`: keep their names and parameters.
"""

import functools
import typing
import weakref
from collections.abc import Callable
from typing import Any

from nblaunch.compat import dynamo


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
    if not _in_notebook(alias):
        return NotImplemented
    return type(alias), (alias.__name__, alias.__value__)


def _reduce_weak_keys(mapping: Any) -> Any:
    return weakref.WeakKeyDictionary, (), None, None, iter(list(mapping.items()))


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    # torch makes such a class for each module that it parametrizes, as `weight_norm` does.
    if kind.__module__ == "torch.nn.utils.parametrize" and "__getstate__" in vars(kind):
        return _reduce_parametrized
    return _REDUCERS.get(f"{kind.__module__}.{kind.__qualname__}")


def _reduce_parametrized(module: Any) -> Any:
    """torch refuses to pickle it, since plain pickle could not send its class."""
    kind = type(module)
    return object.__new__, (kind,), super(kind, module).__getstate__()


def reduce_compiled(function: Any) -> Any:
    """Makes the receiver apply `torch.compile` again. Returns None for an ordinary function."""
    arguments = dynamo.unwrap_compiled(function)
    return (_compile, arguments) if arguments else None


def _compile(context: Any, function: Any) -> Any:
    return context(function)


_REDUCERS: dict[str, Callable[[Any], Any]] = {
    f"functools.{type(functools.cache(len)).__name__}": _reduce_cache,
    "functools.cached_property": _reduce_cached_property,
    dynamo.CONTEXT_CLASS: dynamo.reduce_context,
    "typing.NewType": _reduce_new_type,
    "typing.ParamSpec": _reduce_type_parameter,
    "typing.TypeVarTuple": _reduce_type_parameter,
    "typing.TypeAliasType": _reduce_type_alias,
    "weakref.WeakKeyDictionary": _reduce_weak_keys,
}
