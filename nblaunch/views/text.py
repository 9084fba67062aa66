"""Views as plain text, for terminals and for notebooks that are read as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nblaunch.client import following
from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.views.logs import LogPane
from nblaunch.views.rows import NO_JOBS, Column, aligned, comparison_columns, job_columns
from nblaunch.views.scene import Scene, settle

LINES = 10


def describe(thing: object) -> str:
    if isinstance(thing, Job):
        scene, pane = Scene.of(thing), LogPane(thing)
        pane.refresh(scene.launcher_matters)
        return "\n".join([job_text(scene, pane), *_next_steps(scene)])
    if isinstance(thing, Comparison):
        return comparison_text(thing, [Scene.of(job) for job in thing.jobs])
    if isinstance(thing, JobList):
        return "\n".join([jobs_text([Scene.of(job) for job in thing]), *thing.unreadable])
    return repr(thing)


def job_text(scene: Scene, pane: LogPane | None = None, clock: bool = True) -> str:
    failure = scene.status.failure
    lines = [
        f"{scene.name}: {scene.status.state} ({scene.circumstances()})",
        " · ".join(f"{label} {value}" for label, value in scene.figures(clock)),
        scene.safe(str(failure)) if failure else "",
        *(text if level == "info" else f"{level}: {text}" for level, text in scene.messages()),
        *(f"changed {scene.safe(str(change))}" for change in scene.plan.changes),
        *(pane.text(LINES) if pane else ()),
    ]
    return "\n".join(filter(None, lines))


def _next_steps(scene: Scene) -> Iterator[str]:
    for job in scene.job.earlier:
        yield f'An earlier run is still {job.state}: nblaunch.attach("{job.id}").stop() ends it.'
    if scene.alive:
        yield f'nblaunch.attach("{scene.job.id}") gives the job, with logs(), wait() and stop().'


def jobs_text(scenes: Sequence[Scene], clock: bool = True) -> str:
    return aligned([*_identity(scenes), *job_columns(scenes, clock)]) if scenes else NO_JOBS


def comparison_text(comparison: Comparison, scenes: Sequence[Scene]) -> str:
    best = comparison.best
    marks = Column("", ["best" if best and s.job.id == best.id else "" for s in scenes])
    table = aligned([*_identity(scenes), *comparison_columns(comparison, scenes), marks])
    return f"{table}\n{comparison.code_differences()}".rstrip()


def _identity(scenes: Sequence[Scene]) -> list[Column]:
    return [
        Column("Job", [scene.name for scene in scenes]),
        Column("Id", [scene.job.id for scene in scenes]),
        Column("State", [scene.status.state for scene in scenes]),
    ]


def stream(job: Job) -> None:
    """Print the job's output as it comes, and then how it ended."""
    following.echo(job)
    settle([job])
    print(job_text(Scene.of(job)))
