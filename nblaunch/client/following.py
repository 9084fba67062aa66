"""Copies a job's output to the terminal as it is written."""

from __future__ import annotations

import codecs
import re
import sys
import time

from nblaunch.client.job import Job
from nblaunch.client.logs import label
from nblaunch.store.files import Tail

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_UNFINISHED = 1 << 20
_BAR_EVERY = 5.0


class _Stream:
    def __init__(self, job: Job, name: str, prefix: str) -> None:
        self._tail, self._prefix, self._mask = Tail(job.run.log(name)), prefix, job.mask
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unfinished = self._shown = ""
        self._shown_at = time.monotonic()

    def copy(self, last: bool) -> bool:
        """Print what is new. A line that stays unfinished, as a bar does, shows now and then."""
        data = self._tail.read()
        *lines, self._unfinished = (self._unfinished + self._decode(data)).split("\n")
        self._unfinished = _last_drawn(self._unfinished)
        if len(self._unfinished) > _LONGEST_UNFINISHED or (last and not data and self._unfinished):
            lines.append(self._unfinished)
            self._unfinished = ""
        elif self._unfinished != self._shown and time.monotonic() - self._shown_at > _BAR_EVERY:
            lines += filter(None, [self._unfinished])
            self._shown = self._unfinished
        if lines:
            self._shown_at = time.monotonic()
            shown = (_last_drawn(line.rstrip("\r")).lstrip("\r") for line in lines)
            text = "".join(f"{self._prefix}{line}\n" for line in shown)
            print(self._mask(_ESCAPES.sub("", text)), end="", flush=True)
        return bool(data)


def echo(job: Job, rank: int | None = None) -> None:
    """Print the job's output from its start until it has ended."""
    streams: dict[str, _Stream] = {}
    said = ""
    while True:
        status, ended = job.status(), job.ended
        if status.state == "queued" and status.detail != said:
            print(said := status.detail, file=sys.stderr)
        for name in job.run.streams() if rank is None else [f"rank-{rank}"]:
            if name not in streams:
                streams[name] = _Stream(job, name, f"[{label(name)}] " if rank is None else "")
        if not sum(stream.copy(last=ended) for stream in streams.values()):
            if ended:
                return
            time.sleep(0.05)


def _last_drawn(line: str) -> str:
    return line[max(0, line.rfind("\r", 0, len(line) - 1)) :]
