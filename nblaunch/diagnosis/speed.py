"""A job's throughput, from the step times of its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.diagnosis.peak_flops import peak_flops
from nblaunch.spec.estimate import Estimate
from nblaunch.store.timing import RankTiming
from nblaunch.system.files import read_record

_SETTINGS = ("batch_size", "grad_accum", "world_size")  # on which the FLOPs of a step depend


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """Each value is None if it is not known."""

    samples: float | None = None  # a second, on all ranks together
    tokens: float | None = None
    flops: float | None = None  # a second, on one rank
    utilisation: float | None = None  # those FLOPs, as a share of the card's peak


def throughput(training: TrainingReports) -> Throughput:
    timings = training.timings
    seconds = {rank: timing.mean.step for rank, timing in timings.items() if timing.mean}
    if not seconds or len(seconds) < len(training.observations) or not all(seconds.values()):
        return Throughput()

    def in_all(name: str) -> float | None:
        counts = ((getattr(timings[rank], name), step) for rank, step in seconds.items())
        return _over_replicas([number and number / step for number, step in counts], training)

    per_step = _flops_per_step(training)
    flops = per_step and per_step / fmean(seconds.values())
    return Throughput(
        samples=in_all("samples"),
        tokens=in_all("tokens"),
        flops=flops,
        utilisation=_utilisation(flops, timings),
    )


def _over_replicas(by_rank: Sequence[float | None], training: TrainingReports) -> float | None:
    """Ranks that split a model share their batches. Accelerate may load all batches on rank 0."""
    known, dp = [rate for rate in by_rank if rate], training.dp
    if not known or not dp:
        return None
    if all(seen.world_size == dp for seen in training.observations):
        return sum(known) if len(known) == len(by_rank) or not any(by_rank[1:]) else None
    return dp * fmean(known) if len(known) == len(by_rank) else None


def _flops_per_step(training: TrainingReports) -> int | None:
    """The estimate's, unless the ranks were seen to run something else."""
    if not (estimate := read_record(training.run.estimate_file, Estimate)):
        return None
    observed = training.observed()
    pairs = ({getattr(estimate, name), getattr(observed, name)} - {None} for name in _SETTINGS)
    return estimate.flops_per_step if all(len(pair) < 2 for pair in pairs) else None


def _utilisation(flops: float | None, timings: Mapping[int, RankTiming]) -> float | None:
    """Above the peak, the estimate cannot be of what runs."""
    peaks = {peak_flops(timing.card) for timing in timings.values()}
    peak = peaks.pop() if len(peaks) == 1 else None
    return flops / peak if flops and peak and flops <= peak else None
