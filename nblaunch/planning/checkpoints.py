"""Finds the checkpoint from which transformers' Trainer resumes."""

import contextlib
import json
import math
import re
from pathlib import Path

from nblaunch.system.files import bytes_of

# In a checkpoint: how many trainings its process had begun earlier in the same output folder.
TRAINING_FILE = "nblaunch_training.txt"


def last_checkpoint(
    folder: str, since: float = 0, before: float = math.inf, training: int = 0
) -> str | None:
    """The complete checkpoint with the highest step, among those saved between two times.

    transformers' own `get_last_checkpoint` also goes by step. Trainer writes a checkpoint's state
    file last, so a checkpoint is complete if that file can be read.
    """
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(folder).glob("*"))
    for name in sorted(filter(None, names), key=lambda name: -int(name[1])):
        state = Path(folder, name[0], "trainer_state.json")
        with contextlib.suppress(OSError, ValueError):
            in_range = since <= state.stat().st_mtime < before
            is_own = int(bytes_of(state.with_name(TRAINING_FILE)) or 0) == training
            if in_range and is_own and json.loads(state.read_bytes()) is not None:
                return str(state.parent)
    return None
