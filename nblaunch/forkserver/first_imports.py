"""Finds the imports that a program always makes, in a state in which the forkserver could too.

An import under an `if`, or in a function, may not happen in the next job. One after a seed or a
patch may give another result if it is made earlier.
"""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nblaunch.shipping.imports import module_files, names_in
from nblaunch.shipping.syntax import parse_statements
from nblaunch.system.files import bytes_of

_CHANGES_IMPORTS = re.compile(
    r"seed|dotenv|chdir|setattr|set_default|sys\.(path\.insert|path\[|modules|argv)"
    r"|^\s*\w+(\.\w+)+ = ",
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
        names |= {name, name.partition(".")[0]}
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def _imports_of(source: bytes, function: str) -> tuple[str, ...]:
    statements = parse_statements(source.decode("utf-8-sig", errors="replace"))
    return (_END,) if statements is None else tuple(_in_order(statements, function))


def _in_order(statements: list[ast.stmt], function: str = "") -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield from names_in([statement])
        elif isinstance(statement, ast.Try):
            yield from _in_order(statement.body)
        elif isinstance(statement, _DEFINITIONS):
            yield from _in_order(statement.body) if statement.name == function else ()
        elif _CHANGES_IMPORTS.search(text := ast.unparse(statement)) and "__main__" not in text:
            yield _END
