"""The text of earlier cells: found in the kernel's line cache, and shown to `inspect` on a rank."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from nblaunch.shipping.definitions import look_up

_first_lines: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class Sources:
    """Collects the source of shipped definitions.

    Each keeps its line numbers. The rest of its cell is left blank, as it may hold a secret.
    """

    def __init__(self) -> None:
        self.files: dict[str, str] = {}  # by the file name that the kernel knows
        self.classes: dict[str, str] = {}  # the file of each, by its qualified name
        self._lines: defaultdict[str, set[int]] = defaultdict(set)

    def add_code(self, code: CodeType) -> str | None:
        return self._add(code.co_filename, code.co_firstlineno)

    def add_class(self, kind: type) -> None:
        """A class does not know its cell. Take its methods', or else the last that defines it."""
        statement = re.compile(rf"\s*class\s+{re.escape(kind.__name__)}\b")
        methods = [part for part in vars(kind).values() if isinstance(part, FunctionType)]
        own = [method.__code__.co_filename for method in methods]
        script = getattr(sys.modules["__main__"], "__file__", "")
        for filename in (*own, *reversed(_cells()), script):
            lines = enumerate(linecache.getlines(filename), 1)
            found = [number for number, line in lines if statement.match(line)]
            if found and (file := self._add(filename, found[-1])):
                self.classes[kind.__qualname__] = file
                return

    def write(self, folder: Path) -> None:
        for filename, name in self.files.items():
            lines, wanted = linecache.getlines(filename), self._lines[filename]
            kept = [span for span in _statements("".join(lines)) if any(n in span for n in wanted)]
            text = ["\n"] * max((span.stop - 1 for span in kept), default=0)
            for span in kept:
                text[span.start - 1 : span.stop - 1] = lines[span.start - 1 : span.stop - 1]
            (folder / name).write_text("".join(text), encoding="utf-8")

    def _add(self, filename: str, line: int) -> str | None:
        if not linecache.getlines(filename):
            return None
        self._lines[filename].add(line)
        return self.files.setdefault(filename, f"earlier_cell_{len(self.files) + 1}.py")


@functools.lru_cache(maxsize=256)
def _statements(source: str) -> list[range]:
    """The lines of each top-level statement, with its decorators."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(source).body
    except (SyntaxError, ValueError):  # a file that has been edited since it ran
        return []
    return [
        range([*getattr(node, "decorator_list", ()), node][0].lineno, (node.end_lineno or 0) + 1)
        for node in body
    ]


def _cells() -> list[str]:
    """IPython enters each cell in the line cache with no time of modification."""
    entries = list(linecache.cache.items())
    return [name for name, entry in entries if len(entry) == 4 and entry[1] is None]


def show_classes(namespace: Mapping[str, Any], files: Mapping[str, Path]) -> None:
    """Let `inspect` find classes, which it seeks in `__main__.__file__` alone.

    Their cells are appended to that file's entry in the line cache. The file stays as it is.
    """
    main = namespace.get("__file__")
    if not (main and files):
        return
    linecache.cache.pop(main, None)
    lines, starts = list(linecache.getlines(main)), {}
    for qualname, file in files.items():
        if file not in starts:
            starts[file] = len(lines)
            lines += linecache.getlines(str(file))
        kind = look_up(namespace, qualname)
        if isinstance(kind, type) and "__firstlineno__" in vars(kind):  # from Python 3.13 on
            first = _first_lines.setdefault(kind, vars(kind)["__firstlineno__"])
            kind.__firstlineno__ = starts[file] + first  # type: ignore[attr-defined,unused-ignore]
    linecache.cache[main] = (sum(map(len, lines)), None, lines, main)
