"""Converts dataclasses to and from JSON values."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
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
    return typing.cast(T, decoder(typing.cast(Any, kind))(data))


@functools.cache
def decoder(kind: Any) -> Callable[[Any], Any]:
    """Reading a type's hints is slow, so the forkserver makes its forks' decoders beforehand."""
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    if convert := _converter(kind):
        return lambda data: convert(data) if isinstance(data, dict | list) else data
    return _same


def _record_decoder(kind: Any) -> Callable[[Any], Any]:
    fields = [(key, name, decoder(hint)) for key, (name, hint) in _fields(kind).items()]

    def decode_record(data: Any) -> Any:
        if not isinstance(data, dict | list):
            raise TypeError(f"{data!r} is not a record")
        data = dict(data)
        return kind(**{name: read(data[key]) for key, name, read in fields if key in data})

    return decode_record


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """For a JSON array or object that stands for this type. None if it stays as it is."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if _is_named_tuple(kind):
        return lambda data: kind(*data)
    if origin in (types.UnionType, typing.Union):
        nested = (a for a in args if dataclasses.is_dataclass(a) or _converter(a))
        return next(map(decoder, nested), None)
    if origin not in (tuple, list, dict):
        return None
    parts = list(map(decoder, args))
    if origin is dict:
        return lambda data: {args[0](key): parts[1](item) for key, item in dict(data).items()}
    if origin is tuple and args[-1] is not ...:
        return lambda data: tuple(read(item) for read, item in zip(parts, data, strict=False))
    return origin if parts[0] is _same else lambda data: origin(map(parts[0], data))


def _is_named_tuple(kind: Any) -> bool:
    return not typing.get_origin(kind) and isinstance(kind, type) and issubclass(kind, tuple)


def _same(data: Any) -> Any:
    return data


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[str, Any]]:
    """The name and type of each field, by its key."""
    hints = typing.get_type_hints(kind)
    return {
        field.metadata.get("key", field.name): (field.name, hints[field.name])
        for field in dataclasses.fields(kind)
    }
