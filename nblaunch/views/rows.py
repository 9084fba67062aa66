"""Several jobs as rows of text, for both HTML tables and terminals."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from nblaunch.client.comparison import Comparison
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.values import write_literal
from nblaunch.views import units
from nblaunch.views.scene import Scene

NO_JOBS = "No job was launched from this folder. nblaunch.jobs(all=True) lists every folder's."


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    numeric: bool = False


def job_columns(scenes: Sequence[Scene], clock: bool = True) -> list[Column]:
    """What follows each job's name and state. Without `clock`, nothing in it goes stale."""
    created = [scene.job.manifest.created for scene in scenes]
    if clock:
        when = Column("Age", [units.age(time.time() - moment) for moment in created], True)
    else:
        when = Column("Launched", [units.date(moment) for moment in created])
    ranks = Column("Ranks", [f"{scene.plan.world_size or ''}" for scene in scenes], True)
    return [when, ranks, *_outcome(scenes, "loss")]


def comparison_columns(comparison: Comparison, scenes: Sequence[Scene]) -> list[Column]:
    """The options that differ, and how each job did."""
    options = [
        Column(
            scenes[0].label(name),
            [scene.label(_write(name, value)) for scene, value in zip(scenes, values, strict=True)],
            numeric=all(isinstance(value, int | float | None) for value in values),
        )
        for name, values in comparison.differences().items()
    ]
    return [*options, *_outcome(scenes, comparison.metric)]


def _outcome(scenes: Sequence[Scene], metric: str) -> list[Column]:
    return [
        Column("Step", [scene.progress for scene in scenes], True),
        Column(f"Last {metric}", [scene.last(metric) for scene in scenes], True),
    ]


def _write(name: str, value: object) -> str:
    if value is None:
        return "–"
    return OPTIONS[name].kind.write(value) if name in OPTIONS else write_literal(value)


def aligned(columns: Sequence[Column]) -> str:
    texts = []
    for column in columns:
        cells = ["".join(filter(str.isprintable, cell)) for cell in (column.title, *column.cells)]
        width = max(map(len, cells))
        texts.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*texts, strict=True))
