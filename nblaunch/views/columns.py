"""The columns of a table of jobs, which serve both HTML and plain text."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nblaunch.client.comparison import Comparison, Ranking
from nblaunch.metrics.names import find_name
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.problems import count
from nblaunch.spec.values import write_literal
from nblaunch.views import units
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.sweep_points import SweepPoints

NO_JOBS = "No job was launched from this folder. nblaunch.jobs(all=True) lists every folder's."


@dataclass(frozen=True)
class JobColumn:
    title: str
    cell: Callable[[JobSnapshot], str]
    numeric: bool = False


_AGE = JobColumn("Age", lambda s: units.age(time.time() - s.job.manifest.created), True)
_LAUNCHED = JobColumn("Launched", lambda s: units.date(s.job.manifest.created))
_RANKS = JobColumn("Ranks", lambda s: f"{s.plan.world_size or ''}", True)
_STEP = JobColumn("Step", lambda s: s.progress, True)


def job_columns(clock: bool) -> list[JobColumn]:
    """The columns after each job's name and state. Without `clock`, a date replaces the age."""
    return [_AGE if clock else _LAUNCHED, _RANKS, _STEP, _metric_column("loss")]


def sweep_cells(points: SweepPoints, clock: bool) -> list[str]:
    """What a sweep has in `job_columns`."""
    created, (ended, total) = points.sweep.manifest.created, points.progress()
    when = units.age(time.time() - created) if clock else units.date(created)
    return [when, "", f"{ended:,} / {count(total, 'point')}", ""]


def option_columns(comparison: Comparison, snapshots: Sequence[JobSnapshot]) -> list[JobColumn]:
    """The options and arguments that differ."""

    def option_column(name: str, values: list[object]) -> JobColumn:
        value_of = dict(zip(snapshots, values, strict=True))
        numeric = all(isinstance(value, int | float | None) for value in values)
        title = snapshots[0].safe_name(name)
        return JobColumn(title, lambda s: s.safe_name(option_text(name, value_of[s])), numeric)

    return [option_column(name, values) for name, values in comparison.differences().items()]


def result_columns(comparison: Comparison, ranking: Ranking) -> list[JobColumn]:
    """Each job's progress, and the value by which it is ranked."""

    def score(snapshot: JobSnapshot) -> str:
        if snapshot.job in ranking.scores:
            return units.number(ranking.scores[snapshot.job])
        name = find_name(metric, [series.name for series in snapshot.summary.series])
        return snapshot.last_value(name) if name and step is None else ""

    metric, step = comparison.metric, ranking.step
    title = f"Last {metric}" if step is None else f"{metric} at step {step:,}"
    return [_STEP, JobColumn(title, score, True)]


def _metric_column(metric: str) -> JobColumn:
    return JobColumn(f"Last {metric}", lambda s: s.last_value(metric), True)


def option_text(name: str, value: object) -> str:
    """A value as it would be typed on the launch line."""
    if value is None:
        return "–"
    with contextlib.suppress(KeyError, TypeError):  # an argument may have an option's name
        return OPTIONS[name].kind.write(value)
    return write_literal(value)
