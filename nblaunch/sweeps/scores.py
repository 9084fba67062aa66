"""Reads the metric of a sweep's points, for its process."""

import math
import statistics
from typing import Any, cast

from nblaunch.metrics.exact import ExactMetrics
from nblaunch.metrics.names import find_name
from nblaunch.spec.options import nearest
from nblaunch.store.job import StoredJob
from nblaunch.store.records import Summary
from nblaunch.sweeps.pruning import Checks, checks_of, find_behind

_READING_TIME = 0.05  # seconds for one point at one poll


class Scores:
    def __init__(self, metric: str, mode: str) -> None:
        self._metric, self._mode = metric, mode
        self._readers: dict[str, ExactMetrics] = {}  # all of these by the job's id
        self._checks: dict[str, Checks] = {}
        # What a point logs after it was found behind depends on how soon it stops, and is left out.
        self._pruned: dict[str, Checks] = {}
        self._lengths: list[int] = []  # the last step of each point that has succeeded
        self._names: dict[str, None] = {}  # of the other metrics
        self.is_logged = False  # by any point
        self.best: tuple[float, str] | None = None  # of those that have succeeded, with its id

    def read(self, job: StoredJob, ended: bool) -> bool:
        """Returns whether it has read all that the point has written."""
        if job.id not in self._readers:
            self._readers[job.id] = ExactMetrics(job.run, job.spec.options, 0, [self._metric])
        reader = self._readers[job.id]
        reader.advance(ended, _READING_TIME)
        name = find_name(self._metric, reader.names)
        if not reader.is_behind and name and (curve := reader.curve(name)) and len(curve.steps):
            self._checks[job.id] = checks_of(cast(Any, curve.steps), cast(Any, curve.values))
            self.is_logged = True
        return not reader.is_behind

    def why_to_prune(self, job: StoredJob) -> str:
        """Empty if it should go on. The reason is given only once."""
        if job.id in self._pruned or not (own := self._checks.get(job.id)):
            return ""
        others = (each.values for id, each in (self._checks | self._pruned).items() if id != job.id)
        share = self._share_done(own, job.run.summary() or Summary())
        behind = find_behind(own, share, others, self._metric, self._mode)
        if behind:
            self._pruned[job.id] = own.up_to(behind.step)
        return behind.reason if behind else ""

    def finish(self, job: StoredJob) -> tuple[dict[int, float], float | None]:
        """The checks of a point that has ended, and its score if it has succeeded with one."""
        self._readers.pop(job.id, None)
        if not self.is_logged and (summary := job.run.summary()):
            self._names |= dict.fromkeys([*(s.name for s in summary.series), *summary.other_names])
        if job.id not in self._checks:
            return {}, None
        if job.pruned:
            return self._pruned.get(job.id, self._checks[job.id]).values, None
        self._pruned.pop(job.id, None)  # it has ended before it could be stopped
        own = self._checks[job.id]
        if job.state != "succeeded" or not math.isfinite(own.last):
            return self._checks.pop(job.id).values, None
        self._lengths.append(own.last_step)
        sign = 1 if self._mode == "min" else -1
        if not self.best or sign * own.last < sign * self.best[0]:
            self.best = own.last, job.id
        return own.values, own.last

    def hint(self) -> str:
        """For a metric that no point has logged. Empty if they have logged none."""
        if near := nearest(self._metric, self._names):
            return f"Did you mean metric={near!r}?"
        return f"They have {', '.join([*self._names][:8])}." if self._names else ""

    def _share_done(self, own: Checks, summary: Summary) -> float:
        """0 while neither the point nor one that has finished shows how long it will run."""
        if summary.total:
            return max(summary.step or 0, own.last_step) / summary.total
        return own.last_step / (statistics.median(self._lengths) or 1) if self._lengths else 0
