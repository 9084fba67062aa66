"""The last checkpoint of a Trainer script, for a launch that resumes and for a restarted rank."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

from nblaunch.store.events import Ranks
from nblaunch.store.folder import RunFolder


def last_checkpoint(folder: str, since: float = 0) -> str | None:
    """Trainer writes a checkpoint's state last, so one that a kill cut short has none."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(folder).glob("*"))
    for name in sorted(filter(None, names), key=lambda name: -int(name[1])):
        state = Path(folder, name[0], "trainer_state.json")
        with contextlib.suppress(OSError, ValueError):
            if state.stat().st_mtime >= since and json.loads(state.read_bytes()) is not None:
                return str(state.parent)
    return None


def resume_words(folder: str | None, run: RunFolder) -> list[str]:
    """What a restart adds to the arguments of Trainer. Checkpoints of earlier jobs stay out."""
    if folder is None:
        return []
    began = min((lives[0].time for lives in Ranks(run).refresh().lives.values()), default=0)
    checkpoint = last_checkpoint(folder, since=began)
    return ["--resume_from_checkpoint", checkpoint] if checkpoint else []
