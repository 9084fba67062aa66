"""The one message that `notify=` sends at a sweep's end."""

from collections.abc import Callable, Mapping, Sequence

from nblaunch.backends.notifying import level_of, send_message
from nblaunch.diagnosis.notices import find_notices
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.spec.problems import count
from nblaunch.store.job import StoredJob
from nblaunch.store.records import Status
from nblaunch.store.sweep import StoredSweep

_MAX_DETAIL = 1200  # chat services cut a message at about 2,000 characters


def notify_sweep_end(
    urls: Sequence[str],
    sweep: StoredSweep,
    status: Status,
    ends: Mapping[str, int],
    best: tuple[float, str] | None,
    mask: Callable[[str], str],
) -> None:
    """`ends` counts the points by their states, and `best` is a score with its job's id."""
    manifest, state = sweep.manifest, status.state
    counts = ", ".join(f"{number:,} {end}" for end, number in ends.items())
    lines = [
        _best_line(sweep, *best) if best else "",
        mask(status.detail)[:_MAX_DETAIL],
        *status.notes,
        f"Of {count(manifest.planned, 'point')}: {counts or 'none has ended'}.",
        f"Sweep {manifest.id}, launched on {manifest.host}.",
    ]
    title = f"Sweep {manifest.name} {'was stopped' if state == 'stopped' else state}"
    body = mask("\n".join(filter(None, lines)))
    send_message(urls, title, body, level=level_of(state), run=sweep.folder)


def _best_line(sweep: StoredSweep, score: float, job_id: str) -> str:
    if not (job := next(StoredJob.open_all([sweep.folder.run_of(job_id)]), None)):
        return "The best point has been deleted."
    reports, plan = TrainingReports(job.run, job.ranks()), job.manifest.plan
    notices = find_notices(reports, job.spec.options, plan, job.ranks(), True)
    missed = {notice.option.removeprefix("params.") for notice in notices if notice.option}
    if names := " and ".join(sorted(missed.intersection(sweep.manifest.keys))):
        return f"No point is best, since {names} had no effect."
    return f"Best: {job.name}, with {sweep.manifest.metric} {score:.6g} (job {job.id})."
