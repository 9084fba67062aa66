"""Finds the imports that a program always makes, in a state in which the forkserver could too.

An import under an `if`, or in a function, may not happen in the next job. One after a seed or a
patch may give another result if it is made earlier.
"""

import ast
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nblaunch.shipping.imports import module_files, names_in
from nblaunch.shipping.syntax import parse_statements
from nblaunch.system.files import bytes_of

_CHANGES_IMPORTS = re.compile(
    r"seed|dotenv|chdir|setattr|set_default|sys\.(path\.insert|path\[|modules\[)"
    r"|^\s*\w+(\.\w+)+ ?=[^=]",
    re.MULTILINE,
)
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_END = ""  # among a file's imports: what follows is not first


def first_imports(
    programs: Iterable[tuple[Path, bytes]], roots: Sequence[Path], function: str = ""
) -> frozenset[str]:
    """Gives `a` and `a.b` for `from a import b`. `function` is called after the last program."""
    names: set[str] = set()
    visited: set[Path] = set()

    def walk(file: Path, source: bytes, function: str = "") -> Iterator[str]:
        for name in _imports_of(source, function):
            yield name
            level = len(name) - len(name.lstrip("."))
            folders = file.parents[level - 1 : level] if level else roots
            for module in module_files(name[level:], folders):
                if module not in visited:
                    visited.add(module)
                    yield from walk(module, bytes_of(module))

    for name in (name for program in programs for name in walk(*program, function)):
        if name == _END:
            break
        names.update(itertools.accumulate(name.split("."), "{}.{}".format))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def _imports_of(source: bytes, function: str) -> tuple[str, ...]:
    text = source.decode("utf-8-sig", errors="replace")
    if (statements := parse_statements(text)) is None:
        return (_END,)
    return tuple(_in_order(statements, re.split(r"\r\n?|\n", text), function))


def _in_order(statements: list[ast.stmt], lines: list[str], function: str = "") -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield from names_in([statement])
        elif isinstance(statement, ast.Try):
            yield from _in_order(statement.body, lines)
        elif isinstance(statement, _DEFINITIONS):
            yield from _in_order(statement.body, lines) if statement.name == function else ()
        else:
            text = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
            yield from [_END] if _CHANGES_IMPORTS.search(text) and "__main__" not in text else ()
