"""`sweep()`: one queued job for each point of a grid."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, overload

from nblaunch.client.batch_search import search_if_auto
from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job, launch_job
from nblaunch.client.reruns import code_of, origin_of
from nblaunch.client.submission import submission_of
from nblaunch.errors import OptionError
from nblaunch.sweeps.grid import grid_options


class Sweep(Comparison, Sequence[Job]):
    """The jobs of a sweep, in the grid's order. `best` is the best so far."""

    @overload
    def __getitem__(self, index: int) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> list[Job]: ...
    def __getitem__(self, index: int | slice) -> Job | list[Job]:
        return self.jobs[index]

    def __len__(self) -> int:
        return len(self.jobs)

    def wait(self, timeout: float | None = None) -> Sweep:
        """Return once every job has ended in any way. `timeout` holds for each."""
        for job in self:
            job.wait(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Sweep]:
        for job in self:
            yield from job.__await__()
        return self.wait()

    def stop(self) -> None:
        for job in reversed(self):  # the queued ones first, or they would start
            job.request_stop()
        for job in self:
            job.stop()


def sweep(
    target: Any,
    grid: Mapping[str, Iterable[Any]],
    metric: str = "loss",
    mode: str = "min",
    *,
    args: Sequence[Any] = (),
    **options: Any,
) -> Sweep:
    """Queue one job for each point of `grid`, whose keys are options or names for `--set`."""
    result = Sweep([], metric, mode)
    submission = submission_of(target, args, options)
    base = submission.spec.options
    if base.panel or base.dry_run:
        raise OptionError("A sweep has no panel or dry run. Use nblaunch.plan() on one point.")
    if base.estimate or "estimate" in grid:
        raise OptionError("A sweep has no estimate. Use nblaunch.estimate() on one point.")
    points = grid_options(grid, submission.spec, submission.plan)
    for point in points:  # all of them, before any starts
        if (errors := submission.plan(point).errors) and not point.no_check:
            raise OptionError(f"{point.name}: {errors[0].message}")
    submission.lineage = ""  # its jobs are meant to live side by side
    # First, or the trials of one point would queue behind the jobs of the others.
    searches = [search_if_auto(submission, point) for point in points]
    for point, search in zip(points, searches, strict=True):
        result.jobs.append(launch_job(submission, point, takes_cores=True, search=search))
        if len(result.jobs) == 1:  # the others get the code and the files that this one has
            submission.ship = code_of(first := result.jobs[0])
            if not first.manifest.plan.provisional and len({each.cwd for each in points}) == 1:
                submission.origin = origin_of(first, first.spec, exact=True)
    try:
        return result.wait() if base.wait else result
    except KeyboardInterrupt:
        result.stop()
        raise
