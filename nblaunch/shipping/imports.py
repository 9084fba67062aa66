"""Finds the modules that source code imports, and the user's own files that define them."""

import ast
import functools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nblaunch.shipping.syntax import parse_statements

_MAX_CHARACTERS = 1_000_000  # that are read of one file
_DEFINITION = re.compile(r"\n(?:def |class |@)")
_IMPORT_STATEMENT = re.compile(
    r"\b(?:from[ \t]+[\w.]+[ \t]+)?import\b(?:[ \t]*\((?:#.*\n|[^()#])*\)|(?:[\w.,* \t]|\\\n)+)"
)


@functools.lru_cache(maxsize=1024)
def imported_names(source: str) -> tuple[str, ...]:
    """Returns the dotted names that the source imports, at any depth of its code.

    `from a import b` gives `a.b`, since `b` may be a module, and `from ..a import b` gives `..a.b`.
    If the source is not valid Python, each import statement in it is parsed by itself.
    """
    # Parsing is slow, and most of a file comes after its last import.
    rest = _DEFINITION.search(source, source.rfind("import"))
    statements = parse_statements(source[: rest.start()] if rest else source)
    return scanned_imports(source) if statements is None else names_in(statements)


def scanned_imports(text: str) -> tuple[str, ...]:
    """As `imported_names`, but far quicker, and an import in a comment or a string counts too."""
    return tuple(name for found in _IMPORT_STATEMENT.findall(text) for name in _of_statement(found))


@functools.lru_cache(maxsize=4096)
def _of_statement(text: str) -> tuple[str, ...]:
    return names_in(parse_statements(text) or [])


def names_in(statements: list[ast.stmt]) -> tuple[str, ...]:
    names = []
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (f"{node.module}." if node.module else "")
            names += [parent + alias.name for alias in node.names]
    return tuple(names)


def user_files(
    roots: Sequence[Path],
    *,
    names: Iterable[str] = (),
    files: Iterable[Path] = (),
    entire_packages: bool = False,
    parents: int = 0,
) -> Iterator[tuple[Path, str]]:
    """Yields the user's files, each with its text, by following imports breadth first.

    The walk starts at `files` and at the modules `names`. It looks for modules in `roots`, as
    Python does in `sys.path`, and never enters nblaunch itself.

    With `entire_packages`, an import of any part of a package leads to all its files. `parents` is
    how many folders above an importing file are searched too, for code that extends `sys.path`.
    """
    pending, visited = deque(files), set()
    find = _package_files if entire_packages else module_files

    @functools.cache  # so that each search is made once
    def search(name: str, *folders: Path) -> None:
        if (package := name.partition(".")[0]).isidentifier() and package != "nblaunch":
            pending.extend(find(name, folders))

    def follow(name: str, above: Sequence[Path] = ()) -> None:
        level = len(name) - len(name := name.lstrip("."))
        name = name.partition(".")[0] if entire_packages else name
        if not level:
            search(name, *roots)
        for folder in above[level - 1 : level] if level else above[:parents]:
            search(name, folder)

    for name in names:
        follow(name)
    while pending:
        file = pending.popleft()
        if file not in visited and os.path.isfile(file) and os.access(file, os.R_OK):
            visited.add(file)
            with file.open(encoding="utf-8-sig", errors="replace") as stream:
                source = stream.read(_MAX_CHARACTERS)
            yield file, source
            above = tuple(file.parents)
            for name in imported_names(source):
                follow(name, above)


def _package_files(package: str, roots: Sequence[Path]) -> list[Path]:
    """Returns all source files of a top-level module or package, if it is in one of the roots."""
    if file := _source_file(package, roots):
        return list(file.parent.rglob("*.py")) if file.name == "__init__.py" else [file]
    # A folder with no __init__.py may be a package, but also a tree of data that is named like one.
    folders = [root / package for root in roots]
    return [file for folder in folders if any(folder.glob("*.py")) for file in folder.rglob("*.py")]


def module_files(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yields the files that importing `a.b.c` runs: those of `a`, `a.b` and `a.b.c`."""
    for part in name.split("."):
        if file := _source_file(part, roots):
            yield file
            roots = [file.parent] if file.name == "__init__.py" else []
        else:  # it may be a package with no __init__.py
            roots = [root / part for root in roots if os.path.isdir(f"{root}/{part}")]


def _source_file(module: str, roots: Sequence[Path]) -> Path | None:
    paths = (f"{root}/{module}{suffix}" for root in roots for suffix in ("/__init__.py", ".py"))
    return next((Path(path) for path in paths if os.path.isfile(path)), None)
