"""Follows a sweep's points with few file calls, although most of them wait or have ended."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nblaunch.client.comparison import Ranking
from nblaunch.client.job import Job
from nblaunch.client.sweeps import Sweep
from nblaunch.spec.problems import count
from nblaunch.store.records import ENDED, Status

_WAITING_READ = 3  # at each refresh: so many of the next in line, and so many of the others
_STATES = ("succeeded", "pruned", "failed", "stopped", "lost", "running", "starting", "queued")


@dataclass
class PointState:
    number: int  # its index in the sweep, and so from 0, as Optuna numbers its trials
    job: Job
    values: dict[str, Any]  # by setting
    state: str = ""  # as it is shown
    ended: float | None = None
    has_started: bool = False
    is_result_read: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.state == "queued" and not self.has_started

    def read(self) -> bool:
        """Returns whether its state has changed."""
        old, status = self.state, self.job.status()
        self.state = self.job.shown_state if status.state == "stopped" else status.state
        self.has_started = bool(status.started) or status.state in ("running", "succeeded")
        self.ended = (status.ended or 0.0) if status.state in ENDED else None
        return self.state != old


class SweepPoints:
    """It has `ended`, `settled` and `status()`, as a job has, and so a view can wait for it."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.points: list[PointState] = []
        self.is_reading = False  # some results are still unread, so no point is known to be best
        self._status = Status()
        self._turns: deque[PointState] = deque()  # the waiting ones
        self._watched: set[str] = set()
        self._settled = 0  # of the first points

    def status(self) -> Status:
        return self._status

    @property
    def ended(self) -> bool:
        if has_ended := self.sweep.ended:
            self._status = self.sweep.status()
        return has_ended

    @property
    def settled(self) -> bool:
        if self._status.state not in ENDED or self.is_reading:
            return False
        jobs = self.sweep.jobs
        while self._settled < len(jobs) and jobs[self._settled].settled:
            self._settled += 1
        return self._settled == len(jobs)

    @property
    def is_alive(self) -> bool:
        return self._status.state not in ENDED or any(p.ended is None for p in self.points)

    def refresh(self) -> None:
        self._status = self.sweep.status()  # first: if it has ended, so have its points
        is_over = self._status.state in ENDED and self.sweep.stored is not None
        for point in self.points:
            may_change = is_over or not point.is_waiting or point.job.id in self._watched
            may_be_adopted = point.state == "lost" and point.has_started
            if may_be_adopted or (point.ended is None and may_change):
                point.read()
        self._read_waiting()
        for job in self.sweep.jobs[len(self.points) :]:
            self.points.append(PointState(len(self.points), job, self.sweep.values_of(job)))
            self.points[-1].read()
            self._turns.append(self.points[-1])

    def watch(self, job: Job) -> None:
        """Reads a waiting point at each refresh from now on, as its end is expected."""
        self._watched.add(job.id)

    def ranking(self, seconds: float = math.inf) -> Ranking:
        """It reads the results of ended points for about this long at most."""
        deadline, started = time.monotonic() + seconds, [p for p in self.points if p.has_started]
        self.is_reading = True
        for point in started:
            if point.ended is not None and not point.is_result_read:
                if time.monotonic() > deadline:
                    return Ranking(None, {})
                self.sweep.result(point.job)
                point.is_result_read = True
        self.is_reading = False
        return self.sweep.ranking([point.job for point in started])

    def describe(self) -> str:
        """`sweep of 30 points · 3 succeeded · 5 pruned · 2 running · 20 to come`"""
        states = Counter(point.state for point in self.points)
        parts = [f"sweep of {count(self.progress()[1], 'point')}"]
        parts += [f"{states[state]:,} {state}" for state in _STATES if states[state]]
        if self._status.state not in ENDED and (left := self.sweep.planned - len(self.points)) > 0:
            parts.append(f"{left:,} to come")
        return " · ".join(parts)

    def progress(self) -> tuple[int, int]:
        """How many points have ended, of how many."""
        total = max(self.sweep.planned, len(self.points))
        return sum(point.ended is not None for point in self.points), total

    def _read_waiting(self) -> None:
        """Points start in order, as a rule. The others take turns, since any may be stopped."""
        in_line = (point for point in self.points if point.is_waiting)
        self._turns = deque(point for point in self._turns if point.is_waiting)
        turns = itertools.islice(self._take_turns(), len(self._turns))
        for points in (in_line, turns):
            unchanged = (point for point in points if not point.read())
            deque(itertools.islice(unchanged, _WAITING_READ), maxlen=0)

    def _take_turns(self) -> Iterator[PointState]:
        while True:
            self._turns.rotate(-1)
            yield self._turns[-1]
