"""Ships the source of earlier cells, so that tracebacks and `inspect` find it on a rank."""

import functools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from nblaunch.compat.pickling import line_cache
from nblaunch.shipping.definitions import look_up
from nblaunch.shipping.syntax import parse_statements

_first_lines: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class SourceCollector:
    """Collects the source of shipped definitions.

    Each keeps its line numbers. The rest of its cell is left blank, as it may hold a secret.
    """

    def __init__(self) -> None:
        self.files: dict[str, str] = {}  # the shipped file's name, by the kernel's name for it
        self.classes: dict[str, str] = {}  # the file of each, by its qualified name
        self._lines: defaultdict[str, set[int]] = defaultdict(set)

    def add_code(self, code: CodeType) -> str | None:
        return self._add(code.co_filename, code.co_firstlineno)

    def add_class(self, kind: type) -> None:
        """Adds a class from the cell of its methods, or else from the last cell that defines it."""
        statement = re.compile(rf"\s*class\s+{re.escape(kind.__name__)}\b")
        methods = [part for part in vars(kind).values() if isinstance(part, FunctionType)]
        method_files = [method.__code__.co_filename for method in methods]
        script = getattr(sys.modules["__main__"], "__file__", "")
        for filename in (*method_files, *reversed(cell_filenames()), script):
            lines = enumerate(linecache.getlines(filename), 1)
            found = [number for number, line in lines if statement.match(line)]
            if found and (file := self._add(filename, found[-1])):
                self.classes[kind.__qualname__] = file
                return

    def write(self, folder: Path) -> None:
        for filename, name in self.files.items():
            lines, wanted = linecache.getlines(filename), self._lines[filename]
            kept = [span for span in _line_ranges("".join(lines)) if any(n in span for n in wanted)]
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
def _line_ranges(source: str) -> list[range]:
    """Returns the lines of each top-level statement, with its decorators."""
    return [
        range([*getattr(node, "decorator_list", ()), node][0].lineno, (node.end_lineno or 0) + 1)
        for node in parse_statements(source) or ()  # the file may have been edited since it ran
    ]


def cell_filenames() -> list[str]:
    """Returns the cells in the line cache: IPython enters them with no time of modification."""
    entries = line_cache().copy().items()  # a finalizer may remove one, even during `list()`
    return [name for name, entry in entries if len(entry) == 4 and entry[1] is None]


def register_class_sources(
    namespace: Mapping[str, Any], folder: Path, files: Mapping[str, str]
) -> None:
    """Lets `inspect` find the shipped classes, which it looks for only in `__main__.__file__`.

    Their cells are appended to that file's entry in the line cache. The file stays as it is.
    """
    main = namespace.get("__file__")
    if not (main and files):
        return
    line_cache().pop(main, None)
    lines, starts = list(linecache.getlines(main)), {}
    for qualname, file in files.items():
        if file not in starts:
            starts[file] = len(lines)
            lines += linecache.getlines(str(folder / file))
        kind = look_up(namespace, qualname)
        if isinstance(kind, type) and "__firstlineno__" in vars(kind):  # from Python 3.13 on
            first = _first_lines.setdefault(kind, vars(kind)["__firstlineno__"])
            kind.__firstlineno__ = starts[file] + first  # type: ignore[attr-defined,unused-ignore]
    line_cache()[main] = (sum(map(len, lines)), None, lines, main)
