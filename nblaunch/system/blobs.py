"""Stores large files once: run folders that have the same bytes have hard links to one blob.

A run folder is whole by itself. NBLAUNCH_HOME/blobs is only an index, with one more link to each
blob under a name made from its content, so any part of it may be deleted at any time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nblaunch.system import locks
from nblaunch.system.files import stat_of

MIN_SIZE = 1 << 16  # a smaller file is not worth sharing
_BLOCK = 1 << 21  # each has its own checksum, so that threads can share the work
_READ_BYTES, _COMPARE_BYTES = 1 << 24, 1 << 18

# Gives a file's bytes, as often as it is called. A chunk may be valid only until the next one.
Content = Callable[[], Iterable[memoryview]]


@dataclass(frozen=True)
class BlobStore:
    path: Path

    @classmethod
    def in_home(cls, home: Path) -> BlobStore:
        return cls(home / "blobs")

    @classmethod
    def for_file(cls, file: Path) -> BlobStore | None:
        """The store for a file in a run folder or a sweep's folder. None for any other."""
        runs = next((each for each in file.parents[1:4] if each.name in ("runs", "sweeps")), None)
        return cls.in_home(runs.parent) if runs else None

    def put(self, file: Path, content: Content) -> None:
        """Makes `file` a link to the blob with this content, which is written if there is none.

        A file that exists must have this content. It stays as it is if hard links fail.
        """
        blob = self.path / _name_for(content)
        with self._sole_writer(blob):
            if not os.path.exists(blob):
                _add(blob, file, content)
                return
        if not _link_if_same(blob, file, content):
            _add(blob, file, content)

    def inodes(self) -> set[int]:
        return {stat_of(entry.path).st_ino for entry in self._entries()}

    def free_unused(self) -> int:
        """Deletes the blobs that no run folder has, and returns the bytes that they took."""
        freed = 0
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if (found := entry.stat()).st_nlink == 1:
                    os.unlink(entry)
                    freed += size_on_disk(found)
        return freed

    def _entries(self) -> list[os.DirEntry[str]]:
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            return [entry for entry in entries if entry.is_file(follow_symlinks=False)]
        return []

    @contextlib.contextmanager
    def _sole_writer(self, blob: Path) -> Iterator[None]:
        """Of ranks that have the same result, one writes it while the others wait."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without the lock, it may be stored twice
                self.path.mkdir(mode=0o700, exist_ok=True)
                stack.enter_context(locks.acquire(lock := blob.with_suffix(".lock")))
                stack.callback(lock.unlink, missing_ok=True)
            yield


def size_on_disk(file: os.stat_result) -> int:
    """ZFS and Lustre count a new file's blocks late, and until then its length is nearer."""
    return max(file.st_blocks * 512, file.st_size)


def write_shared(file: Path, size: int, content: Content) -> None:
    """Writes a new file, or links it to a blob with the same bytes. It must never be changed."""
    file.unlink(missing_ok=True)
    if size >= MIN_SIZE and (store := BlobStore.for_file(file)):
        store.put(file, content)
    else:
        _write(file, content)


def share(files: Iterable[Path]) -> None:
    """Does the same for files that have been written already."""
    for file in list(files):
        if file.stat().st_size >= MIN_SIZE and (store := BlobStore.for_file(file)):
            store.put(file, partial(_read, file))


def _name_for(content: Content) -> str:
    """A name only finds a blob, whose bytes are then compared. So a fast checksum is enough."""
    size, checksums = 0, [0]
    with ThreadPoolExecutor(_READ_BYTES // _BLOCK) as threads:
        for chunk in content():
            head = -size % _BLOCK  # what completes the last block
            checksums[-1] = zlib.crc32(chunk[:head], checksums[-1])
            blocks = [chunk[start : start + _BLOCK] for start in range(head, len(chunk), _BLOCK)]
            checksums += threads.map(zlib.crc32, blocks) if blocks[1:] else map(zlib.crc32, blocks)
            size += len(chunk)
    return f"{size}-{hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]}"


def _add(blob: Path, file: Path, content: Content) -> None:
    if not file.exists():
        _write(file, content)
    with contextlib.suppress(OSError):
        blob.unlink(missing_ok=True)  # it has other bytes, or as many links as a file can have
        os.link(file, blob)


def _link_if_same(blob: Path, file: Path, content: Content) -> bool:
    """It compares through its own link, since another process may replace or delete the blob."""
    link = file.with_name(f".{file.name}.link")
    try:
        os.link(blob, link)
        if same := _has_content(link, content):
            link.replace(file)
        return same
    except OSError:
        return False
    finally:
        link.unlink(missing_ok=True)


def _has_content(path: Path, content: Content) -> bool:
    with path.open("rb") as file:
        for chunk in content():
            for start in range(0, len(chunk), _COMPARE_BYTES):
                piece = chunk[start : start + _COMPARE_BYTES]
                if not file.read(len(piece)).startswith(piece):  # `==` is slow on a memoryview
                    return False
        return not file.read(1)


def _write(path: Path, content: Content) -> None:
    with path.open("xb") as file:
        file.writelines(content())


def _read(path: Path) -> Iterator[memoryview]:
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            yield memoryview(chunk)
