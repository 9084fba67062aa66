"""Frozen records to and from JSON values."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def encode(record: Any) -> dict[str, Any]:
    """One record's fields. As `json.dumps(..., default=encode)` it serves nested records too."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def decode(kind: type[T], data: Any) -> T:
    """The record that `data` came from. Fields that it does not have are passed over."""
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    if not isinstance(data, dict | list):
        if dataclasses.is_dataclass(kind):
            raise TypeError(f"{data!r} is not a record")
        return data
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{k: _decode(hints[k], v) for k, v in dict(data).items() if k in hints})
    if origin in (types.UnionType, typing.Union):
        nested = [a for a in args if typing.get_origin(a) or dataclasses.is_dataclass(a)]
        return _decode(nested[0], data) if nested else data
    if origin in (tuple, list) and args[0] in (int, float):  # a curve has thousands of them
        return origin(data)
    if origin in (tuple, list):
        return origin(_decode(args[0], item) for item in data)
    if origin is dict:
        return {args[0](key): _decode(args[1], item) for key, item in dict(data).items()}
    return data
