"""Views as plain text, for terminals and for notebooks that are read as text."""

from collections.abc import Iterator, Sequence

from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.views import units
from nblaunch.views.columns import NO_JOBS, JobColumn, job_columns, option_columns, result_columns
from nblaunch.views.logs import LogTail
from nblaunch.views.memory import job_memory_lines
from nblaunch.views.snapshot import JobSnapshot

LOG_LINES = 10
_FIRST_COLUMNS = (
    JobColumn("Job", lambda s: s.name),
    JobColumn("Id", lambda s: s.job.id),
    JobColumn("State", lambda s: s.state),
)


def describe(subject: object) -> str:
    """A job, a list of jobs, a comparison, a plan or a panel as text."""
    if isinstance(subject, Job):
        snapshot, pane = JobSnapshot(subject), LogTail(subject)
        pane.refresh(snapshot.shows_launcher_log)
        return "\n".join([job_text(snapshot, pane), *_next_steps(snapshot)])
    if isinstance(subject, Comparison):
        return comparison_text(subject, [JobSnapshot(job) for job in subject.jobs])
    if isinstance(subject, JobList):
        return "\n".join([jobs_text([JobSnapshot(job) for job in subject]), *subject.unreadable])
    return repr(subject)


def job_text(snapshot: JobSnapshot, pane: LogTail | None = None, clock: bool = True) -> str:
    failure = snapshot.status.failure
    lines = [
        f"{snapshot.name}: {snapshot.state} ({snapshot.subtitle()})",
        " · ".join(f"{label} {value}" for label, value in snapshot.figures(clock)),
        (observed := snapshot.observed.describe()) and f"observed {observed}",
        *job_memory_lines(snapshot.job.run),
        snapshot.safe_text(str(failure)) if failure else "",
        *(text if level == "info" else f"{level}: {text}" for level, text in snapshot.messages()),
        *(f"changed {snapshot.safe_text(str(change))}" for change in snapshot.job.changes()),
        *(pane.text(LOG_LINES) if pane else ()),
    ]
    return "\n".join(filter(None, lines))


def _next_steps(snapshot: JobSnapshot) -> Iterator[str]:
    for job in snapshot.job.earlier:
        yield f'An earlier run is still {job.state}: nblaunch.attach("{job.id}").stop() ends it.'
    if snapshot.alive:
        yield f'nblaunch.attach("{snapshot.job.id}") gives the job, with logs(), wait() and stop().'


def jobs_text(snapshots: Sequence[JobSnapshot], clock: bool = True) -> str:
    return _table(job_columns(clock), snapshots) if snapshots else NO_JOBS


def comparison_text(comparison: Comparison, snapshots: Sequence[JobSnapshot]) -> str:
    ranking = comparison.ranking()
    marks = JobColumn("", lambda s: "best" if s.job == ranking.best else "")
    columns = [*option_columns(comparison, snapshots), *result_columns(comparison, ranking), marks]
    parts = _table(columns, snapshots), ranking.note, comparison.code_differences()
    return "\n".join(filter(None, parts)).rstrip()


def _table(columns: Sequence[JobColumn], snapshots: Sequence[JobSnapshot]) -> str:
    """A row for each job: its name, id and state, and then `columns`."""
    texts = []
    for column in [*_FIRST_COLUMNS, *columns]:
        cells = [units.printable(text) for text in (column.title, *map(column.cell, snapshots))]
        width = max(map(len, cells))
        texts.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*texts, strict=True))
