"""Copies what a host's ranks write into the supervisor's run folder, a piece at a time."""

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from nblaunch.errors import LaunchError
from nblaunch.store.events import RankEvents, TensorBoardOpened
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import bytes_of, size_of, write_text

_FILE_BYTES, _REPLY_BYTES = 1 << 20, 1 << 23  # at most, in one reply
# The subfolders whose files are replaced. Those of the others grow.
_REPLACED = ("launches", "nodes", "timing")
_SUBFOLDERS = ("copies", "events", "logs", "metrics", "outputs", "profiles", "results", *_REPLACED)


@dataclass(frozen=True)
class FileUpdate:
    name: str  # in the run folder
    data: bytes
    mark: int  # the offset after the data, or the checksum of a file that is replaced


class MirrorReader:
    """On the host. It keeps no offsets of its own, so a reply that is lost costs nothing."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._events = run, RankEvents(run)

    def since(self, marks: Mapping[str, int], ended: bool) -> tuple[list[FileUpdate], bool]:
        """What is new, and whether more is waiting."""
        growing, updates, room, more = self._growing(ended), [], _REPLY_BYTES, False
        for name, path, _ in self._files(*_REPLACED):
            if (mark := zlib.crc32(data := path.read_bytes())) != marks.get(name):
                updates.append(FileUpdate(name, data, mark))
        for name, path, size in growing:
            offset = marks.get(name, 0)
            if size > offset or name not in marks:
                data = bytes_of(path, max(0, min(size - offset, _FILE_BYTES, room)), offset)
                updates.append(FileUpdate(name, data, offset + len(data)))
                room -= len(data)
                more |= offset + len(data) < size and (bool(data) or not room)
        return updates, more

    def _growing(self, ended: bool) -> list[tuple[str, Path, int]]:
        """Measured last to first, so that no output arrives before the event that explains it."""
        subfolders = ("metrics", "logs", "outputs", "profiles", *(("results",) if ended else ()))
        output, events = list(self._files(*subfolders)), list(self._files("events"))
        copies = {
            str(self._run.copy_of(rank.rank, opened.path).relative_to(self._run.path)): opened.path
            for rank, opened in self._events.refresh().every(TensorBoardOpened)
        }
        tensorboard = [(name, Path(path), size_of(Path(path))) for name, path in copies.items()]
        return [*tensorboard, *events, *output]

    def _files(self, *subfolders: str) -> Iterator[tuple[str, Path, int]]:
        for subfolder in subfolders:
            for path in sorted((self._run.path / subfolder).rglob("*")):
                name = str(path.relative_to(self._run.path))
                if "/." not in name and path.is_file():  # one with a dot is still being written
                    yield name, path, size_of(path)


class MirrorWriter:
    """In the supervisor."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.marks: dict[str, int] = {}

    def results(self) -> list[Path]:
        """The files of the host's results. They are complete once its ranks have ended."""
        return [self._run.path / name for name in self.marks if name.startswith("results/")]

    def apply(self, updates: list[FileUpdate]) -> None:
        for update in updates:
            subfolder, *rest = update.name.split("/")
            if subfolder not in _SUBFOLDERS or ".." in rest:
                raise LaunchError(f"It sent {update.name}, which is no file of a job.")
            path = self._run.path / update.name
            (self._run.path / subfolder).mkdir(exist_ok=True)  # fails if the job is deleted
            if subfolder in _REPLACED:
                write_text(path, os.fsdecode(update.data))
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    start = update.mark - len(update.data)  # a full disk may have taken a part
                    file.write(update.data[max(0, file.tell() - start) :])
            self.marks[update.name] = update.mark
