"""Describes a folder of shipped code, and answers questions about it without loading it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping.imports import user_files
from nblaunch.shipping.placeholders import ValueKind
from nblaunch.spec.codec import decode, encode
from nblaunch.system.files import write_record

CELL = "cell.py"  # the launched cell, or the launched function's source
# A running group of the first release ends at any other key, so the later ones have their own file.
_MANIFEST, _ADDITIONS = "contents.json", "additions.json"
_FIRST_KEYS = {
    *("function", "future_flags", "pickles", "path_before", "path_after", "packages", "submodules"),
    *("sources", "classes", "left_out", "assigns", "rebinds", "reads_later"),
}


@dataclass(kw_only=True)
class CodeManifest:
    """The index of a code folder. Released folders fix the names of its fields."""

    function: bool = False  # the pickles are a function and its arguments, not a cell's globals
    future_flags: int = 0
    pickles: int = 0  # how many files
    before_function: int = 0  # how many of them hold values that the later ones refer to
    path_before: list[str] = field(default_factory=list)  # the kernel's additions to sys.path
    path_after: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # top-level, imported or referred to
    submodules: list[str] = field(default_factory=list)  # such as `a.b`, for code that has `a`
    sources: list[str] = field(default_factory=list)  # the files that hold earlier cells
    classes: dict[str, str] = field(default_factory=dict)  # the source file of each class
    left_out: dict[str, str] = field(default_factory=dict)  # why each optional name was not sent
    assigns: list[str] = field(default_factory=list)  # the globals that the cell may assign
    rebinds: dict[str, int] = field(default_factory=dict)  # those it does assign, and by which line
    reads_later: list[str] = field(default_factory=list)  # the globals that shipped functions read
    reads_any_name: bool = False  # the code looks globals up by strings that it computes
    unnamed: list[str] = field(default_factory=list)  # sent for that alone, in the last pickles
    kinds: dict[str, ValueKind] = field(default_factory=dict)  # of those that get a placeholder
    deleted: list[str] = field(default_factory=list)  # read, and not in the kernel; for a group
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # changed ones, by library
    seed: int | None = None  # that the kernel gave to torch
    copied_trackers: list[str] = field(default_factory=list)  # a notice's message for each
    patches: list[str] = field(default_factory=list)  # the same for assignments in modules

    def write(self, folder: Path) -> None:
        fields = encode(self).items()
        write_record(folder / _ADDITIONS, {k: value for k, value in fields if k not in _FIRST_KEYS})
        write_record(folder / _MANIFEST, {k: value for k, value in fields if k in _FIRST_KEYS})

    @classmethod
    def read(cls, folder: Path) -> CodeManifest:
        try:
            fields = json.loads((folder / _MANIFEST).read_bytes())
            if (folder / _ADDITIONS).exists():
                fields |= json.loads((folder / _ADDITIONS).read_bytes())
            return decode(cls, fields)
        except (OSError, ValueError, TypeError):
            raise LaunchError(f"{folder} holds no shipped code, or it is damaged.") from None

    @property
    def path(self) -> list[Path]:
        return [Path(entry) for entry in (*self.path_before, *self.path_after)]

    def local_modules(self) -> list[Path]:
        """Returns the files of the user's own packages that the code imports, even indirectly."""
        roots = self.path
        files = dict(user_files(roots, names=self.packages, entire_packages=True))
        # A relative import can lead out of the roots, where no rank would find its module.
        return sorted(file for file in files if any(map(file.is_relative_to, roots)))


@dataclass(frozen=True)
class GroupHistory:
    """The definitions and values that a group's ranks already hold."""

    folders: Sequence[Path] = ()  # the code folders of the cells that have run or are queued
    held: frozenset[str] = frozenset()  # the names that those cells are known to have assigned


NO_HISTORY = GroupHistory()


def include_sources(origin: Path, folder: Path) -> None:
    """Adds the text and the imported packages of the code in `origin` to those of `folder`."""
    manifest, name = CodeManifest.read(folder), "included.py"
    (folder / name).write_text(shipped_text(origin), encoding="utf-8")
    manifest.sources.append(name)
    manifest.packages = sorted({*manifest.packages, *CodeManifest.read(origin).packages})
    manifest.write(folder)


def shipped_text(folder: Path) -> str:
    """Returns all the shipped source, without the blank lines that keep its line numbers."""
    names = (*CodeManifest.read(folder).sources, CELL)
    text = "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
    return re.sub(r"\n{3,}", "\n\n", text).lstrip("\n")
