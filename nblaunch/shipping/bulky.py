"""Finds the large plain values of a function call, which get pickle files of their own.

Such a file has the same bytes when the function is edited or another argument changes, so it is
stored once. A cell needs no such step, as each of its variables has a file.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from nblaunch.shipping import bytecode
from nblaunch.system.blobs import MIN_SIZE

_LEAST_LENGTH: dict[type, int] = dict.fromkeys((bytes, bytearray, str), MIN_SIZE)
_LEAST_LENGTH |= dict.fromkeys((list, tuple, dict, set, frozenset), 1000)


def bulky_values(function: object, args: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each with its name. All of them are sent with the call in any case."""
    named = [*((f"args[{n}]", value) for n, value in enumerate(args)), *_variables_of(function)]
    return [(name, value) for name, value in named if _is_bulky(value)]


def _variables_of(function: object) -> Iterator[tuple[str, Any]]:
    """The closure of a notebook's function, and the globals that it reads and never assigns."""
    if type(function) is not FunctionType or function.__globals__.get("__name__") != "__main__":
        return
    codes, scope = list(bytecode.nested(function.__code__)), function.__globals__
    written = bytecode.names_used(codes, bytecode.WRITES)
    for name in bytecode.names_used(codes, bytecode.READS):
        if name in scope and name not in written:
            yield name, scope[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents


def _is_bulky(value: Any) -> bool:
    return type(value) in _LEAST_LENGTH and len(value) >= _LEAST_LENGTH[type(value)]
