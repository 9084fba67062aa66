"""What a rank says about itself, in events/rank-N.jsonl.

Each line has `event` and `time`, and then:

started      pid, born, host, node, local_rank, launch, attempt, log_offset, metrics_offset
raised       message, traceback       an exception that nothing caught
leaving                               its main thread has ended, after `raised`
exited                                the interpreter shut down in order
read         names                    options that the program read, or that a helper applied
tensorboard  path                     an event file that it opened for writing
steerable                             it made `cfg.scheduler`, and so can take `job.set`
changed      step, values             it applied `job.set` from this step
saved        step                     it finished a checkpoint
restored     step                     it went on from a checkpoint
note         text                     something for the view to say
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nblaunch.store.files import Tail
from nblaunch.store.folder import RunFolder


@dataclass
class Life:
    """One process of a rank. A restart, or a script's next launch, begins another."""

    rank: int
    time: float
    pid: int
    born: float
    host: str
    node: int
    local_rank: int
    launch: int
    attempt: int
    log_offset: int  # where its output starts in the rank's log
    metrics_offset: int
    events: list[dict[str, Any]] = field(default_factory=list)

    def last(self, kind: str) -> dict[str, Any] | None:
        return next((event for event in reversed(self.events) if event["event"] == kind), None)


class Ranks:
    """Follows every rank's events."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tails: dict[int, Tail] = {}
        self.lives: dict[int, list[Life]] = {}

    def refresh(self) -> Ranks:
        for rank in self._run.ranks():
            if rank not in self._tails:
                self._tails[rank] = Tail(self._run.events(rank))
            for record in self._tails[rank].records():
                if record.get("event") == "started":
                    del record["event"]
                    self.lives.setdefault(rank, []).append(Life(rank=rank, **record))
                elif "event" in record and rank in self.lives:
                    self.lives[rank][-1].events.append(record)
        return self

    def latest(self) -> list[Life]:
        """The processes of the newest attempt, by rank."""
        lives = [self.lives[rank][-1] for rank in sorted(self.lives)]
        newest = max(((life.launch, life.attempt) for life in lives), default=None)
        return [life for life in lives if (life.launch, life.attempt) == newest]

    def events(self, kind: str) -> Iterator[dict[str, Any]]:
        """Every event of one kind, from every life of every rank."""
        for lives in self.lives.values():
            for life in lives:
                yield from (event for event in life.events if event["event"] == kind)
