"""Writes the memory of tensors and arrays to files without a copy, and maps it in the receiver.

A span is the memory of one tensor or array. Spans that overlap in the sender are stored in one
region of a file, so they overlap in the receiver too. That keeps views, tied weights and
`torch.from_numpy` shared.

Files with the same bytes are stored once. They keep their own names, and each name is mapped by
itself, so equal tensors never come to share their memory.
"""

import ctypes
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nblaunch.system import blobs
from nblaunch.system.mapping import map_privately

LARGE = 1 << 20  # smaller regions are copied when loaded
CHUNK = 1 << 24
_ALIGNMENT = 64
_TYPE_ALIGNMENT = 16  # the most that a dtype needs
_MAX_FILES = 2048  # in one folder, since each takes an inode and a mapping
_TABLE = "buffers.json"

_Fetch = Callable[[], Iterator[memoryview]]  # reads memory that is on a device


class FileRegion(NamedTuple):
    file: str
    offset: int
    size: int
    spans: int  # how many it holds


@dataclass
class _MemorySpan:
    """A span, or the union of spans that overlap."""

    address: int
    size: int
    owner: object  # keeps the memory alive
    fetch: _Fetch | None = None
    members: list[int] = field(default_factory=list)  # the numbers of a union's spans
    offset: int = 0  # of a union, in its file

    def chunks(self) -> Iterator[memoryview]:
        if self.fetch:
            return self.fetch()
        memory = view_of(self.address, self.size)
        return (memory[start : start + CHUNK] for start in range(0, self.size, CHUNK))


def view_of(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class BufferWriter:
    """Collects spans while a value is pickled, and copies nothing until `write`."""

    def __init__(self) -> None:
        self._spans: list[_MemorySpan] = []
        self.size = 0

    def add(self, address: int, size: int, owner: object, fetch: _Fetch | None = None) -> int:
        """Adds a span, and returns its number for `BufferReader.span`."""
        self._spans.append(_MemorySpan(address, size, owner, fetch))
        self.size += size
        return len(self._spans) - 1

    @property
    def has_device_memory(self) -> bool:
        return any(span.fetch for span in self._spans)

    def write(self, folder: Path) -> None:
        if not self._spans:
            return
        regions: list[FileRegion] = []
        locations = [(0, 0, 0)] * len(self._spans)
        for index, unions in enumerate(_divide_into_files(self._unions())):
            name = f"buffers-{index}.bin"
            blobs.write_shared(folder / name, _lay_out(unions), partial(_content, unions))
            for union in unions:
                for number in union.members:
                    span = self._spans[number]
                    locations[number] = len(regions), span.address - union.address, span.size
                regions.append(FileRegion(name, union.offset, union.size, len(union.members)))
        table = json.dumps([regions, locations]).encode()
        blobs.write_shared(folder / _TABLE, len(table), lambda: [memoryview(table)])

    def _unions(self) -> list[_MemorySpan]:
        """In the order of pickling, which unlike that of addresses is the same in every process."""
        unions: list[_MemorySpan] = []
        spans = sorted(enumerate(self._spans), key=lambda s: (bool(s[1].fetch), s[1].address))
        for number, span in spans:
            if span.fetch or not unions or span.address >= unions[-1].address + unions[-1].size:
                unions.append(_MemorySpan(span.address, span.size, None, span.fetch))
            unions[-1].size = max(unions[-1].size, span.address + span.size - unions[-1].address)
            unions[-1].members.append(number)
        return sorted(unions, key=lambda union: min(union.members))


def _divide_into_files(unions: list[_MemorySpan]) -> list[list[_MemorySpan]]:
    """Gives each union a file of its own, so that a change to one leaves the others shared.

    Those that are too small or too many for that are grouped by their size. That keeps a model's
    frozen weights apart from its adapters.
    """
    by_size = defaultdict(list)
    for union in unions:
        by_size[union.size].append(union)
    least = blobs.MIN_SIZE
    while True:
        files, rest = [], []
        for size, alike in by_size.items():
            if size >= least:
                files += [[union] for union in alike]
            elif size * len(alike) >= least:
                files.append(alike)
            else:
                rest += alike
        if len(files) < _MAX_FILES:
            return [*files, rest] if rest else files
        least *= 2


def _lay_out(unions: list[_MemorySpan]) -> int:
    """Gives each union its offset in their file, and returns the file's size."""
    end = 0
    for union in unions:
        # Spans keep their alignment relative to one another, whichever of them comes first.
        shift = union.address % _TYPE_ALIGNMENT if len(union.members) > 1 else 0
        union.offset = end + (shift - end) % _ALIGNMENT
        end = union.offset + union.size
    return end


def _content(unions: list[_MemorySpan]) -> Iterator[memoryview]:
    end = 0
    for union in unions:
        if union.offset > end:
            yield memoryview(bytes(union.offset - end))
        yield from union.chunks()
        end = union.offset + union.size


def _read_table(folder: Path) -> tuple[list[FileRegion], Sequence[Sequence[int]]]:
    try:
        regions, locations = json.loads((folder / _TABLE).read_bytes())
    except FileNotFoundError:
        return [], []
    return [FileRegion(*region) for region in regions], locations


class BufferReader:
    """Reads the spans of a folder. With `mapped`, large ones stay in their file, copy-on-write."""

    def __init__(self, folder: Path, *, mapped: bool) -> None:
        self._folder = folder
        self._mapped = mapped
        self._regions, self._locations = _read_table(folder)
        self._files: dict[str, memoryview] = {}
        self._copies: dict[int, memoryview] = {}

    def span(self, number: int) -> tuple[memoryview, bool]:
        """Returns a span's memory, and whether the caller must copy it into memory of its own."""
        index, start, size = self._locations[number]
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
            self._files[name] = map_privately(self._folder / name)
        return self._files[name]


def _aligned_copy(memory: memoryview, offset: int) -> memoryview:
    padded = bytearray(len(memory) + _ALIGNMENT)
    start = (offset - ctypes.addressof(ctypes.c_char.from_buffer(padded))) % _ALIGNMENT
    copy = memoryview(padded)[start : start + len(memory)]
    copy[:] = memory
    return copy
