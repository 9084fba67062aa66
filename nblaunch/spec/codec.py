"""Converts dataclasses to and from JSON values."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def saved_as(key: str) -> Any:
    """A field whose key in JSON is not its name. Released files fix the keys."""
    return dataclasses.field(metadata={"key": key})


def encode(record: Any) -> dict[str, Any]:
    """One record's fields by their keys."""
    return {key: getattr(record, name) for key, (name, _) in _fields(record.__class__).items()}


def to_json(value: Any) -> str:
    """JSON text for a value that may hold records at any depth."""
    return json.dumps(value, default=encode)


def from_json(kind: type[T], text: str | bytes) -> T:
    return decode(kind, json.loads(text))


def decode(kind: type[T], data: Any) -> T:
    """The record that `data` came from. Keys that the record has no field for are ignored."""
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    if not isinstance(data, dict | list):
        if dataclasses.is_dataclass(kind):
            raise TypeError(f"{data!r} is not a record")
        return data
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        data, fields = dict(data), _fields(kind).items()
        return kind(**{name: _decode(hint, data[k]) for k, (name, hint) in fields if k in data})
    if isinstance(kind, type) and issubclass(kind, tuple):  # a NamedTuple
        return kind(*data)
    if origin in (types.UnionType, typing.Union):
        nested = [a for a in args if typing.get_origin(a) or _is_record(a)]
        return _decode(nested[0], data) if nested else data
    if origin is tuple and args[-1] is not ...:
        return tuple(map(_decode, args, data))
    if origin in (tuple, list) and args[0] in (int, float):  # a curve has thousands of them
        return origin(data)
    if origin in (tuple, list):
        return origin(_decode(args[0], item) for item in data)
    if origin is dict:
        return {args[0](key): _decode(args[1], item) for key, item in dict(data).items()}
    return data


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, tuple))


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[str, Any]]:
    """The name and type of each field, by its key."""
    hints = typing.get_type_hints(kind)
    return {
        field.metadata.get("key", field.name): (field.name, hints[field.name])
        for field in dataclasses.fields(kind)
    }
