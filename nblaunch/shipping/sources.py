"""The text of earlier cells: found in the kernel's line cache, and shown to `inspect` on a rank."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from nblaunch.shipping.definitions import look_up

_first_lines: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class Sources:
    """Copies the source of shipped definitions into the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, str] = {}  # by the file name that the kernel knows
        self._classes: dict[str, str] = {}

    def add_code(self, code: CodeType) -> str | None:
        return self._add(code.co_filename)

    def add_class(self, kind: type) -> None:
        """A class does not know its cell. Take its methods', or else the last that defines it."""
        statement = re.compile(rf"\s*class\s+{re.escape(kind.__name__)}\b")
        methods = [part for part in vars(kind).values() if isinstance(part, FunctionType)]
        own = [method.__code__.co_filename for method in methods]
        script = getattr(sys.modules["__main__"], "__file__", "")
        for filename in (*own, *reversed(_cells()), script):
            if any(map(statement.match, linecache.getlines(filename))):
                self._add(filename)
                self._classes[kind.__qualname__] = filename
                return

    def classes(self) -> dict[str, str]:
        """Each class's file, the newest first: an older cell may have a class that is replaced."""
        age = {filename: index for index, filename in enumerate(_cells())} if self._classes else {}
        ordered = sorted(self._classes.items(), key=lambda item: -age.get(item[1], 0))
        return {name: self.files[filename] for name, filename in ordered}

    def _add(self, filename: str) -> str | None:
        if filename not in self.files:
            if not (lines := linecache.getlines(filename)):
                return None
            name = self.files[filename] = f"earlier_cell_{len(self.files) + 1}.py"
            (self._folder / name).write_text("".join(lines), encoding="utf-8")
        return self.files[filename]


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
