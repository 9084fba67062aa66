"""Finds out whether points or output that a job produced are missing from its run folder."""

from collections.abc import Iterator

from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import Loss, LossKind, losses
from nblaunch.system.disk_errors import explain

_WRITTEN: dict[LossKind, str] = {
    "metrics": "metric points",
    "logs": "lines of the logs",
    "outputs": "displayed outputs",
    "events": "reports of the ranks (notices and errors come from those)",
}


def lost_data(run: RunFolder) -> list[str]:
    found = losses(run)
    slow = [loss.number for loss in found if loss.kind == "pattern"]
    return [*_failed_writes([loss for loss in found if loss.kind != "pattern"]), *_slow(run, slow)]


def _failed_writes(found: list[Loss]) -> Iterator[str]:
    """One message for each cause."""
    for number in sorted({loss.number for loss in found}):
        cause = explain(OSError(number, "")) if number else "The cause is not known."
        if lost := [what for kind, what in _WRITTEN.items() if (kind, number) in found]:
            listed = " and ".join(filter(None, (", ".join(lost[:-1]), lost[-1])))
            yield f"Some {listed} are missing, since the run folder could not be written: {cause}"
        else:
            yield f"The run folder's disk was full, so points and output may be missing: {cause}"


def _slow(run: RunFolder, indexes: list[int]) -> Iterator[str]:
    for index, pattern in enumerate(run.manifest().spec.options.metric if indexes else ()):
        if index in indexes:
            yield (
                f"--metric '{pattern}' took too long, so some lines were not searched for it, and "
                "its points may be missing. The logs are whole. Begin the pattern with fixed text, "
                "and put no repeat inside another: write '[\\w ]+', not '(\\w+ ?)+'."
            )
