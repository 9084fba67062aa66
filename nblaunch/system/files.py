"""Files that one process writes while others read: replaced atomically, or appended to."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from nblaunch.spec.codec import from_json, to_json

T = TypeVar("T")

CHUNK = 1 << 18
_ABSENT = os.stat_result([0] * 16)

_cut_short: set[Path] = set()  # files whose last line this process may have left unfinished


class Below:
    """A class attribute that gives a fixed path below each instance's `path`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: Any, owner: type) -> Path:
        return Path(folder.path, self._name)


def write_text(path: Path, text: str) -> None:
    """Replace a file, so that a reader sees either all of the old text or all of the new."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{os.urandom(4).hex()}")
    try:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape")
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def write_record(path: Path, record: Any) -> None:
    write_text(path, to_json(record))


def read_record(path: Path, kind: type[T]) -> T | None:
    """The record in a file, or None if the file is absent or damaged."""
    try:
        return from_json(kind, path.read_bytes())
    except (OSError, ValueError, TypeError):
        return None


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def write_all(descriptor: int, data: bytes) -> None:
    """A write that fills the disk is only cut short. The next one raises, and says why."""
    while (written := os.write(descriptor, data)) < len(data):
        data = data[written:]


def append_line(path: Path, record: Any) -> None:
    """Add one JSON line in one write."""
    descriptor = open_for_append(path)
    try:
        write_all(descriptor, b"\n" * (path in _cut_short) + to_json(record).encode() + b"\n")
        _cut_short.discard(path)
    except OSError:
        _cut_short.add(path)
        raise
    finally:
        os.close(descriptor)


def stat_of(path: Path | str) -> os.stat_result:
    """All its fields are 0 if the file is absent."""
    try:
        return os.stat(path)
    except OSError:
        return _ABSENT


def size_of(path: Path) -> int:
    return stat_of(path).st_size


def bytes_of(path: Path | str, most: int = -1, offset: int = 0) -> bytes:
    """Empty if the file is absent, or cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(most)
    except OSError:
        return b""


class Tail:
    """Follows a file that grows, and that may not exist yet."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._unfinished = b""

    def read(self, most: int = CHUNK) -> bytes:
        """The next bytes; none when the reader has caught up."""
        data = bytes_of(self.path, most, self.offset) if size_of(self.path) > self.offset else b""
        self.offset += len(data)
        return data

    def records(self) -> Iterator[dict[str, Any]]:
        """The JSON lines that are new. An unfinished one waits, and a damaged one is skipped."""
        while data := self.read():
            yield from self.parse(data)

    def parse(self, data: bytes) -> list[dict[str, Any]]:
        """The JSON lines that these bytes, from `read`, finish."""
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        try:
            records = json.loads(b"[" + b",".join(lines) + b"]")  # far quicker than line by line
        except ValueError:
            records = map(_parse_line, lines)
        return [record for record in records if isinstance(record, dict)]


def _parse_line(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None
