"""The settings with which a job that does not fit does, each shown to by an estimate of its own."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nblaunch.client.known_estimates import known_or_new
from nblaunch.client.search_by_estimates import largest_by_estimates
from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.options import AUTO, Options
from nblaunch.spec.problems import Fix
from nblaunch.spec.sizes import format_size


@dataclass(frozen=True)
class _EstimatedFix:
    names: tuple[str, ...]
    changes: dict[str, Any]
    estimate: Estimate

    @property
    def fix(self) -> Fix:
        peak = format_size(self.estimate.peak_bytes)
        return Fix(f"Use {', '.join(self.names)} ({peak})", self.changes)


def fixes_that_fit(
    submission: Submission, options: Options, estimate: Estimate, cancel: threading.Event
) -> Iterator[Fix]:
    """Each keeps the global batch. Changes are combined only if none is enough alone."""
    search = _FixSearch(submission, options, estimate, cancel)
    settings, has_fix = [], False
    for name, changes in search.settings():
        candidate = search.with_changes((name,), changes)
        if candidate and candidate.estimate.fits:
            has_fix = True
            yield candidate.fix
        elif candidate and candidate.estimate.peak_bytes < estimate.peak_bytes:
            settings.append(candidate)
    if smaller := search.with_smaller_batch((), {}):
        yield smaller.fix
    if has_fix or smaller or not settings:
        return
    names = tuple(name for each in settings for name in each.names)
    changes = {name: value for each in settings for name, value in each.changes.items()}
    combined = search.with_changes(names, changes)
    if not (combined and combined.estimate.fits):
        combined = search.with_smaller_batch(names, changes)
    if combined:
        yield combined.fix


class _FixSearch:
    def __init__(
        self, submission: Submission, options: Options, estimate: Estimate, cancel: threading.Event
    ) -> None:
        self._submission, self._options, self._cancel = submission, options, cancel
        self._estimate, self._plan = estimate, submission.plan(options)

    def settings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if (self._plan.dp or 1) > 1 and self._estimate.strategy not in ("fsdp", "zero3"):
            yield "FSDP", {"strategy": "fsdp"}
        if self._estimate.precision not in ("bf16", "fp16"):
            yield "bf16", {"precision": "bf16"}

    def with_changes(self, names: tuple[str, ...], changes: dict[str, Any]) -> _EstimatedFix | None:
        """None if the changes bring an error, or would need another kind of device."""
        with self._unless_refused():
            after = known_or_new(self._submission, self._options.updated(changes), self._cancel)
            return (
                _EstimatedFix(names, changes, after)
                if after.device == self._estimate.device
                else None
            )
        return None

    def with_smaller_batch(
        self, names: tuple[str, ...], changes: dict[str, Any]
    ) -> _EstimatedFix | None:
        """None unless one fits, and the program has really accumulated to make up for it."""
        plan, before = self._plan, self._estimate
        size, accum = plan.batch_size or before.batch_size, plan.grad_accum or before.grad_accum
        if not (size and accum and plan.dp) or size == 1:
            return None
        changes = changes | {"grad_accum": None, "global_batch_size": size * accum * plan.dp}
        options = self._options.updated(changes | {"batch_size": AUTO})
        with self._unless_refused():
            smaller, after = largest_by_estimates(self._submission, options, self._cancel)
            if after.fits and _same_samples(before, after):
                name = f"batch size {smaller} with accumulation {size * accum // smaller}"
                return _EstimatedFix((*names, name), changes | {"batch_size": smaller}, after)
        return None

    @contextlib.contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except LaunchError:
            if self._cancel.is_set():
                raise


def _same_samples(one: Estimate, other: Estimate) -> bool:
    """Whether a step has as many samples in both: by what was seen, or else by its FLOPs."""
    if one.batch_size and one.grad_accum and other.batch_size and other.grad_accum:
        return one.batch_size * one.grad_accum == other.batch_size * other.grad_accum
    flops = one.flops_per_step, other.flops_per_step
    return all(flops) and math.isclose(flops[0] or 0, flops[1] or 0, rel_tol=0.1)
