"""Reads the user's source files and folders, each again only once it has changed."""

import functools
import hashlib
import itertools
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from nblaunch.shipping.references import Language, References, references_in

T = TypeVar("T")

MAX_FILE_BYTES = 1 << 20
_MAX_ENTRIES = 20_000  # in one folder; one with more holds data
_MAX_CACHED = 20_000


@dataclass(frozen=True, eq=False)
class SourceFile:
    data: bytes  # one byte more than MAX_FILE_BYTES, if it is too large

    @functools.cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def references(self, language: Language) -> References:
        if language not in (known := vars(self)):
            known[language] = references_in(self.data.decode(errors="replace"), language)
        references: References = known[language]
        return references


@dataclass(frozen=True)
class Listing:
    files: frozenset[str]
    modules: dict[str, str]  # the path of each Python file, by its module's name
    folders: dict[str, str]  # the real path of each folder whose name a package could have


class _Cache(Generic[T]):
    def __init__(self, read: Callable[[str], T], is_kind: Callable[[int], bool]) -> None:
        self._read, self._is_kind = read, is_kind
        self._known: dict[str, tuple[object, T]] = {}

    def __call__(self, path: str) -> T | None:
        """None if there is no such thing, or it cannot be read."""
        try:
            status = os.stat(path)
            version = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
            if (known := self._known.get(path)) and known[0] == version:
                return known[1]
            is_settled = _is_settled(status.st_ctime_ns)
            value = self._read(path) if self._is_kind(status.st_mode) else None
        except (OSError, ValueError):
            return None
        if len(self._known) >= _MAX_CACHED:
            self._known.clear()
        if value and is_settled:
            self._known[path] = version, value
        return value


def _is_settled(changed_ns: int) -> bool:
    """Whether a further change would get another time, on a clock as coarse as this one."""
    tick = 0.05 if changed_ns % 10**9 else 2.0
    return time.time() - changed_ns / 1e9 > tick


def _read_file(path: str) -> SourceFile:
    with open(path, "rb") as file:
        return SourceFile(file.read(MAX_FILE_BYTES + 1))


def _list_folder(path: str) -> Listing:
    with os.scandir(path) as found:
        entries = sorted(itertools.islice(found, _MAX_ENTRIES), key=lambda entry: entry.name)
    named = (entry for entry in entries if entry.name.isidentifier())
    return Listing(
        files=frozenset(entry.name for entry in entries if not entry.is_dir()),
        modules={entry.name[:-3]: entry.path for entry in entries if entry.name.endswith(".py")},
        folders={
            entry.name: os.path.realpath(entry) if entry.is_symlink() else entry.path
            for entry in named
            if entry.is_dir() and entry.name != "__pycache__"
        },
    )


read_source = _Cache(_read_file, stat.S_ISREG)
list_folder = _Cache(_list_folder, stat.S_ISDIR)
