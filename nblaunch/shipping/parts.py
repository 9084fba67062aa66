"""Walks the parts of a value, to say where in it something is, as in `model.head.weight`."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nblaunch.compat import torch_hooks
from nblaunch.shipping import bytecode

_MAX_SEARCHED = 200_000


def places_of(targets: Sequence[Any], name: str, root: Any) -> list[str]:
    """Returns for each target a phrase such as: `data.file` (which `train` uses). Or else ""."""
    missing, places = set(map(id, targets)), {}
    for part, path, user in walk(name, root, _MAX_SEARCHED) if targets else ():
        if id(part) in missing:
            missing.remove(id(part))
            places[id(part)] = f"`{path}` (which `{user}` uses)" if user else f"`{path}`"
            if not missing:
                break
    return [places.get(id(target), "") for target in targets]


def walk(name: str, root: Any, most: int) -> Iterator[tuple[Any, str, str]]:
    """Yields parts, nearest first, each with its path and the function that the path starts in."""
    pending = deque([(root, name, "")])
    seen = {id(root): root}
    while pending:
        value, path, user = pending.popleft()
        yield value, path, user
        if len(seen) >= most or type(value) is str:
            continue
        with contextlib.suppress(Exception):  # the user's own containers may raise anything
            for step, part in islice(_parts(value), most):
                if id(part) not in seen and not isinstance(part, int | float | ModuleType):
                    seen[id(part)] = part
                    within = step[0] in ".["
                    place = (path + step, user) if within else (step, value.__qualname__)
                    pending.append((part, *place))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a value's parts, each after its step: `.name`, `[key]` or a function's variable."""
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, staticmethod | classmethod | property):
        yield ".__func__", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, type):
        if value.__module__ != "__main__":
            return
        yield from ((f".__bases__[{index}]", base) for index, base in enumerate(value.__bases__))
    if hasattr(type(value), "named_children"):  # a torch module
        yield from ((f".{name}", part) for name, part in value.named_children())
        yield from ((f".{name}", part) for name, part in value.named_parameters(recurse=False))
    if hasattr(type(value), "register_post_accumulate_grad_hook"):  # a tensor
        yield from ((f".{name}", part) for name, part in torch_hooks.tensor_tables(value).items())
    yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
    yield ".__class__", type(value)
    for name in getattr(type(value), "__slots__", ()):
        yield f".{name}", getattr(value, name, None)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if function.__globals__.get("__spec__") is None:
        for name in bytecode.names_used(bytecode.nested(code), bytecode.READS):
            yield name, function.__globals__.get(name)
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell.cell_contents
