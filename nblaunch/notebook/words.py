"""Splits a magic's line into words, and then fills in `{expr}` and `$VAR`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.spec.line import PLACEHOLDER

# shlex does the splitting. This finds only what it must not see, and the quotes that decide it.
_IN_SINGLE_QUOTES = re.compile(
    rf"(?P<quote>')|\{{(?P<kept>{PLACEHOLDER})\}}|(?P<maybe>{PLACEHOLDER})"
)
_ELSEWHERE = re.compile(
    r"""(?P<joined>\\\r?\n)|\\(?P<escaped>[${}])|\\.|(?P<quote>['"])|(?P<comment>(?<!\S)\#[^\n]*)"""
    r"|\$(?P<dollar>\$)|\$(?P<variable>[A-Za-z_]\w*|\{[A-Za-z_]\w*\})"
    r"""|\{(?P<kept>\{[^{}]*\})\}|(?P<expression>\{(?![\d,\s]*\}|\s*["'\\])[^{}]+\})"""
)
_SLOT = "\0"  # no word can hold it
_SET_ON_EACH_HOST = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT")


def join_continued(line: str, cell: str) -> tuple[str, str]:
    """IPython puts the lines after a backslash into the cell's body. Take them back."""
    while line.rstrip().endswith("\\") and cell:
        more, _, cell = cell.partition("\n")
        line = f"{line.rstrip()}\n{more}"
    return line, cell


def split(line: str, namespace: Mapping[str, Any]) -> list[str]:
    """A value that is filled in stays within its word, whatever spaces or quotes it has."""
    parts, values, quote, position = [], [], "", 0
    line = line.replace(_SLOT, "")
    while match := (_IN_SINGLE_QUOTES if quote == "'" else _ELSEWHERE).search(line, position):
        kind, text, end = match.lastgroup, match[0], match.end()
        if kind == "quote":
            quote = "" if quote == text else quote or text
        elif kind == "comment" and quote:
            text, end = "#", match.start() + 1
        elif kind in ("comment", "joined"):
            text = ""
        elif kind:
            values.append(_value(kind, match[kind], namespace, line))
            text = _SLOT
        parts += [line[position : match.start()], text]
        position = end
    try:
        words = shlex.split("".join([*parts, line[position:]]))
    except ValueError as error:
        raise OptionError(f"Cannot read the line: {str(error).lower()}.") from None
    return [re.sub(_SLOT, lambda _: values.pop(0), word) for word in words]


def _value(kind: str, text: str, namespace: Mapping[str, Any], line: str) -> str:
    if kind == "variable":
        return _variable(text.strip("{}"), namespace, line)
    if kind not in ("expression", "maybe"):
        return text
    try:
        return str(eval(f"f'''{text}'''", dict(namespace)))
    except Exception as error:
        if kind == "maybe":
            return text
        raise OptionError(
            f"Cannot fill in {text}: {type(error).__name__}: {error}. "
            f"For the text itself, write {{{text}}}."
        ) from None


def _variable(name: str, namespace: Mapping[str, Any], line: str) -> str:
    if name in _SET_ON_EACH_HOST and re.search(r"--(hosts|slurm)\b", line):
        return f"${{{name}}}"
    if name in namespace:
        return str(namespace[name])
    if name in os.environ:
        return os.environ[name]
    raise OptionError(
        f"${name} is neither a Python variable nor in the environment. "
        "For the text itself, put it in single quotes."
    )
