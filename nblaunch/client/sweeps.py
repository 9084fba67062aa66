"""`sweep()`: one queued job for each point of a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

from nblaunch.client.comparison import Comparison
from nblaunch.client.job import Job
from nblaunch.client.launching import draft_of
from nblaunch.client.reruns import changed, code_of
from nblaunch.errors import OptionError
from nblaunch.spec.options import OPTIONS, Options, lookup, nearest

MOST_POINTS = 256  # each waiting job is a process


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
    """Queue one job for each point of `grid`, whose keys are options or names in `params=`."""
    result = Sweep([], metric, mode)
    draft = draft_of(target, args, options)
    base = draft.spec.options
    if base.panel or base.dry_run:
        raise OptionError("A sweep has no panel or dry run. Use nblaunch.plan() on one point.")
    points = [_options_at(point, base, draft.spec.target.entry) for point in _points(grid, base)]
    for point in points:  # all of them, before any starts
        if (errors := draft.plan(point).errors) and not point.no_check:
            raise OptionError(f"{point.name}: {errors[0].message}")
    draft.lineage = ""  # its jobs are meant to live side by side
    for point in points:
        result.jobs.append(draft.launch(point, takes_cores=True))
        draft.ship = code_of(result.jobs[0])
    if base.wait:
        _wait_for(result)
    return result


def _wait_for(jobs: Sweep) -> None:
    try:
        jobs.wait()
    except KeyboardInterrupt:
        jobs.stop()
        raise


def _points(grid: Mapping[str, Iterable[Any]], base: Options) -> list[dict[str, Any]]:
    axes = {}
    for key, values in grid.items():
        if key not in base.params and not lookup(key, OPTIONS.values()):
            near = nearest(key, [*OPTIONS, *base.params])
            raise OptionError(
                f"The grid's key {key!r} is neither an option nor declared in params=. "
                + (f"Did you mean {near!r}?" if near else f"Add params={{{key!r}: ...}}.")
            )
        axes[key] = (
            [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
        )
        if not axes[key]:
            raise OptionError(f"The grid's {key!r} needs a list of values, not {values!r}.")
    size = math.prod(map(len, axes.values())) if axes else 0
    if not 0 < size <= MOST_POINTS:
        raise OptionError(f"The grid has {size} points. A sweep takes 1 to {MOST_POINTS}.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _options_at(point: dict[str, Any], base: Options, entry: str) -> Options:
    params = {key: value for key, value in point.items() if key in base.params}
    chosen = changed(base, {**{k: point[k] for k in point if k not in params}, "params": params})
    title = " ".join(f"{key}={value}" for key, value in point.items())
    folder = base.output_dir and f"{base.output_dir}/{title.replace('/', '-').replace(' ', '_')}"
    name = f"{base.name or entry.rpartition('/')[2]} {title}"
    return replace(chosen, name=name, wait=False, output_dir=point.get("output_dir", folder))
