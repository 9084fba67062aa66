"""Records of data that a job has lost. Each is an empty file, which a full disk still takes."""

import contextlib
import os
import re
from typing import Literal, NamedTuple, cast, get_args

from nblaunch.store.folder import RunFolder

LossKind = Literal["metrics", "logs", "outputs", "events", "space", "pattern"]

_NAME = re.compile(rf"lost-({'|'.join(get_args(LossKind))})-(\d+)")


class Loss(NamedTuple):
    kind: LossKind  # "space" means that the disk was full, so that any write may have failed
    number: int  # the errno of the write; for "pattern", which of the `--metric` patterns


def record_loss(run: RunFolder | None, kind: LossKind, number: int | None) -> None:
    """It is among the events, since an ssh host sends those to the supervisor."""
    if run:
        with contextlib.suppress(OSError):  # the file system is gone or read-only
            (run.path / "events" / f"lost-{kind}-{number or 0}").touch()


def losses(run: RunFolder) -> list[Loss]:
    try:
        names = sorted(os.listdir(run.path / "events"))
    except OSError:
        return []
    matches = filter(None, map(_NAME.fullmatch, names))
    return [Loss(cast(LossKind, match[1]), int(match[2])) for match in matches]
