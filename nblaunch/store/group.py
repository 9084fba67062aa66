"""How a group's cells queue and take turns, through the run folder of the group's own job.

A rank of a group adds these events to those of `store.events`:

idle      after, held                   in the group's folder: it is done with the cell `after`,
                                        and cells have assigned the names `held`
position  collectives, waits, outcome   in a cell's folder: how many collectives it has begun in
                                        this cell, by process group; whether it waits to be
                                        interrupted there; and how the cell ended, once it has
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nblaunch.spec.options import Training
from nblaunch.store import processes
from nblaunch.store.events import Ranks
from nblaunch.store.files import read_record, write_record
from nblaunch.store.folder import RunFolder

# Requests to a cell. HALT holds the time from which its ranks are to be interrupted. SETUP holds
# its argv and what `config()` gives, and is deleted once they have read it: it may hold secrets.
HALT, SETUP = "halt", "setup"

Outcome = Literal["succeeded", "failed", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One cell's place in the queue."""

    number: int  # from 1
    path: str  # its run folder
    numbers: Training = field(default_factory=Training)  # as typed, for the next cell to inherit

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.path))


@dataclass(frozen=True, kw_only=True)
class Position:
    collectives: dict[str, int]
    waits: bool = False
    outcome: Outcome | None = None

    def is_ahead_of(self, other: Position) -> bool:
        """Whether this rank has begun a collective that the other has yet to join."""
        theirs = other.collectives
        return any(count > theirs.get(group, count) for group, count in self.collectives.items())


class Group:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._queue = run.path / "cells"
        self._ranks = Ranks(run)

    def turns(self) -> list[Turn]:
        """Every cell that has been queued, in order."""
        names = sorted(os.listdir(self._queue)) if self._queue.is_dir() else []
        files = (self._queue / name for name in names if not name.startswith("."))
        return [turn for file in files if (turn := read_record(file, Turn))]

    def enqueue(self, turn: Turn) -> None:
        self._queue.mkdir(exist_ok=True)
        write_record(self._queue / f"{turn.number:06}.json", turn)

    def current(self) -> Turn | None:
        """The cell that the ranks were last told to run."""
        return read_record(self.run.request_file("turn"), Turn)

    def begin(self, turn: Turn) -> None:
        write_record(self.run.request_file("turn"), turn)

    def is_idle(self, world_size: int) -> bool:
        current = self.current()
        after = [event["after"] for event in self._idle_events()]
        return after == [current.number if current else 0] * world_size

    def ranks_gone(self) -> list[int]:
        lives = self._ranks.refresh().latest()
        return [life.rank for life in lives if not processes.is_alive(life.pid, life.born)]

    def held(self) -> frozenset[str]:
        """The names that cells have assigned on every rank."""
        sets = [frozenset(event["held"]) for event in self._idle_events()]
        return frozenset.intersection(*sets) if sets else frozenset()

    def _idle_events(self) -> list[dict[str, Any]]:
        return [event for life in self._ranks.refresh().latest() if (event := life.last("idle"))]


def positions(ranks: Ranks) -> dict[int, Position]:
    """Where each rank of a cell last said that it stands."""
    return {
        life.rank: Position(
            collectives=event["collectives"], waits=event["waits"], outcome=event["outcome"]
        )
        for life in ranks.refresh().latest()
        if (event := life.last("position"))
    }
