"""Several jobs side by side."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nblaunch.client.code_diff import code_diff
from nblaunch.client.job import Job
from nblaunch.client.lookup import jobs_named
from nblaunch.client.viewer import Viewable
from nblaunch.errors import OptionError
from nblaunch.metrics.names import find_name
from nblaunch.spec.options import nearest
from nblaunch.spec.problems import count
from nblaunch.spec.values import parse_literal
from nblaunch.store.records import Series

if TYPE_CHECKING:
    from nblaunch.metrics.exact import ExactCurve, ExactMetrics

_NO_PART_OF_THE_RUN = ("name", "wait", "output_dir", "notify")
_KEPT_CURVES = 50  # of so many ended jobs. Of the others, only the result is kept
_READING = threading.Lock()  # a view ranks the jobs too, in a thread of its own


class _Default(str):
    """A default argument that can be told from the same value when it is given."""


_LOSS, _MIN = _Default("loss"), _Default("min")


class JobResult(NamedTuple):
    state: str  # as it is shown
    step: int | None = None  # of the metric's last value, if there is one
    value: float = math.nan
    missed: frozenset[str] = frozenset()  # the options that it has not taken


class Ranking(NamedTuple):
    best: Job | None
    scores: dict[Job, float]
    step: int | None = None  # that of the scores, if they are not the last values
    note: str = ""  # why no job is best, or at which steps the jobs are compared
    best_step: int = 0  # that of the best job's score


class Comparison(Viewable):
    """In a notebook: the jobs' curves overlaid, and only what differs between them."""

    def __init__(self, jobs: Iterable[Job], metric: str = "loss", mode: str = "min") -> None:
        if mode not in ("min", "max"):
            raise OptionError(f"mode is 'min' or 'max', not {mode!r}.")
        self.jobs, self.metric, self.mode = list(jobs), metric, mode
        self._exact: dict[Job, ExactMetrics] = {}
        self._results: dict[tuple[Job, str], JobResult] = {}  # the final ones, by job and metric
        self._settings: dict[Job, dict[str, Any]] = {}  # those that cannot change

    @property
    def best(self) -> Job | None:
        """The job with the best last value of the metric so far. It is never failed or pruned.

        Until one has succeeded, they are compared at the last step that all have reached.
        It is None if the jobs were to differ in an option that has had no effect.
        """
        return self.ranking().best

    def ranking(self, among: Sequence[Job] | None = None) -> Ranking:
        """`among` may leave out the jobs that are known not to have started."""
        results = {job: self.result(job) for job in (self.jobs if among is None else among)}
        if names := " and ".join(self._without_effect(results)):
            note = f"No job is best, since {names} had no effect. A job's own view says why."
            return Ranking(None, {}, note=note)
        if all(result.step is None for result in results.values()):
            return Ranking(None, {}, note=self._unknown_metric(list(results)))
        found = {job: r for job, r in results.items() if r.state not in ("failed", "pruned")}
        scores = {job: r.value for job, r in found.items() if math.isfinite(r.value)}
        ends = {job: found[job].step or 0 for job in scores}
        finished = [end for job, end in ends.items() if found[job].state == "succeeded"]
        step, note, shortest = None, "", min(finished, default=0)
        if not finished and len(set(ends.values())) > 1:
            step = min(ends.values())
            scores = {job: self._value_at(job, step) for job in scores}
            note = f"The jobs are compared at step {step:,}, the last that all have reached."
        elif finished and (short := sum(end < shortest for end in ends.values())):
            note = f"The last values are not of the same step: {count(short, 'job')} ran for "
            note += "fewer steps than those that have finished."
        pick = min if self.mode == "min" else max
        ranked = (job for job, score in scores.items() if math.isfinite(score))
        best = pick(ranked, key=scores.__getitem__, default=None)
        return Ranking(best, scores, step, note, ends[best] if best and step is None else step or 0)

    def result(self, job: Job) -> JobResult:
        """It is read only once for a job that has ended."""
        if known := self._results.get((job, self.metric)):
            return known
        if (status := job.status()).state == "queued" and not status.started:
            return JobResult("queued")
        is_final, state, series = job.settled, job.shown_state, self._series(job)
        missed = frozenset(n.option.removeprefix("params.") for n in job.notices if n.option)
        step, value = (series.steps[-1], series.last) if series else (None, math.nan)
        result = JobResult(state, step, value, missed)
        if is_final and state != "lost":
            self._results[job, self.metric] = result
            if len(self._results) > _KEPT_CURVES:
                job.forget_summary()
                self._exact.pop(job, None)
        return result

    def without_effect(self) -> list[str]:
        """The options that differ between the jobs, but that some job has not taken."""
        return self._without_effect({job: self.result(job) for job in self.jobs})

    def _without_effect(self, results: Mapping[Job, JobResult]) -> list[str]:
        names = sorted({name for result in results.values() for name in result.missed})
        differences = self.differences() if names else {}
        return [name for name in names if name in differences]

    def differences(self) -> dict[str, list[Any]]:
        """Each option that is not the same in all jobs, with its value in each."""
        settings = [self._settings_of(job) for job in self.jobs]
        names = dict.fromkeys(name for setting in settings for name in setting)
        rows = {name: [setting.get(name) for setting in settings] for name in names}
        return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}

    def code_differences(self) -> str:
        """A unified diff from the first job to the others: code, arguments, files and packages."""
        return code_diff(self.jobs)

    def _settings_of(self, job: Job) -> dict[str, Any]:
        if job.manifest.plan.provisional and (job, self.metric) not in self._results:
            return _settings(job)  # a script's launcher call may still change its plan
        if job not in self._settings:
            self._settings[job] = _settings(job)
        return self._settings[job]

    def _series(self, job: Job) -> Series | None:
        """The summary's, unless that lacks the metric or the last of the job's output."""
        ended, summary = job.ended, job.summary()
        charted = {series.name: series for series in summary.series}
        name = find_name(self.metric, charted)
        if (name or not summary.more_names) and (summary.complete or not ended):
            return charted[name] if name else None
        if not (curve := self._exact_curve(job)):
            return None
        step, last = int(curve.steps[-1]), float(curve.values[-1])
        return Series(name=self.metric, steps=[step], values=[last], last=last)

    def _value_at(self, job: Job, step: int) -> float:
        """The latest value up to this step."""
        if not (series := self._series(job)):
            return math.nan
        points = self._exact_curve(job) if series.thinned and step not in series.steps else series
        index = bisect.bisect_right(points.steps, step) if points else 0
        return float(points.values[index - 1]) if points and index else math.nan

    def _exact_curve(self, job: Job) -> ExactCurve | None:
        with _READING:
            if job not in self._exact or not self._exact[job].has([self.metric]):
                self._exact[job] = job.exact_metrics([self.metric])
            exact = self._exact[job]
            exact.advance(job.ended)
            name = find_name(self.metric, exact.names)
            return exact.curve(name) if name else None

    def _unknown_metric(self, jobs: Sequence[Job]) -> str:
        summaries = [job.summary() for job in jobs[:_KEPT_CURVES]]
        names = dict.fromkeys(series.name for summary in summaries for series in summary.series)
        names |= dict.fromkeys(name for summary in summaries for name in summary.other_names)
        if not names:
            return ""
        near = nearest(self.metric, names)
        hint = f"Did you mean {near}?" if near else f"They have {', '.join([*names][:8])}."
        so_far = "" if all(job.ended for job in self.jobs) else " so far"
        return f"No job has the metric {self.metric}{so_far}. {hint}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(job.name for job in self.jobs)}>"


def compare(
    *jobs: Job | str | Iterable[Job | str], metric: str = _LOSS, mode: str = _MIN
) -> Comparison:
    """Overlay the curves of jobs, given as such, by name or in lists, and show what differs.

    A sweep among them keeps its own `metric` and `mode`, unless `metric` is another one.
    """
    sweep = next((each for each in jobs if isinstance(each, Comparison)), None)
    if sweep is not None and (metric is _LOSS or metric == sweep.metric):
        metric, mode = sweep.metric, sweep.mode if mode is _MIN else mode
    flat = [job for each in jobs for job in ([each] if isinstance(each, Job | str) else each)]
    if not flat:
        raise OptionError("Name the jobs to compare, such as compare(job, 'baseline').")
    found = (job for j in flat for job in (jobs_named(j) if isinstance(j, str) else [j]))
    return Comparison(found, str(metric), str(mode))


def _settings(job: Job) -> dict[str, Any]:
    spec = job.manifest.spec
    settings = job.plan.numbers() if job.plan.dialect else {}
    settings |= {"target": spec.target.entry, "args": " ".join(spec.target.args)}
    for name, text in spec.target.arguments.items():  # an option with the same name replaces it
        settings[name] = parse_literal(text)
    for name, value in spec.options.chosen().items():
        if name in ("params", "env"):
            settings |= value
        elif name not in _NO_PART_OF_THE_RUN:
            settings[name] = value
    return settings
