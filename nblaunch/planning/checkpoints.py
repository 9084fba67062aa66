"""The last checkpoint of a Trainer script, for a launch that resumes and for a restarted rank."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

FLAG = "--resume_from_checkpoint"


def last_checkpoint(folder: str) -> str | None:
    """Trainer writes a checkpoint's state last, so one that a kill cut short has none."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(folder).glob("*"))
    for name in sorted(filter(None, names), key=lambda name: -int(name[1])):
        with contextlib.suppress(OSError, ValueError):
            json.loads(Path(folder, name[0], "trainer_state.json").read_bytes())
            return str(Path(folder, name[0]))
    return None


def resume_words(folder: str | None) -> list[str]:
    """What to add to a Trainer script's arguments so that it goes on from `folder`."""
    checkpoint = last_checkpoint(folder) if folder else None
    return [FLAG, checkpoint] if checkpoint else []
