"""Several jobs side by side."""

from __future__ import annotations

import bisect
import math
import threading
from collections.abc import Iterable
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

_NO_PART_OF_THE_RUN = ("name", "wait", "output_dir")
_READING = threading.Lock()  # a view ranks the jobs too, in a thread of its own


class _Default(str):
    """A default argument that can be told from the same value when it is given."""


_LOSS, _MIN = _Default("loss"), _Default("min")


class Ranking(NamedTuple):
    best: Job | None
    scores: dict[Job, float]
    step: int | None = None  # that of the scores, if they are not the last values
    note: str = ""  # why no job is best, or at which steps the jobs are compared


class Comparison(Viewable):
    """In a notebook: the jobs' curves overlaid, and only what differs between them."""

    def __init__(self, jobs: Iterable[Job], metric: str = "loss", mode: str = "min") -> None:
        if mode not in ("min", "max"):
            raise OptionError(f"mode is 'min' or 'max', not {mode!r}.")
        self.jobs, self.metric, self.mode = list(jobs), metric, mode
        self._exact: dict[Job, ExactMetrics] = {}

    @property
    def best(self) -> Job | None:
        """The job with the best last value of the metric so far. A failed one is never best.

        Until one has succeeded, they are compared at the last step that all have reached.
        It is None if the jobs were to differ in an option that has had no effect.
        """
        return self.ranking().best

    def ranking(self) -> Ranking:
        if names := " and ".join(self.without_effect()):
            note = f"No job is best, since {names} had no effect. A job's own view says why."
            return Ranking(None, {}, note=note)
        found = {job: series for job in self.jobs if (series := self._series(job))}
        if not found:
            return Ranking(None, {}, note=self._unknown_metric())
        found = {j: s for j, s in found.items() if j.state != "failed" and math.isfinite(s.last)}
        ends = {job: series.steps[-1] for job, series in found.items()}
        finished = [end for job, end in ends.items() if job.state == "succeeded"]
        scores, step, note = {job: series.last for job, series in found.items()}, None, ""
        if not finished and len(set(ends.values())) > 1:
            step = min(ends.values())
            scores = {job: self._value_at(job, series, step) for job, series in found.items()}
            note = f"The jobs are compared at step {step:,}, the last that all have reached."
        elif short := sum(end < min(finished, default=end) for end in ends.values()):
            note = f"The last values are not of the same step: {count(short, 'job')} ran for "
            note += "fewer steps than those that have finished."
        pick = min if self.mode == "min" else max
        ranked = (job for job, score in scores.items() if math.isfinite(score))
        return Ranking(pick(ranked, key=scores.__getitem__, default=None), scores, step, note)

    def without_effect(self) -> list[str]:
        """The options that differ between the jobs, but that some job has not taken."""
        missed = {notice.option for job in self.jobs for notice in job.notices if notice.option}
        names = sorted(option.removeprefix("params.") for option in missed)
        differences = self.differences() if names else {}
        return [name for name in names if name in differences]

    def differences(self) -> dict[str, list[Any]]:
        """Each option that is not the same in all jobs, with its value in each."""
        settings = [_settings(job) for job in self.jobs]
        names = dict.fromkeys(name for setting in settings for name in setting)
        rows = {name: [setting.get(name) for setting in settings] for name in names}
        return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}

    def code_differences(self) -> str:
        """A unified diff from the first job to the others: code, arguments, files and packages."""
        return code_diff(self.jobs)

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

    def _value_at(self, job: Job, series: Series, step: int) -> float:
        """The latest value up to this step."""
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

    def _unknown_metric(self) -> str:
        summaries = [job.summary() for job in self.jobs]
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
