"""Views as plain text, for terminals and for notebooks that are read as text."""

from collections.abc import Iterator, Sequence

from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.listing import JobList
from nblaunch.client.sweeps import Sweep
from nblaunch.spec.problems import count
from nblaunch.spec.secrets import Masker
from nblaunch.views import units
from nblaunch.views.columns import (
    NO_JOBS,
    JobColumn,
    job_columns,
    option_columns,
    result_columns,
    sweep_cells,
)
from nblaunch.views.logs import LogTail
from nblaunch.views.memory import job_memory_lines
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.sweep_points import SweepPoints
from nblaunch.views.sweep_report import PAGE_SIZE, SweepReport

LOG_LINES = 10
_FIRST_COLUMNS = (
    JobColumn("Job", lambda s: s.name),
    JobColumn("Id", lambda s: s.job.id),
    JobColumn("State", lambda s: s.shown_state),
)


def describe(subject: object) -> str:
    """A job, a list of jobs, a sweep, a comparison, a plan or a panel as text."""
    if isinstance(subject, Job):
        snapshot, pane = JobSnapshot(subject), LogTail(subject)
        pane.refresh(snapshot.shows_launcher_log)
        return "\n".join([job_text(snapshot, pane), *_next_steps(snapshot)])
    if isinstance(subject, Sweep):
        points = _read(subject)
        report = SweepReport(points, points.ranking())
        return sweep_text(report, [JobSnapshot(p.job) for p in report.in_order()[:PAGE_SIZE]])
    if isinstance(subject, Comparison):
        return comparison_text(subject, [JobSnapshot(job) for job in subject.jobs])
    if isinstance(subject, JobList):
        rows = [JobSnapshot(r) if isinstance(r, Job) else _read(r) for r in subject.top_level()]
        return "\n".join([jobs_text(rows), *subject.unreadable])
    return repr(subject)


def _read(sweep: Sweep) -> SweepPoints:
    points = SweepPoints(sweep)
    points.refresh()
    return points


def job_text(snapshot: JobSnapshot, pane: LogTail | None = None, clock: bool = True) -> str:
    failure = snapshot.status.failure
    lines = [
        f"{snapshot.name}: {snapshot.shown_state} ({snapshot.subtitle()})",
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


def jobs_text(rows: Sequence[JobSnapshot | SweepPoints], clock: bool = True) -> str:
    columns = [*_FIRST_COLUMNS, *job_columns(clock)]

    def cells(row: JobSnapshot | SweepPoints) -> list[str]:
        if isinstance(row, JobSnapshot):
            return [column.cell(row) for column in columns]
        name = f"{Masker()(row.sweep.name)} (sweep)"
        return [name, row.sweep.id, row.status().state, *sweep_cells(row, clock)]

    return _aligned(columns, [cells(row) for row in rows]) if rows else NO_JOBS


def sweep_text(report: SweepReport, snapshots: Sequence[JobSnapshot]) -> str:
    points, best = report.points, " · ".join(map(" ".join, report.best_figures()))
    marks = JobColumn("", lambda s: "best" if s.job == report.ranking.best else "")
    columns = [*report.setting_columns(), *report.result_columns(), marks]
    left = len(points.points) - len(snapshots)
    lines = [
        f"{report.name}: {points.status().state} ({points.describe()})",
        best and f"{report.best_title}: {best}",
        *(text if level == "info" else f"{level}: {text}" for level, text in report.messages()),
        _table(columns, snapshots) if snapshots else "",
        f"to_frame() also has the other {count(left, 'point')}." if left else "",
    ]
    return "\n".join(filter(None, lines))


def comparison_text(comparison: Comparison, snapshots: Sequence[JobSnapshot]) -> str:
    ranking = comparison.ranking()
    marks = JobColumn("", lambda s: "best" if s.job == ranking.best else "")
    columns = [*option_columns(comparison, snapshots), *result_columns(comparison, ranking), marks]
    parts = _table(columns, snapshots), ranking.note, comparison.code_differences()
    return "\n".join(filter(None, parts)).rstrip()


def _table(columns: Sequence[JobColumn], snapshots: Sequence[JobSnapshot]) -> str:
    """A row for each job: its name, id and state, and then `columns`."""
    columns = [*_FIRST_COLUMNS, *columns]
    return _aligned(columns, [[column.cell(row) for column in columns] for row in snapshots])


def _aligned(columns: Sequence[JobColumn], rows: Sequence[Sequence[str]]) -> str:
    texts = []
    for column, *given in zip(columns, *rows, strict=True):
        cells = [units.printable(text) for text in (column.title, *given)]
        width = max(map(len, cells))
        texts.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*texts, strict=True))
