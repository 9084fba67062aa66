"""Makes estimates that are remembered, and finds or interpolates the one for a plan."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nblaunch.client.estimating import estimate_submission
from nblaunch.client.provenance import code_digest
from nblaunch.client.submission import Submission
from nblaunch.planning.estimate_plan import asks_for_gpus
from nblaunch.spec.arithmetic import BATCH, without
from nblaunch.spec.estimate import Estimate, allowance
from nblaunch.spec.options import JOB, OPTIONS, RATE, Options
from nblaunch.spec.plan import Plan
from nblaunch.store.estimates import ESTIMATES, BatchEstimate, SavedEstimates
from nblaunch.store.job import StoredJob
from nblaunch.system.files import write_record

_MOST = 32  # estimates for one set of options
_FURTHEST = 2  # the factor beyond the estimated batch sizes up to which their line is trusted
# A step needs the same memory whatever these are.
_WITHOUT_EFFECT = {
    *(name for name, option in OPTIONS.items() if option.section in (RATE, JOB)),
    *("share_devices", "master_addr", "master_port"),
} - {"seq_len", "no_hooks"}


@dataclass(frozen=True)
class KnownEstimate:
    estimate: Estimate
    basis: Literal["measured", "interpolated", "extrapolated"] = "measured"
    between: tuple[int, int] | None = None  # the batch sizes of the estimates that it follows from


def settings_key(submission: Submission, options: Options, *more: object) -> str:
    """The same for one target on the same GPUs, unless an option that affects memory differs.

    The batch numbers and the device's memory are no part of it, nor any code but the target's text.
    """
    spec, target = submission.spec, submission.spec.target
    chosen = without(options.chosen(), {*_WITHOUT_EFFECT, *BATCH, "device_memory"})
    gpus = [(gpu.name, gpu.total_bytes) for gpu in submission.gpus()]
    same = spec.folder, target.entry, target.source, target.args, options.launcher_flags
    budget = options.auto_batch_size and [options.device_memory]  # which decides the batch size
    text = json.dumps([same, chosen, gpus or asks_for_gpus(options), budget, more], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def make_estimate(submission: Submission, options: Options, cancel: threading.Event) -> Estimate:
    code = code_digest(submission)
    estimate = estimate_submission(submission, options, cancel)
    remember(submission, options, code, estimate)
    return estimate


def known_estimate(submission: Submission, options: Options) -> Estimate | None:
    return exact_estimate(known_estimates(submission, options) or (), submission.plan(options))


def known_or_new(submission: Submission, options: Options, cancel: threading.Event) -> Estimate:
    return known_estimate(submission, options) or make_estimate(submission, options, cancel)


def remember(submission: Submission, options: Options, code: str, estimate: Estimate) -> None:
    """`code` is the digest from before the estimate began. Estimates of other code are dropped."""
    key, plan = settings_key(submission, options), submission.plan(options)
    saved = ESTIMATES.load(key)
    numbers = {name: getattr(plan, name) for name in BATCH}
    new = BatchEstimate(**numbers, estimate=estimate, has_given_memory=bool(options.device_memory))
    kept = [each for each in saved.estimates if saved.code == code and each.numbers != new.numbers]
    with contextlib.suppress(OSError):  # the caller has its estimate all the same
        ESTIMATES.save(key, SavedEstimates(code=code, estimates=(*kept, new)[-_MOST:]))


def known_estimates(
    submission: Submission, options: Options, digest: Callable[[Submission], str] = code_digest
) -> Sequence[BatchEstimate] | None:
    """Those for these options at any batch size. None if the code has changed since."""
    saved = ESTIMATES.load(settings_key(submission, options))
    if saved.estimates and saved.code != digest(submission):
        return None
    if not (memory := options.device_memory):
        return [each for each in saved.estimates if not each.has_given_memory]
    return [replace(e, estimate=replace(e.estimate, device_memory=memory)) for e in saved.estimates]


def save_for_job(
    submission: Submission, job: StoredJob, digest: Callable[[Submission], str] = code_digest
) -> None:
    """Puts the estimate for the job's settings into its run folder, if there is one."""
    known = known_estimates(submission, job.spec.options, digest)
    if known and (estimate := exact_estimate(known, job.plan)):
        write_record(job.run.estimate_file, estimate)


def exact_estimate(estimates: Sequence[BatchEstimate], plan: Plan) -> Estimate | None:
    numbers = tuple(getattr(plan, name) for name in BATCH)
    return next((each.estimate for each in estimates if each.numbers == numbers), None)


def estimate_at(estimates: Sequence[BatchEstimate], plan: Plan) -> KnownEstimate | None:
    """The estimate for this plan, or else the line through the two with the nearest batch sizes.

    Only those count that accumulate if the plan does, as gradients then lie beside activations.
    """
    if exact := exact_estimate(estimates, plan):
        return KnownEstimate(exact)
    alike = [each for each in estimates if _accumulates(each) == _accumulates(plan)]
    by_size = {each.batch_size: each.estimate for each in alike if each.batch_size}
    if not (size := plan.batch_size) or not (size in by_size or len(by_size) > 1):
        return None
    if not min(by_size) / _FURTHEST <= size <= max(by_size) * _FURTHEST:
        return None
    below = sorted(other for other in by_size if other <= size)
    above = sorted(other for other in by_size if other >= size)
    low, high = (below[-1], above[0]) if below and above else (below[-2:] or above[:2])
    share, first, second = (size - low) / (high - low or 1), by_size[low], by_size[high]
    parts = _on_line(first, second, share)
    estimate = replace(
        second,
        parts=parts,
        allowance_bytes=allowance(second.device, second.world_size, sum(parts.values())),
        flops_per_step=None,
        batch_size=size if second.batch_size == high else None,
        grad_accum=None,
    )
    return KnownEstimate(
        estimate, "interpolated" if 0 <= share <= 1 else "extrapolated", (low, high)
    )


def _on_line(first: Estimate, second: Estimate, share: float) -> dict[str, int]:
    """The parts at this share of the way from one estimate to the other, or beyond either."""
    if 0 <= share <= 1:
        return {k: round(v + share * (second.parts[k] - v)) for k, v in first.parts.items()}
    # The two peaks may be at different moments of a step, so a part's own line may fall below 0.
    nearest = second if share > 1 else first
    peak = round(first.peak_bytes + share * (second.peak_bytes - first.peak_bytes))
    activations = nearest.parts["activations"] + peak - nearest.peak_bytes
    return nearest.parts | {"activations": max(activations, 0)}


def _accumulates(numbers: BatchEstimate | Plan) -> bool | None:
    """None if the program's own accumulation applies, whatever that is."""
    return None if numbers.grad_accum is None else numbers.grad_accum > 1
