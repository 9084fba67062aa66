"""Several jobs side by side."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from typing import Any

from nblaunch.client.display import Viewable
from nblaunch.client.job import Job
from nblaunch.client.listing import attach
from nblaunch.errors import OptionError

_NO_PART_OF_THE_RUN = ("name", "wait", "output_dir")


class Comparison(Viewable):
    """In a notebook: the jobs' curves overlaid, and only what differs between them."""

    def __init__(self, jobs: Iterable[Job], metric: str = "loss", mode: str = "min") -> None:
        if mode not in ("min", "max"):
            raise OptionError(f"mode is 'min' or 'max', not {mode!r}.")
        self.jobs, self.metric, self.mode = list(jobs), metric, mode

    @property
    def best(self) -> Job | None:
        """The job with the best last value of the metric so far. A failed one is never best."""
        scores = {
            job: series.last
            for job in self.jobs
            for series in job.summary().series
            if series.name == self.metric and math.isfinite(series.last) and job.state != "failed"
        }
        pick = min if self.mode == "min" else max
        return pick(scores, key=scores.__getitem__, default=None)

    def differences(self) -> dict[str, list[Any]]:
        """Each option that is not the same in all jobs, with its value in each."""
        settings = [_settings(job) for job in self.jobs]
        names = dict.fromkeys(name for setting in settings for name in setting)
        rows = {name: [setting.get(name) for setting in settings] for name in names}
        return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}

    def code_differences(self) -> str:
        """A unified diff from the first job's code to each other version."""
        sources = {job: job.manifest.spec.target.source or "" for job in self.jobs}
        same_function = len(set(sources.values())) == 1
        versions: dict[str, Job] = {}
        for job, source in sources.items():
            whole = same_function or job.manifest.spec.target.form != "function"
            versions.setdefault(job.mask(_code(job)) if whole else source, job)
        (base, first), *others = versions.items()
        return "\n".join(
            line
            for code, job in others
            for line in difflib.unified_diff(
                base.splitlines(), code.splitlines(), _title(first), _title(job), lineterm="", n=1
            )
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(job.name for job in self.jobs)}>"


def compare(
    *jobs: Job | str | Iterable[Job | str], metric: str = "loss", mode: str = "min"
) -> Comparison:
    """Overlay the curves of jobs, given as such, by name or in lists, and show what differs."""
    flat = [job for each in jobs for job in ([each] if isinstance(each, Job | str) else each)]
    if not flat:
        raise OptionError("Name the jobs to compare, such as compare(job, 'baseline').")
    return Comparison((attach(j) if isinstance(j, str) else j for j in flat), metric, mode)


def _settings(job: Job) -> dict[str, Any]:
    spec = job.manifest.spec
    settings = job.plan.numbers() if job.plan.dialect else {}
    settings |= {"target": spec.target.entry, "args": " ".join(spec.target.args)}
    for name, value in spec.options.chosen().items():
        if name in ("params", "env"):
            settings |= value
        elif name not in _NO_PART_OF_THE_RUN:
            settings[name] = value
    return settings


def _code(job: Job) -> str:
    """With the definitions from earlier cells that it reached."""
    from nblaunch.shipping.contents import shipped_text

    target = job.manifest.spec.target
    return (
        shipped_text(job.run.code)
        if target.shipped and job.run.code.exists()
        else target.source or ""
    )


def _title(job: Job) -> str:
    return f"{job.name} ({job.id})"
