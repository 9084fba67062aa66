"""The events in events/rank-N.jsonl: their types, how a rank reports them, and their reader."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from nblaunch.spec import variables
from nblaunch.spec.codec import decode, encode, saved_as
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.system.files import Tail, append_line
from nblaunch.system.processes import ProcessId

Outcome = Literal["succeeded", "failed", "interrupted"]


@dataclass(frozen=True)
class Event:
    time: float = field(default_factory=time.time, kw_only=True, compare=False)


E = TypeVar("E", bound=Event)


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    pid: int
    start_time: float = saved_as("born")
    host: str
    node: int
    local_rank: int
    launch: int  # which of a bash script's launcher calls started it, from 0
    attempt: int
    log_offset: int  # where its output starts in the rank's log
    metrics_offset: int


@dataclass(frozen=True)
class Raised(Event):
    """An exception reached `sys.excepthook`."""

    message: str
    traceback: str


class Leaving(Event):
    """The main thread has ended, after `Raised`."""


class Exited(Event):
    """The interpreter shut down normally."""


@dataclass(frozen=True)
class OptionsUsed(Event):
    """The program read these options, or a method of `config()` applied them."""

    names: list[str]


@dataclass(frozen=True)
class TensorBoardOpened(Event):
    path: str  # an event file that the rank writes


@dataclass(frozen=True)
class TrackerPage(Event):
    """The program logs to a run that has a web page."""

    tracker: str
    url: str


@dataclass(frozen=True)
class Applied(Event):
    """A hook gave the program an option. It changed nothing if `old` equals `new`."""

    option: str  # its name, or "params.K" for `--set K`
    where: str
    old: str
    new: str


@dataclass(frozen=True)
class NotApplied(Event):
    option: str
    reason: str  # the cause and the fix


@dataclass(frozen=True)
class Noticed(Event):
    """A mistake that one rank can see by itself."""

    kind: str
    message: str


@dataclass(frozen=True)
class OutputFolder(Event):
    path: str  # where the program's framework saves its checkpoints


@dataclass(frozen=True, kw_only=True)
class Observation(Event):
    """What the hooks have seen of the training so far. None means not seen."""

    world_size: int = 1  # of the process group, which is 1 if there is none
    dp: int | None = None
    batch_size: int | None = None
    grad_accum: int | None = None
    precision: str | None = None
    strategy: str | None = None
    steps: int | None = None  # the length of the run, by the program's framework
    base_rates: list[float] | None = None  # the peak of each parameter group, as it was declared
    overrides_lr: bool = False  # the program's own idea of its rate is then wrong
    resumed: bool = False
    batches: list[int] = field(default_factory=list)  # the checksums of the first few


@dataclass(frozen=True, kw_only=True)
class WeightSample(Event):
    """A sample of the weights of one optimizer, which every replica should have alike."""

    optimizer: int  # in the order of their first steps
    steps: int  # that it has made
    shapes: int  # a checksum
    sums: list[list[float]]  # for a few tensors: a sum of values, and of their magnitudes
    collectives: int | None  # begun so far, if all communication is counted


class Steerable(Event):
    """The program has an optimizer or a `cfg.scheduler`, and so can take `job.set`."""


@dataclass(frozen=True)
class Changed(Event):
    """`job.set` applies from this step on."""

    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class Profiled(Event):
    """The answer to a request for a profile: the size of the rank's trace, or why it has none."""

    serial: int
    size: int = 0
    error: str = ""


@dataclass(frozen=True)
class Saved(Event):
    step: int  # of a checkpoint that is now complete


@dataclass(frozen=True)
class CanSave(Event):
    """The rank will save a checkpoint if the job's end is announced."""

    resumes: bool = True  # false for a loop that has not called `cfg.restore`


@dataclass(frozen=True)
class SavedBeforeEnd(Event):
    """The rank has done its part of the last checkpoint, and waits to be stopped."""

    step: int
    error: str = ""  # why there is no checkpoint


@dataclass(frozen=True)
class Restored(Event):
    step: int  # of the checkpoint that the rank resumed from
    files: dict[str, float] = field(default_factory=dict)  # it is among these; when each was saved


@dataclass(frozen=True)
class Note(Event):
    text: str  # for the view to show


@dataclass(frozen=True, kw_only=True)
class TrialEnded(Event):
    """In a trial of `--batch-size auto`: the memory that the rank has needed."""

    steps: int
    peak_bytes: int  # of tensors
    other_bytes: int = 0  # of a GPU's memory that torch's allocator does not have
    device_memory: int | None = None  # of a GPU


@dataclass(frozen=True)
class Idle(Event):
    """In a group's run folder: the rank waits for the next cell."""

    after: int  # the number of the cell that it has finished
    held: list[str]  # the names that cells have assigned


@dataclass(frozen=True)
class Position(Event):
    """In the run folder of a group's cell: how far the rank has come in that cell."""

    collectives: dict[str, int]  # how many it has begun, by process group
    waits: bool = False  # it waits there to be interrupted
    outcome: Outcome | None = None
    transfers: dict[str, int] = field(default_factory=dict)  # the sends and receives among those
    unreceived: int = 0  # its sends less its receives

    def without_transfers(self) -> Position:
        """Ranks may rightly differ in their transfers, and in the process groups they create."""
        counts = {name: n - self.transfers.get(name, 0) for name, n in self.collectives.items()}
        return Position(collectives={name: n for name, n in counts.items() if name != "groups"})

    def is_ahead_of(self, other: Position) -> bool:
        """Whether this rank has begun a collective that the other has yet to join."""
        theirs = other.collectives
        return any(count > theirs.get(group, count) for group, count in self.collectives.items())


# By the value of `event` in the file.
_EVENTS: dict[str, type[Event]] = {
    "started": Started,
    "raised": Raised,
    "leaving": Leaving,
    "exited": Exited,
    "read": OptionsUsed,
    "tensorboard": TensorBoardOpened,
    "tracker": TrackerPage,
    "applied": Applied,
    "not-applied": NotApplied,
    "noticed": Noticed,
    "output": OutputFolder,
    "observation": Observation,
    "weights": WeightSample,
    "steerable": Steerable,
    "changed": Changed,
    "profiled": Profiled,
    "saved": Saved,
    "can-save": CanSave,
    "saved-before-end": SavedBeforeEnd,
    "restored": Restored,
    "note": Note,
    "trial-ended": TrialEnded,
    "idle": Idle,
    "position": Position,
}
_NAMES = {kind: name for name, kind in _EVENTS.items()}


@dataclass(frozen=True, kw_only=True)
class RankProcess(Started):
    """One process of a rank. A restart, or a script's next launcher call, starts another."""

    rank: int
    events: list[Event] = field(default_factory=list)

    @property
    def id(self) -> ProcessId:
        return ProcessId(self.pid, self.start_time)

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)


class RankEvents:
    """Follows the events of every rank. It skips one that it cannot read, or does not know."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._tails: dict[int, Tail] = {}
        self.processes: dict[int, list[RankProcess]] = {}  # by rank, the oldest first

    def refresh(self) -> RankEvents:
        for rank in self._run.ranks():
            for record in self._tails.setdefault(rank, Tail(self._run.events(rank))).records():
                with contextlib.suppress(KeyError, TypeError):
                    event = decode(_EVENTS[record["event"]], record)
                    if isinstance(event, Started):
                        process = RankProcess(rank=rank, **vars(event))
                        self.processes.setdefault(rank, []).append(process)
                    else:
                        self.processes[rank][-1].events.append(event)
        return self

    def latest(self, having: type[Event] | None = None) -> list[RankProcess]:
        """The processes of the newest attempt, by rank; or of the newest with such an event."""
        every = [p for rank in sorted(self.processes) for p in self.processes[rank]]
        attempts: set[tuple[int, int]] = set()
        followed: set[tuple[int, int]] = set()  # a requeued script is at its first call again
        for processes in self.processes.values():
            own = [(p.launch, p.attempt) for p in processes if having is None or p.last(having)]
            attempts.update(own)
            followed.update(each for each in own if each != own[-1])
        newest = max(attempts - followed or attempts, default=None)
        return list({p.rank: p for p in every if (p.launch, p.attempt) == newest}.values())

    def last(self, kind: type[E]) -> dict[int, E]:
        """Each rank's last event of one kind, in the newest attempt."""
        return {p.rank: event for p in self.latest() if (event := p.last(kind))}

    def every(self, kind: type[E]) -> Iterator[tuple[RankProcess, E]]:
        """Every event of one kind, from all attempts, with the process that reported it."""
        for processes in self.processes.values():
            for process in processes:
                yield from ((process, event) for event in process.events if isinstance(event, kind))


def run_folder() -> RunFolder | None:
    """The job's run folder; None under bare torchrun and in a plain process."""
    path = os.environ.get(variables.RUN)
    return RunFolder(Path(path)) if path else None


def own_rank() -> int:
    return int(os.environ.get(variables.RANK) or os.environ.get("RANK") or 0)


def report(event: Event) -> None:
    if run := run_folder():
        try:
            append_line(run.events(own_rank()), {"event": _NAMES[type(event)], **encode(event)})
        except OSError as error:
            record_loss(run, "events", error.errno)
