"""What a folder of shipped code holds, and what can be asked of it without loading it."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nblaunch.errors import LaunchError

CELL = "cell.py"  # the launched cell, or the launched function's source
_CONTENTS = "contents.json"


@dataclass(kw_only=True)
class Contents:
    function: bool = False  # the last pickle is a function and its arguments
    future_flags: int = 0
    pickles: int = 0
    path_before: list[str] = field(default_factory=list)  # the kernel's additions to sys.path
    path_after: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # top-level, imported or referred to
    submodules: list[str] = field(default_factory=list)  # such as `a.b`, for code that has `a`
    sources: list[str] = field(default_factory=list)  # files with earlier cells
    classes: dict[str, str] = field(default_factory=dict)  # each one's file
    left_out: dict[str, str] = field(default_factory=dict)  # why, for names perhaps not needed
    assigns: list[str] = field(default_factory=list)  # the globals that the cell may assign
    rebinds: dict[str, int] = field(default_factory=dict)  # those it does assign, and by which line
    reads_later: list[str] = field(default_factory=list)  # those that the shipped functions read

    def write(self, folder: Path) -> None:
        (folder / _CONTENTS).write_text(json.dumps(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> Contents:
        try:
            return cls(**json.loads((folder / _CONTENTS).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise LaunchError(f"{folder} holds no shipped code, or it is damaged.") from None

    @property
    def path(self) -> list[Path]:
        return [Path(entry) for entry in (*self.path_before, *self.path_after)]


@dataclass(frozen=True)
class Past:
    """What ranks that live on have been through."""

    folders: Sequence[Path] = ()  # of the cells that they have run, or will have
    held: frozenset[str] = frozenset()  # the names that those are known to have assigned


NO_PAST = Past()


def lend_sources(lender: Path, folder: Path) -> None:
    """Make what can be asked of a folder's text and imports hold for another's too."""
    contents, lent = Contents.read(folder), "lent.py"
    (folder / lent).write_text(shipped_text(lender), encoding="utf-8")
    contents.sources.append(lent)
    contents.packages = sorted({*contents.packages, *imported_packages(lender)})
    contents.write(folder)


def imported_packages(folder: Path) -> set[str]:
    """The top-level modules that the shipped code imports or refers to."""
    return set(Contents.read(folder).packages)


def shipped_text(folder: Path) -> str:
    """All the source that was shipped, without the blank lines that keep its line numbers."""
    names = (*Contents.read(folder).sources, CELL)
    text = "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
    return re.sub(r"\n{3,}", "\n\n", text).lstrip("\n")


def local_modules(folder: Path) -> list[Path]:
    """The user's own module files that the code reaches, also through one another."""
    contents = Contents.read(folder)
    waiting, seen, files = list(contents.packages), {"nblaunch"}, []
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            for file in files_of(name, contents.path):
                files.append(file)
                waiting += _imports(file)
    return sorted(files)


def files_of(package: str, path: list[Path]) -> list[Path]:
    """The source of a top-level module or package, if it lies in one of these folders."""
    for root in path:
        if os.path.isfile(root / package / "__init__.py"):
            return list((root / package).rglob("*.py"))
        if os.path.isfile(root / f"{package}.py"):
            return [root / f"{package}.py"]
    # A folder with no __init__.py may be a package, but also a tree of data that is named like one.
    folders = [root / package for root in path]
    return [file for folder in folders if any(folder.glob("*.py")) for file in folder.rglob("*.py")]


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # the rank that imports it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
