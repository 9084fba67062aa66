"""Finds the global names and the modules that compiled code uses."""

import re
import sys
from collections.abc import Iterable, Iterator
from dis import EXTENDED_ARG, opmap
from types import CodeType

_LOAD_GLOBAL = opmap["LOAD_GLOBAL"]
_NAME_SHIFT = int(sys.version_info >= (3, 11))  # LOAD_GLOBAL keeps a flag in its lowest bit

READS = frozenset(
    opmap[name]
    for name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL")
    if name in opmap
)
WRITES = frozenset({opmap["STORE_GLOBAL"]})
BINDS = frozenset({opmap["STORE_NAME"]})
SETS_ATTRIBUTE = frozenset({opmap["STORE_ATTR"]})
IMPORTS = frozenset({opmap["IMPORT_NAME"]})

BY_STRING = frozenset({"eval", "exec", "globals", "query"})  # they look names up by string


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yields this code, and all the code that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_used(codes: Iterable[CodeType], operations: frozenset[int]) -> list[str]:
    """Returns the names that the operations apply to, in order. `dis` takes 30 times as long."""
    names: dict[str, None] = {}
    for code in codes:
        raw, high = code.co_code, 0
        for operation, low in zip(raw[::2], raw[1::2], strict=True):
            if operation in operations:
                shift = _NAME_SHIFT if operation == _LOAD_GLOBAL else 0
                names[code.co_names[(high | low) >> shift]] = None
            high = (high | low) << 8 if operation == EXTENDED_ARG else 0
    return list(names)


def names_quoted(code: CodeType) -> list[str]:
    """Returns the names in strings, in code that looks names up by string, as `eval("x")` does."""
    names = []
    for part in (part for part in nested(code) if not BY_STRING.isdisjoint(part.co_names)):
        texts = [text for text in part.co_consts if isinstance(text, str)]
        if "query" in part.co_names or BY_STRING.intersection(names_used([part], READS)):
            names += identifiers(texts)
        else:  # `frame.eval("a * @scale")`, or else `model.eval()`
            names += re.findall(r"@(\w+)", " ".join(texts))
    return names


def identifiers(values: Iterable[object]) -> list[str]:
    """Returns the words that could be names, in those of the values that are strings."""
    return [w for text in values if isinstance(text, str) for w in re.findall(r"[^\W\d]\w*", text)]
