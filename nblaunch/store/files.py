"""Files that one process writes while others read: replaced whole, or appended to by lines."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from nblaunch.spec.codec import decode, encode

T = TypeVar("T")

CHUNK = 1 << 18


def write_text(path: Path, text: str) -> None:
    """Replace a file, so that a reader sees either all of the old text or all of the new."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.{os.urandom(4).hex()}")
    try:
        aside.write_text(text, encoding="utf-8", errors="surrogateescape")
        aside.replace(path)
    except OSError:
        aside.unlink(missing_ok=True)
        raise


def write_record(path: Path, record: Any) -> None:
    write_text(path, json.dumps(record, default=encode))


def read_record(path: Path, kind: type[T]) -> T | None:
    """The record in a file, or None if the file is absent or torn."""
    try:
        return decode(kind, json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def append_line(path: Path, record: Any) -> None:
    """Add one JSON line in one write."""
    descriptor = open_for_append(path)
    try:
        os.write(descriptor, json.dumps(record, default=encode).encode() + b"\n")
    finally:
        os.close(descriptor)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


class Tail:
    """Follows a file that grows, and that may not exist yet."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self._unfinished = b""

    def read(self, most: int = CHUNK) -> bytes:
        """The next bytes; none when the reader has caught up."""
        if size_of(self.path) <= self.offset:
            return b""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read(most)
        except OSError:
            return b""
        self.offset += len(data)
        return data

    def records(self) -> Iterator[dict[str, Any]]:
        """The JSON lines that are new. An unfinished one waits, and a torn one is passed over."""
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
