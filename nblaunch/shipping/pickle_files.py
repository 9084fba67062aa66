"""Stores one pickler's output as a file for each value, so that jobs can share a large file."""

import io
from pathlib import Path
from typing import Any, Literal

from nblaunch.system import blobs


class PickleFiles:
    """Acts as one file for a pickler, whose memo then covers all the numbered files behind it."""

    def __init__(self, folder: Path, mode: Literal["rb", "wb"]) -> None:
        self.count = 0
        self._folder, self._mode = folder, mode
        self._file: Any = io.BytesIO()

    def open_next(self) -> None:
        self._file.close()
        self.count += 1
        path = self._folder / f"value-{self.count}.pickle"
        if self._mode == "wb":
            path.unlink(missing_ok=True)  # other jobs may share an earlier one
        self._file = path.open(self._mode)

    def write(self, data: Any) -> Any:
        return self._file.write(data)

    def read(self, size: int) -> Any:
        return self._file.read(size)

    def readline(self) -> Any:
        return self._file.readline()

    def close(self) -> None:
        self._file.close()


def share_pickles(folder: Path) -> None:
    """Stores the folder's large pickles once, whichever other jobs and ranks have them."""
    blobs.share(folder.glob("*.pickle"))
