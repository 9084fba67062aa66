"""A sweep at one moment: its best point and a page of its points, for both HTML and text."""

import math
from collections.abc import Iterator

from nblaunch.client.comparison import Ranking
from nblaunch.spec.secrets import Masker
from nblaunch.views import units
from nblaunch.views.columns import JobColumn, option_text, result_columns
from nblaunch.views.snapshot import MAX_MESSAGE_LENGTH, MAX_NAME_LENGTH, JobSnapshot
from nblaunch.views.sweep_points import PointState, SweepPoints

PAGE_SIZE = 20
_GROUPS = {"running": 0, "starting": 0, "succeeded": 1, "queued": 3}  # all others come as 2


class SweepReport:
    def __init__(self, points: SweepPoints, ranking: Ranking) -> None:
        self.points, self.sweep, self.ranking = points, points.sweep, ranking
        self.mask = Masker()
        self.name = self.safe_name(self.sweep.name)
        self.best = next((point for point in points.points if point.job == ranking.best), None)
        self._by_job = {point.job: point for point in points.points}

    def safe_name(self, name: str) -> str:
        return units.clip(self.mask(name), MAX_NAME_LENGTH)

    def point_of(self, snapshot: JobSnapshot) -> PointState:
        return self._by_job[snapshot.job]

    def in_order(self) -> list[PointState]:
        """The sweep's own order, unless that needs several pages: then what matters comes first."""
        points, sign = self.points.points, 1 if self.sweep.mode == "min" else -1

        def place(point: PointState) -> tuple[bool, int, float]:
            score = self.ranking.scores.get(point.job) if point.state == "succeeded" else None
            by_score = math.inf if score is None else sign * score
            return point is not self.best, _GROUPS.get(point.state, 2), by_score

        return points if len(points) <= PAGE_SIZE else sorted(points, key=place)

    def best_figures(self) -> Iterator[tuple[str, str]]:
        """The best point's settings and its value, each with its label."""
        if not (best := self.best):
            return
        for key, value in best.values.items():
            yield self.safe_name(key), self.safe_name(setting_text(key, value))
        value, step = self.ranking.scores[best.job], self.ranking.best_step
        early = "" if best.state == "succeeded" else f" at step {step:,} ({best.state})"
        yield self.safe_name(self.sweep.metric), units.number(value) + early

    @property
    def best_title(self) -> str:
        return "Best so far" if self.points.is_alive else "Best"

    def messages(self) -> Iterator[tuple[str, str]]:
        status, note = self.points.status(), self.ranking.note
        if self.best and self.ranking.step is None and self.points.is_alive:
            note = ""  # that running points are not yet at the last step goes without saying
        found = [
            ("error" if status.state in ("failed", "lost") else "info", status.detail),
            *(("warning", text) for text in status.notes),
            ("info" if self.best else "warning", note),
            ("info", "Reading the points' results…" * self.points.is_reading),
        ]
        for level, text in found:
            if text:
                yield level, units.clip(self.mask(text), MAX_MESSAGE_LENGTH)

    def setting_columns(self) -> list[JobColumn]:
        def column(key: str) -> JobColumn:
            def cell(snapshot: JobSnapshot) -> str:
                return self.safe_name(setting_text(key, self.point_of(snapshot).values.get(key)))

            values = (point.values.get(key) for point in self.points.points)
            numeric = all(isinstance(value, int | float | None) for value in values)
            return JobColumn(self.safe_name(key), cell, numeric)

        return [column(key) for key in self.sweep.settings]

    def result_columns(self) -> list[JobColumn]:
        return result_columns(self.sweep, self.ranking)


def setting_text(key: str, value: object) -> str:
    """A search gives a float all its digits."""
    text = option_text(key, value)
    return units.number(value) if isinstance(value, float) and len(text) > 8 else text
