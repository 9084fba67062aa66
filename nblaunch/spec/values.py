"""The kinds of value that options take: how each is read from text or Python, and written back."""

from __future__ import annotations

import ast
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

# A count of steps (int), a ratio of the run (float), or "<count>-tokens".
Warmup = int | float | str

_MAGNITUDES = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Kind:
    """`read` raises ValueError or TypeError for anything but what `expects` describes."""

    metavar: str
    expects: str
    read: Callable[[Any], Any]
    write: Callable[[Any], str] = str
    choices: tuple[str, ...] = ()
    repeats: bool = False


def whole(value: Any, least: int = 0, most: int = 10**18) -> int:
    """Read `100_000`, `1e5` or `100K`."""
    text = str(value).strip()
    scale = _MAGNITUDES.get(text[-1:].upper(), 1)
    try:
        number = Decimal(text[:-1] if scale > 1 else text) * scale
        if least <= number <= most and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(value)


def short(count: int) -> str:
    """Write a large count the way `whole` reads it: `100B`."""
    for suffix, scale in _MAGNITUDES.items():
        if count >= 10**6 and count % scale == 0:
            return f"{count // scale}{suffix}"
    return str(count)


def number(value: Any) -> float:
    """Read a finite number that is not negative."""
    result = float(value)
    if isinstance(value, bool) or not 0 <= result < math.inf:
        raise ValueError(value)
    return result


def _positive(value: Any) -> int | float:
    result = number(value)
    if result == 0:
        raise ValueError(value)
    return int(result) if result.is_integer() else result


def _warmup(value: Any) -> Warmup:
    text = str(value).strip()
    if tokens := re.fullmatch(r"(.+?)[-_ ]?tokens", text):
        return f"{short(whole(tokens[1]))}-tokens"
    try:
        amount = Decimal(text.removesuffix("%"))
        if text.endswith("%"):
            return number(amount / 100)
        if 0 < amount < 1:
            return float(amount)
    except InvalidOperation:
        pass
    return whole(text)


def _write_warmup(value: Warmup) -> str:
    if isinstance(value, float):
        return f"{(Decimal(repr(value)) * 100).normalize():f}%"
    return str(value)


def _duration(value: Any) -> float:
    if hasattr(value, "total_seconds"):
        return number(value.total_seconds())
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(r"([\d.]+ ?[dhms] ?)+", text):
        return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+) ?(\w)", text))
    return number(value)


def _items(value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    # A list that was put on a magic's line as {name} arrives with its brackets and quotes.
    items = tuple(item.strip("[]()'\" ") for part in parts for item in str(part).split(","))
    if not items or not all(items) or len(set(items)) < len(items):
        raise ValueError(value)
    return items


def _devices(value: Any) -> str | tuple[int, ...] | None:
    if str(value) in ("cpu", "all"):
        return "cpu" if value == "cpu" else None
    return tuple(whole(item.removeprefix("cuda:")) for item in _items(value))


def _nodes(value: Any) -> int | str:
    least, elastic, most = str(value).partition(":")
    low = whole(least, 1)
    high = whole(most, low) if elastic else low
    return low if low == high else f"{low}:{high}"


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text or "\0" in text:
        raise ValueError(value)
    return text


def _hosts(value: Any) -> tuple[str, ...]:
    hosts = _items(value)
    if any(host.startswith("-") for host in hosts):  # ssh would take it for an option
        raise ValueError(value)
    return hosts


def _switch(value: Any) -> bool:
    if str(value).lower() not in _TRUTH:
        raise ValueError(value)
    return _TRUTH[str(value).lower()]


def _several(value: Any) -> Iterable[Any]:
    return [value] if isinstance(value, str | re.Pattern) else value


def _pairs(value: Any, read: Callable[[str], Any]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        pairs = dict(value)
    else:
        pairs = {name: read(text) for name, text in (p.split("=", 1) for p in _several(value))}
    if not all(isinstance(name, str) and re.fullmatch(r"[^=\s\0]+", name) for name in pairs):
        raise ValueError(value)
    return pairs


def literal(text: str) -> Any:
    """Read a `--set` value: a JSON or Python literal if it is one, or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(read(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def write_literal(value: Any) -> str:
    """The text that `literal` reads as this value."""
    return value if isinstance(value, str) and literal(value) == value else json.dumps(value)


def _params(value: Any) -> dict[str, Any]:
    def scalar(item: Any) -> Any:
        if not hasattr(item, "tolist"):  # NumPy and torch values have it
            raise TypeError(item)
        return item.tolist()

    return dict(json.loads(json.dumps(_pairs(value, literal), default=scalar)))


def _patterns(value: Any) -> tuple[str, ...]:
    try:
        patterns = [re.compile(pattern) for pattern in _several(value)]
    except re.error as error:
        raise ValueError(value) from error
    if not all(pattern.groupindex.keys() - {"step"} for pattern in patterns):
        raise ValueError(value)
    return tuple(pattern.pattern for pattern in patterns)


def choice(*names: str, also: Mapping[str, str] | None = None) -> Kind:
    """One of some names. `also` maps other spellings to them."""

    def read(value: Any) -> str:
        name = str(value).lower().replace("_", "-")
        name = (also or {}).get(name, name)
        if name not in names:
            raise ValueError(value)
        return name

    return Kind("NAME", f"one of {', '.join(names)}", read, choices=names)


def _commas(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(map(str, value))


COUNT = Kind("N", "a whole number from 1, such as 32, 1e5 or 100B", lambda v: whole(v, 1), short)
INDEX = Kind("N", "a whole number from 0", whole)
PORT = Kind("PORT", "a port from 0 (any free one) to 65535", lambda v: whole(v, 0, 65535))
RANKS = Kind(
    "N", "a whole number from 1", lambda v: None if v in ("gpu", "auto") else whole(v, 1, 4096)
)
NODES = Kind("N", "a number of nodes, or a range such as 1:4", _nodes)
RATE = Kind("X", "a number from 0, such as 3e-4", number)
POSITIVE = Kind("X", "a number above 0", _positive)
WARMUP = Kind("LENGTH", "steps (100), a ratio (10% or 0.1) or 1B-tokens", _warmup, _write_warmup)
DURATION = Kind("TIME", "seconds, or a time such as 90m, 1h30m or 2:00:00", _duration)
DEVICES = Kind("LIST", "GPU numbers such as 0,1, or cpu", _devices, _commas)
HOSTS = Kind("LIST", "different hosts such as a,b, or a hostfile", _hosts, _commas)
TEXT = Kind("TEXT", "some text", _text)
PATH = Kind("PATH", "a path", _text)
SWITCH = Kind("", "true or false", _switch)
VARIABLES = Kind(
    "K=V", "NAME=value", lambda v: {k: str(x) for k, x in _pairs(v, str).items()}, repeats=True
)
PARAMS = Kind(
    "K=V", "name=value, with a value that JSON can hold", _params, write_literal, (), True
)
PATTERNS = Kind(
    "REGEX", r"a pattern with a named group, such as 'acc=(?P<acc>\S+)'", _patterns, repeats=True
)
