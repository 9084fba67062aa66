"""A Slurm job's allocations, as its run folder records them. Each requeue adds one."""

import bisect
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.spec.options import Options
from nblaunch.store.events import RankEvents, Saved, SavedBeforeEnd
from nblaunch.store.folder import RunFolder
from nblaunch.store.requests import END, STOP, RequestFile
from nblaunch.system.files import bytes_of, stat_of

MAX_WITHOUT_PROGRESS = 3

ABORT = RequestFile("abort", str)  # it ends every node's ranks
FOR_SCANCEL = "scancel"  # as its value: the supervisor is about to cancel the Slurm job
ADOPTED = RequestFile("adopted", str)  # its supervisor does not know the job's secrets


@dataclass(frozen=True, kw_only=True)
class SlurmAllocation:
    restarts: int  # Slurm's count of the requeues before it
    first_attempt: int
    master_addr: str
    master_port: int
    started: float  # the job's start, moved forward by its waits between allocations
    end: str = ""  # why it was cut short, as one of Slurm's states, if a node has seen that
    gave_up: bool = False  # the job is not requeued again, for lack of progress
    requeue_error: str = ""


_ALLOCATIONS = RequestFile("allocations", tuple[SlurmAllocation, ...])


def allocations(run: RunFolder) -> tuple[SlurmAllocation, ...]:
    return _ALLOCATIONS.read(run) or ()


def begin_allocation(
    run: RunFolder, options: Options, restarts: int, master: tuple[str, int]
) -> None:
    """On node 0, before the other nodes start: clear what the last allocation has left."""
    started = time.time()
    if earlier := allocations(run):
        reports = (stat_of(run.node_file(node)).st_mtime for node in run.nodes())
        ended = max(reports, default=earlier[-1].started)
        started = earlier[-1].started + (started - ended)
        for node in run.nodes():
            run.node_file(node).unlink(missing_ok=True)
            run.node_progress_file(node).unlink(missing_ok=True)
        if not is_stopped(run):
            ABORT.path(run).unlink(missing_ok=True)
            END.path(run).unlink(missing_ok=True)
    used = [p.attempt + 1 for each in RankEvents(run).refresh().processes.values() for p in each]
    allocation = SlurmAllocation(
        restarts=restarts,
        first_attempt=max(used + [each.first_attempt + 1 for each in earlier], default=0),
        master_addr=master[0],
        master_port=master[1],
        started=started,
        gave_up=makes_no_progress(run, options),
    )
    _ALLOCATIONS.write(run, (*earlier, allocation))


def update_allocation(run: RunFolder, **changes: Any) -> None:
    *earlier, last = allocations(run)
    _ALLOCATIONS.write(run, (*earlier, replace(last, **changes)))


def is_aborted(run: RunFolder) -> bool:
    try:  # a listing, since NFS remembers for long that a file was not there
        return ABORT.name in os.listdir(ABORT.path(run).parent)
    except FileNotFoundError:
        return True


def is_stopped(run: RunFolder) -> bool:
    """Whether nblaunch itself is ending the job, which must then not be requeued."""
    return STOP.is_made(run) or ABORT.read(run) == FOR_SCANCEL


def have_ended(run: RunFolder, nnodes: int | str) -> bool:
    return sum(report.exit_code is not None for report in run.nodes().values()) == nnodes


def slurm_output(run: RunFolder) -> str:
    return bytes_of(run.slurm_log).decode(errors="replace")[-8000:]


def makes_no_progress(run: RunFolder, options: Options) -> bool:
    """Whether none of the last allocations has saved a later step, or has begun at one.

    The first step shows that a program resumes from checkpoints of which we see nothing.
    """
    starts = [each.first_attempt for each in allocations(run)]
    if len(starts) < MAX_WITHOUT_PROGRESS:
        return False
    ranks = RankEvents(run).refresh()
    saves = [(p.attempt, saved.step) for p, saved in ranks.every(Saved)]
    saves += [(p.attempt, each.step) for p, each in ranks.every(SavedBeforeEnd) if not each.error]
    if _rises([(-1, 0), *saves], starts):
        return False
    return not any(_rises(steps.items(), starts) for steps in _first_steps(run, options))


def _rises(steps: Iterable[tuple[int, int]], starts: Sequence[int]) -> bool:
    """Whether, of these attempts and steps, one of the last allocations has a new highest step."""
    highest: dict[int, int] = {}
    for attempt, step in sorted(steps):
        allocation = bisect.bisect(starts, attempt)
        highest[allocation] = max(step, highest.get(allocation, step))
    first_highest = max(highest, key=highest.__getitem__)
    return first_highest > max(min(highest), len(starts) - MAX_WITHOUT_PROGRESS)


def _first_steps(run: RunFolder, options: Options) -> list[dict[int, int]]:
    """Each attempt's first step, for each kind of source, since they count in their own ways."""
    from nblaunch.metrics.sources import SourceSet, TextRules

    steps: dict[object, dict[int, int]] = {}
    sources = SourceSet(run, TextRules(options.metric, options.no_log_parsing))
    for source, points in sources.read_to_the_end():
        if points:
            by_attempt = steps.setdefault((source.launch, source.kind), {})
            by_attempt.setdefault(source.attempt, points[0].step)
    return list(steps.values())
