"""The checkpoints in an output folder: checkpoints/JOB/step-N, each there whole or not at all.

A job writes only in its own folder, so it can harm no other job's checkpoints.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from nblaunch.store.files import read_record, write_record

_LABEL = "nblaunch.json"


@dataclass(frozen=True, kw_only=True)
class Label:
    """What a checkpoint says about itself."""

    step: int
    time: float
    names: tuple[str, ...]
    world_size: int
    pp: int
    ep: int
    lr: float | None


class Shelf:
    def __init__(self, output_dir: str, job: str) -> None:
        self.folder = Path(output_dir, "checkpoints").absolute()
        self._own = self.folder / job

    def own(self) -> list[tuple[Path, Label]]:
        """This job's checkpoints, the oldest first."""
        return _labelled(self._own, f"step-*/{_LABEL}")

    def every(self) -> list[tuple[Path, Label]]:
        return _labelled(self.folder, f"*/step-*/{_LABEL}")

    def new_draft(self) -> Path:
        """An empty folder to write into, in place of any that a kill has left."""
        draft = self._own / "unfinished"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        return draft

    def publish(self, draft: Path, label: Label, keep: int | None) -> Path:
        write_record(draft / _LABEL, label)
        final = self._own / f"step-{label.step}"
        replaced = final.with_suffix(".replaced")  # still found, if a kill comes between renames
        if final.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            final.rename(replaced)
        draft.rename(final)
        if replaced.exists():
            _remove(replaced)
        if keep:
            for path, _ in self.own()[:-keep]:
                _remove(path)
        return final


def _labelled(folder: Path, pattern: str) -> list[tuple[Path, Label]]:
    found = [(p.parent, label) for p in folder.glob(pattern) if (label := read_record(p, Label))]
    return sorted(found, key=lambda pair: pair[1].time)


def _remove(checkpoint: Path) -> None:
    (checkpoint / _LABEL).unlink(missing_ok=True)  # first, so that half of one is never found
    shutil.rmtree(checkpoint)
