"""One pickler's output, in a file for each value, so that a large one can be shared by a link."""

from __future__ import annotations

import contextlib
import filecmp
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from nblaunch.shipping.buffers import LARGE


class Parts:
    """A file that `turn` points at the next part. The pickler's memo spans them all."""

    def __init__(self, folder: Path, mode: Literal["rb", "wb"]) -> None:
        self.count = 0
        self._folder, self._mode = folder, mode
        self._file: Any = io.BytesIO()

    def turn(self) -> None:
        self._file.close()
        self.count += 1
        self._file = (self._folder / f"value-{self.count}.pickle").open(self._mode)

    def write(self, data: Any) -> Any:
        return self._file.write(data)

    def read(self, size: int) -> Any:
        return self._file.read(size)

    def readline(self) -> Any:
        return self._file.readline()

    def close(self) -> None:
        self._file.close()


def link_unchanged(folder: Path, earlier: Iterable[Path]) -> None:
    """Replace each large part by a link to an earlier folder's, if that has the same bytes."""
    large = [part for part in folder.glob("*.pickle") if part.stat().st_size >= LARGE]
    known = [part for old in earlier for part in old.glob("*.pickle")] if large else []
    for part in large:
        with contextlib.suppress(OSError):  # it was cleaned away, or there are no hard links
            if same := next((old for old in known if filecmp.cmp(old, part, shallow=False)), None):
                os.link(same, link := part.with_suffix(".link"))
                link.replace(part)
