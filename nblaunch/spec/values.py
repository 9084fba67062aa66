"""The types of value that options take, each with its parser and its formatter."""

import ast
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from nblaunch.errors import OptionError

# A count of steps (int), a ratio of the run (float), or "<count>-tokens".
Warmup = int | float | str

_MAGNITUDES = {"T": 10**12, "B": 10**9, "M": 10**6, "K": 10**3}
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}  # in each unit, the largest first
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_REPETITIONS = 500_000


class Malformed(ValueError):
    """A value is not as expected, for a reason that its message gives in a few words."""


@dataclass(frozen=True)
class ValueType:
    """A type of value. `read` raises ValueError or TypeError unless it gets what it `expects`."""

    metavar: str
    expects: str
    read: Callable[[Any], Any]
    write: Callable[[Any], str] = str
    choices: tuple[str, ...] = ()
    repeats: bool = False
    is_secret: bool = False  # a value may hold one, so no error quotes it


def parse_int(value: Any, minimum: int = 0, maximum: int = 10**18) -> int:
    """Parses an integer such as `100_000`, `1e5` or `100K`."""
    text = str(value).strip()
    scale = _MAGNITUDES.get(text[-1:].upper(), 1)
    try:
        number = Decimal(text[:-1] if scale > 1 else text) * scale
        if minimum <= number <= maximum and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError(value)


def format_int(count: int) -> str:
    """Formats a count as `parse_int` reads it, with a suffix if it is large: `100B`."""
    for suffix, scale in _MAGNITUDES.items():
        if count >= 10**6 and count % scale == 0:
            return f"{count // scale}{suffix}"
    return str(count)


def parse_float(value: Any) -> float:
    """Parses a finite number that is not negative."""
    result = float(value)
    if isinstance(value, bool) or not 0 <= result < math.inf:
        raise ValueError(value)
    return result


def _parse_positive(value: Any) -> int | float:
    result = parse_float(value)
    if result == 0:
        raise ValueError(value)
    return int(result) if result.is_integer() else result


def _parse_warmup(value: Any) -> Warmup:
    text = str(value).strip()
    if tokens := re.fullmatch(r"(.+?)[-_ ]?tokens", text):
        return f"{format_int(parse_int(tokens[1]))}-tokens"
    try:
        amount = Decimal(text.removesuffix("%"))
        if text.endswith("%"):
            return parse_float(amount / 100)
        if 0 < amount < 1:
            return float(amount)
    except InvalidOperation:
        pass
    return parse_int(text)


def _write_warmup(value: Warmup) -> str:
    if isinstance(value, float):
        return f"{(Decimal(repr(value)) * 100).normalize():f}%"
    return str(value)


def _parse_duration(value: Any) -> float:
    if hasattr(value, "total_seconds"):
        return parse_float(value.total_seconds())
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(r"([\d.]+ ?[dhms] ?)+", text):
        return sum(float(n) * SECONDS[unit] for n, unit in re.findall(r"([\d.]+) ?(\w)", text))
    return parse_float(value)


def _parse_items(value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    # A list that was put on a magic's line as {name} arrives with its brackets and quotes.
    items = tuple(item.strip("[]()'\" ") for part in parts for item in str(part).split(","))
    if not items or not all(items) or len(set(items)) < len(items):
        raise ValueError(value)
    return items


def _parse_devices(value: Any) -> str | tuple[int, ...] | None:
    if str(value) in ("cpu", "all"):
        return "cpu" if value == "cpu" else None
    return tuple(parse_int(item.removeprefix("cuda:")) for item in _parse_items(value))


def _parse_nodes(value: Any) -> int | str:
    minimum, elastic, maximum = str(value).partition(":")
    low = parse_int(minimum, 1)
    high = parse_int(maximum, low) if elastic else low
    return low if low == high else f"{low}:{high}"


def _parse_text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if not text or "\0" in text:
        raise ValueError(value)
    return text


def _parse_hosts(value: Any) -> tuple[str, ...]:
    hosts = _parse_items(value)
    if any(host.startswith("-") for host in hosts):  # ssh would take it for an option
        raise ValueError(value)
    return hosts


def _parse_switch(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise ValueError(value)
    return _BOOLEANS[str(value).lower()]


def _as_list(value: Any) -> Iterable[Any]:
    return [value] if isinstance(value, str | re.Pattern) else value


def _parse_pairs(value: Any, read: Callable[[str], Any]) -> dict[str, Any]:
    if isinstance(value, Mapping):
        pairs = dict(value)
    else:
        pairs = {name: read(text) for name, text in (p.split("=", 1) for p in _as_list(value))}
    if not all(isinstance(name, str) and re.fullmatch(r"[^=\s\0]+", name) for name in pairs):
        raise ValueError(value)
    return pairs


def _parse_variables(value: Any) -> dict[str, str]:
    return {name: str(item) for name, item in _parse_pairs(value, str).items()}


def parse_literal(text: str) -> Any:
    """Parses a `--set` value: a JSON or Python literal if it is one, or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(read(text)))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def write_literal(value: Any) -> str:
    """Returns the text that `parse_literal` reads as this value."""
    return value if isinstance(value, str) and parse_literal(value) == value else json.dumps(value)


def _parse_params(value: Any) -> dict[str, Any]:
    def scalar(item: Any) -> Any:
        if not hasattr(item, "tolist"):  # NumPy and torch values have it
            raise TypeError(item)
        return item.tolist()

    return dict(json.loads(json.dumps(_parse_pairs(value, parse_literal), default=scalar)))


def _parse_pattern(value: Any) -> str:
    import regex  # which searches for it

    try:
        pattern = re.compile(value)
        if _repetitions(pattern.pattern) > _MAX_REPETITIONS:
            raise OverflowError("the repetition number is too large")
        regex.compile(pattern.pattern)
    except (re.error, regex.error, OverflowError) as error:
        raise Malformed(str(error)) from None
    except RecursionError:
        raise Malformed("its groups are nested too deeply") from None
    if not pattern.groupindex.keys() - {"step"}:
        raise ValueError(value)
    return str(pattern.pattern)


def _repetitions(pattern: str) -> int:
    """At most how often `regex` writes out a part of the pattern, at some 300 bytes each."""
    of_groups = (int(count or 1) + 1 for count in re.findall(r"\)(?:\+|\{(\d+))", pattern))
    of_others = map(int, re.findall(r"(?<!\))\{(\d+)", pattern))
    return math.prod(of_groups) * max([1, *of_others])


def _parse_patterns(value: Any) -> tuple[str, ...]:
    return tuple(map(_parse_pattern, _as_list(value)))


def _parse_urls(value: Any) -> tuple[str, ...]:
    urls = tuple(dict.fromkeys(map(_parse_text, _as_list(value))))
    for number, url in enumerate(urls, 1):
        if "://" not in url or not _apprise_reads(url):
            which = f"URL number {number}" if urls[1:] else "it"
            raise Malformed(f"Apprise cannot read {which}. `apprise --details` lists the forms")
    return urls


def _apprise_reads(url: str) -> bool:
    try:
        import apprise
    except ImportError:
        raise OptionError("--notify needs Apprise. Run: pip install 'nblaunch[notify]'") from None
    logger = logging.getLogger("apprise")
    was_disabled, logger.disabled = logger.disabled, True  # its errors quote parts of the URL
    try:
        return bool(apprise.Apprise().add(url))
    finally:
        logger.disabled = was_disabled


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> ValueType:
    """A type whose value is one of `names`. `aliases` maps other spellings to them."""

    def read(value: Any) -> str:
        name = str(value).lower().replace("_", "-")
        name = (aliases or {}).get(name, name)
        if name not in names:
            raise ValueError(value)
        return name

    return ValueType("NAME", f"one of {', '.join(names)}", read, choices=names)


def _join_commas(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(map(str, value))


COUNT = ValueType(
    "N", "a whole number from 1, such as 32, 1e5 or 100B", lambda v: parse_int(v, 1), format_int
)
INDEX = ValueType("N", "a whole number from 0", parse_int)
PORT = ValueType("PORT", "a port from 0 (any free one) to 65535", lambda v: parse_int(v, 0, 65535))
RANKS = ValueType(
    "N", "a whole number from 1", lambda v: None if v in ("gpu", "auto") else parse_int(v, 1, 4096)
)
NODES = ValueType("N", "a number of nodes, or a range such as 1:4", _parse_nodes)
RATE = ValueType("X", "a number from 0, such as 3e-4", parse_float)
POSITIVE = ValueType("X", "a number above 0", _parse_positive)
WARMUP = ValueType(
    "LENGTH", "steps (100), a ratio (10% or 0.1) or 1B-tokens", _parse_warmup, _write_warmup
)
DURATION = ValueType("TIME", "seconds, or a time such as 90m, 1h30m or 2:00:00", _parse_duration)
DEVICES = ValueType("LIST", "GPU numbers such as 0,1, or cpu", _parse_devices, _join_commas)
HOSTS = ValueType("LIST", "different hosts such as a,b, or a hostfile", _parse_hosts, _join_commas)
TEXT = ValueType("TEXT", "some text", _parse_text)
PATH = ValueType("PATH", "a path", _parse_text)
SWITCH = ValueType("", "true or false", _parse_switch)
VARIABLES = ValueType("K=V", "NAME=value", _parse_variables, repeats=True, is_secret=True)
PARAMS = ValueType(
    "K=V",
    "name=value, with a value that JSON can hold",
    _parse_params,
    write_literal,
    repeats=True,
    is_secret=True,
)
URLS = ValueType(
    "URL", "an Apprise URL, such as ntfy://TOPIC", _parse_urls, repeats=True, is_secret=True
)
PATTERNS = ValueType(
    "REGEX",
    r"a pattern with a named group, such as 'acc=(?P<acc>\S+)'",
    _parse_patterns,
    repeats=True,
)
