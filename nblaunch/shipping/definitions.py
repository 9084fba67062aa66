"""Rebuilds the functions and classes that `pickling` sent by value."""

from __future__ import annotations

import builtins
import contextlib
import marshal
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from nblaunch.errors import LaunchError
from nblaunch.shipping.arrival import current

PYTHON = "{}.{}".format(*sys.version_info)

# A class keeps its identity from the kernel to a rank and back by the token that it was sent with.
sent: WeakValueDictionary[str, type] = WeakValueDictionary()
arrived: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def look_up(namespace: Mapping[str, Any], qualname: str) -> Any:
    first, *rest = qualname.split(".")
    found = namespace.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def make_code(data: bytes, python: str, source_file: str | None) -> CodeType:
    if python != PYTHON:
        raise LaunchError(
            f"A function or class that Python {python} compiled cannot run in Python {PYTHON}. "
            "Define it in a module or in the launched cell, or use the same Python on both sides."
        )
    code: CodeType = marshal.loads(data)
    return _moved(code, str(current.get().folder / source_file)) if source_file else code


def _moved(code: CodeType, filename: str) -> CodeType:
    constants = tuple(_moved(c, filename) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


def make_function(
    code: CodeType, home: str | dict[str, Any] | None, cells: tuple[CellType, ...]
) -> FunctionType:
    """Its globals are a module's, a dict of their own, or with None the notebook's."""
    if isinstance(home, str):
        home = vars(import_module(home))
    namespace = current.get().namespace if home is None else home
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, None, None, cells)


def fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    names, attributes, closure = state
    arrival = current.get()
    if function.__globals__ is arrival.namespace:
        arrival.install(names)
    else:
        function.__globals__.update(names)
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, contents in zip(function.__closure__ or (), closure, strict=True):
        if contents:
            (cell.cell_contents,) = contents


def make_cell(*contents: Any) -> CellType:
    return CellType(*contents)


def make_class(
    qualname: str | None, token: str, make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    """The receiver's own class, if it has one of this name or token, and else an empty one."""
    arrival = current.get()
    own = look_up(arrival.own, qualname) if qualname else None
    if not (isinstance(own, type) and own.__qualname__ == qualname):
        own = sent.get(token)
    if own is not None:
        arrival.adopted.add(id(own))
        return own
    with _hooks_hidden(arguments):
        made = make(*arguments)
    arrived[made] = token
    return made


@contextlib.contextmanager
def _hooks_hidden(arguments: tuple[Any, ...]) -> Iterator[None]:
    """The notebook's metaclasses and `__init_subclass__` have done their work on the class already.

    They would fail on the empty one, which has neither its body nor its keywords.
    """
    parts = [part for each in arguments for part in (each if type(each) is tuple else [each])]
    ancestors = {base for part in parts if isinstance(part, type) for base in part.__mro__}
    hooks = [
        (base, name, vars(base)[name])
        for base in ancestors.intersection(arrived)
        for name in (("__new__", "__init__") if issubclass(base, type) else ("__init_subclass__",))
        if name in vars(base)
    ]
    for base, name, _ in hooks:
        delattr(base, name)
    try:
        yield
    finally:
        for hook in hooks:
            setattr(*hook)


def fill_class(made: Any, state: tuple[Any, ...]) -> None:
    names, members, fill, contents = state
    arrival = current.get()
    if id(made) not in arrival.adopted:
        fill(made, contents)
        for name, attributes in members.items():
            vars(made[name]).update(attributes)
    arrival.install(names)


def display(*objects: object, **_options: object) -> None:
    """What IPython's `display` does where there is no notebook."""
    print(*objects)
