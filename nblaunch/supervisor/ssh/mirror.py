"""Brings what a host's ranks write into the supervisor's run folder, from where it left off."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from nblaunch.errors import LaunchError
from nblaunch.store.events import Ranks
from nblaunch.store.files import Tail, size_of, write_text
from nblaunch.store.folder import RunFolder

_PIECE, _LOAD = 1 << 20, 1 << 23
_REPLACED = ("launches", "nodes")  # the parts whose files are whole records; the others grow
_PARTS = ("copies", "events", "logs", "metrics", "results", *_REPLACED)


@dataclass(frozen=True)
class Piece:
    name: str  # in the run folder
    size: int
    mark: int  # the offset after it, or the checksum of a whole record


class Outbox:
    """On the host. It keeps no place of its own, so a reply that is lost costs nothing."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._ranks = run, Ranks(run)

    def since(self, marks: Mapping[str, int], ended: bool) -> tuple[list[Piece], bytes, bool]:
        """The pieces that are new, their bytes, and whether more are waiting."""
        pieces, data, more = [], bytearray(), False
        growing = self._growing(ended)
        for name, path in self._files(*_REPLACED):
            if (mark := zlib.crc32(record := path.read_bytes())) != marks.get(name):
                pieces.append(Piece(name, len(record), mark))
                data += record
        for name, path, size in growing:
            offset = marks.get(name, 0)
            if size > offset or name not in marks:
                new = Tail(path, offset).read(max(0, min(size - offset, _PIECE, _LOAD - len(data))))
                pieces.append(Piece(name, len(new), offset + len(new)))
                data += new
                more |= offset + len(new) < size and (bool(new) or len(data) >= _LOAD)
        return pieces, bytes(data), more

    def _growing(self, ended: bool) -> list[tuple[str, Path, int]]:
        """Measured last to first, so that no output arrives before the event that explains it."""
        parts = ("metrics", "logs", *(("results",) if ended else ()))
        output = [(name, path, size_of(path)) for name, path in self._files(*parts)]
        events = [(name, path, size_of(path)) for name, path in self._files("events")]
        boards = {
            str(self._run.copy_of(life.rank, event["path"]).relative_to(self._run.path)): path
            for lives in self._ranks.refresh().lives.values()
            for life in lives
            for event in life.events
            if event["event"] == "tensorboard" and (path := Path(event["path"]))
        }
        return [*((name, path, size_of(path)) for name, path in boards.items()), *events, *output]

    def _files(self, *parts: str) -> Iterator[tuple[str, Path]]:
        for part in parts:
            for path in sorted((self._run.path / part).rglob("*")):
                name = str(path.relative_to(self._run.path))
                if "/." not in name and path.is_file():  # one with a dot is still being written
                    yield name, path


class Inbox:
    """At the supervisor."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.marks: dict[str, int] = {}

    def take(self, pieces: list[Piece], data: bytes) -> None:
        start = 0
        for piece in pieces:
            part, *rest = piece.name.split("/")
            if part not in _PARTS or ".." in rest:
                raise LaunchError(f"It sent {piece.name}, which is no file of a job.")
            path, new = self._run.path / piece.name, data[start : start + piece.size]
            start += piece.size
            if part in _REPLACED:
                write_text(path, os.fsdecode(new))
            else:
                if len(rest) > 1:
                    (self._run.path / part).mkdir(exist_ok=True)
                    path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(new)
            self.marks[piece.name] = piece.mark
