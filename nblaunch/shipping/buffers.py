"""The memory of tensors and arrays: written once, straight from where it lies, then mapped.

Spans that overlap in the sender's memory lie in one region of a file, and so they still overlap
when they arrive. That is what keeps views, tied weights and `torch.from_numpy` shared.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

LARGE = 1 << 20  # smaller regions are copied on arrival, and written again for each cell
CHUNK = 1 << 24
_ALIGNMENT = 64
_TABLE = "buffers.json"


class Region(NamedTuple):
    file: str
    offset: int
    size: int
    spans: int


@dataclass
class _Memory:
    """A span, or a run of spans that overlap."""

    address: int
    size: int
    owner: object  # keeps the memory alive
    fetch: Callable[[], Iterator[memoryview]] | None = None  # for memory on a device
    members: list[int] = field(default_factory=list)

    def chunks(self) -> Iterator[memoryview]:
        if self.fetch:
            return self.fetch()
        whole = view_of(self.address, self.size)
        return (whole[start : start + CHUNK] for start in range(0, self.size, CHUNK))


def view_of(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Outgoing:
    """Collects spans while a value is pickled, and copies nothing until `write`."""

    def __init__(self) -> None:
        self._spans: list[_Memory] = []
        self.size = 0

    def add(
        self,
        address: int,
        size: int,
        owner: object,
        fetch: Callable[[], Iterator[memoryview]] | None = None,
    ) -> int:
        """Give the number by which `Incoming` will know this span."""
        self._spans.append(_Memory(address, size, owner, fetch))
        self.size += size
        return len(self._spans) - 1

    def write(self, folder: Path, earlier: Iterable[Path] = ()) -> None:
        """Large regions that the `earlier` folders hold already are linked, not written."""
        if not self._spans:
            return
        known = {r: old for old in earlier for r in _read_table(old)[0] if r.size >= LARGE}
        name = f"buffers-{os.urandom(6).hex()}.bin"
        regions: list[Region] = []
        places = [(0, 0, 0)] * len(self._spans)
        with (folder / name).open("wb") as file:
            for run in self._runs():
                start = _link(run, known, folder) or (name, _append(run, file))
                for number in run.members:
                    span = self._spans[number]
                    places[number] = len(regions), span.address - run.address, span.size
                regions.append(Region(*start, run.size, len(run.members)))
        (folder / _TABLE).write_text(json.dumps([regions, places]))

    def _runs(self) -> list[_Memory]:
        runs: list[_Memory] = []
        spans = sorted(enumerate(self._spans), key=lambda s: (bool(s[1].fetch), s[1].address))
        for number, span in spans:
            if span.fetch or not runs or span.address >= runs[-1].address + runs[-1].size:
                runs.append(_Memory(span.address, span.size, None, span.fetch))
            runs[-1].size = max(runs[-1].size, span.address + span.size - runs[-1].address)
            runs[-1].members.append(number)
        return runs


def _append(run: _Memory, file: BinaryIO) -> int:
    # Spans keep their alignment relative to one another, whichever of them comes first.
    shift = run.address if len(run.members) > 1 else 0
    file.write(bytes((shift - file.tell()) % _ALIGNMENT))
    offset = file.tell()
    for chunk in run.chunks():
        file.write(chunk)
    return offset


def _link(run: _Memory, known: dict[Region, Path], folder: Path) -> tuple[str, int] | None:
    """Link the file that has these very bytes, if there is one; give its name and the offset."""
    for region, old in known.items() if run.size >= LARGE else ():
        try:
            if region.size == run.size and _holds(old / region.file, region.offset, run):
                if not (folder / region.file).exists():
                    os.link(old / region.file, folder / region.file)
                del known[region]  # two equal values must not come to share their memory
                return region.file, region.offset
        except OSError:  # it was cleaned away, or this file system has no hard links
            continue
    return None


def _holds(path: Path, offset: int, run: _Memory) -> bool:
    with path.open("rb") as file:
        file.seek(offset)
        for chunk in run.chunks():
            start, step = 0, 4096  # most that differ do so at once
            while piece := chunk[start : start + step]:
                if not file.read(len(piece)).startswith(piece):
                    return False
                start, step = start + step, LARGE
    return True


def _read_table(folder: Path) -> tuple[list[Region], Sequence[Sequence[int]]]:
    try:
        regions, places = json.loads((folder / _TABLE).read_bytes())
    except FileNotFoundError:
        return [], []
    return [Region(*region) for region in regions], places


class Incoming:
    """The spans of a folder. With `mapped`, large ones stay in their file, copy-on-write."""

    def __init__(self, folder: Path, *, mapped: bool) -> None:
        self._folder = folder
        self._mapped = mapped
        self._regions, self._places = _read_table(folder)
        self._files: dict[str, memoryview] = {}
        self._copies: dict[int, memoryview] = {}

    def span(self, number: int) -> tuple[memoryview, bool]:
        """A span's memory, and whether the caller is to copy it into memory of its own."""
        index, start, size = self._places[number]
        region = self._regions[index]
        memory = self._file(region.file)[region.offset : region.offset + region.size]
        if not (self._mapped and region.size >= LARGE):
            if region.spans == 1:
                return memory, True
            if index not in self._copies:
                self._copies[index] = _aligned_copy(memory, region.offset)
            memory = self._copies[index]
        return memory[start : start + size], False

    def _file(self, name: str) -> memoryview:
        if name not in self._files:
            with (self._folder / name).open("rb") as file:
                self._files[name] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return self._files[name]


def _aligned_copy(memory: memoryview, offset: int) -> memoryview:
    room = bytearray(len(memory) + _ALIGNMENT)
    start = (offset - ctypes.addressof(ctypes.c_char.from_buffer(room))) % _ALIGNMENT
    copy = memoryview(room)[start : start + len(memory)]
    copy[:] = memory
    return copy
