"""Puts the curves of the jobs that a job resumed from before its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nblaunch.client.job import Join
from nblaunch.metrics.curves import MAX_POINTS, thin
from nblaunch.metrics.history import Points, joined_points
from nblaunch.metrics.names import find_name
from nblaunch.spec.problems import count
from nblaunch.store.records import Mark, Series, Summary


class EarlierCurves:
    """It joins the jobs' summaries, and does so again only when one has changed."""

    def __init__(self) -> None:
        self._inputs: object = None
        self._joined = Summary()

    def before(self, own: Summary, joins: Sequence[Join]) -> Summary:
        """The progress stays the job's own."""
        earlier = [(join.writer.summary(), join.steps) for join in joins if join.writer]
        if not earlier:
            return own
        if (own, earlier) != self._inputs:
            points = joined_points(_points(own), [(_points(s), steps) for s, steps in earlier])
            summaries = [own, *(summary for summary, _ in earlier)]
            series = tuple(_series(name, points, summaries) for name in points)
            marks = sorted([*_marks(joins, series), *own.marks], key=lambda mark: mark.step)
            self._inputs = own, earlier
            self._joined = replace(own, series=series, marks=tuple(marks))
        return self._joined


def describe_joins(joins: Sequence[Join]) -> str:
    """Which jobs the curves come from, and why they begin late, if they do."""
    writers = [join.writer.id for join in joins if join.writer]
    text = ""
    if writers:
        more = f" and {count(len(writers) - 1, 'earlier job')}" if writers[1:] else ""
        text = f"Resumed from step {joins[0].steps.end:,}. The curves include job {writers[0]}"
        text += f"{more}. "
    if joins and (first := joins[-1]).why_not:
        text += f"{'They' if writers else 'The curves'} start at the checkpoint of step "
        text += f"{first.steps.end:,}: {first.why_not}."
    return text.strip()


def _points(summary: Summary) -> Points:
    return {s.name: dict(zip(s.steps, s.values, strict=True)) for s in summary.series}


def _series(name: str, points: Points, summaries: Sequence[Summary]) -> Series:
    by_name = ({series.name: series for series in summary.series} for summary in summaries)
    parts = [each.get(find_name(name, each) or name) for each in by_name]
    kept = thin(points[name], MAX_POINTS)
    return Series(
        name=name,
        steps=list(kept),
        values=list(kept.values()),
        last=own.last if (own := parts[0]) and own.name == name else kept[max(kept)],
        first_bad_step=next((s for s, value in kept.items() if not math.isfinite(value)), None),
        thinned=len(kept) < len(points[name]) or any(part.thinned for part in parts if part),
    )


def _marks(joins: Sequence[Join], series: Sequence[Series]) -> Iterator[Mark]:
    for _, writer, steps, _ in joins:
        if writer:
            in_steps = series and steps.end < steps.done <= series[0].steps[-1] + 1
            end = steps.done if in_steps else steps.end
            yield Mark(end, "resumed")
            yield from (mark for mark in writer.summary().marks if mark.step < end)
