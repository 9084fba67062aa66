"""The verdicts on a slow job, from real ranks and from made-up step times."""

import random
from dataclasses import replace

import pytest

from nblaunch.compat.versions import FSDP2_ON_CPU
from nblaunch.diagnosis.bottlenecks import input_bound, slow_rank
from nblaunch.integrations.step_statistics import summarize
from nblaunch.integrations.timeline import MeasuredStep
from nblaunch.store.timing import StepTime, read_timings
from tests.cells import run_cell
from tests.speed import loop
from tests.support import needs

SHARD = "__import__('importlib').import_module('torch.distributed.fsdp').fully_shard"
SYNCS = "time.sleep(0.1 * (rank == 0)); dist.all_reduce(loss.detach())"


@pytest.mark.parametrize(
    ("parts", "verdict", "cause"),
    [
        ({"data": "0.1 * rank"}, "Rank 1", "for data"),
        ({"data": "0.6 * rank", "workers": 2}, "Rank 1", "for data"),
        ({"forward": "0.1 * rank"}, "Rank 1", "for its own work"),
        ({"backward": "0.1 * (rank == 0)"}, "Rank 0", "for its own work"),
        ({"optimizer": "0.1 * rank", "layer": "nn.BatchNorm1d(8)"}, "Rank 1", "for its own work"),
        ({"each_step": SYNCS}, "Rank 0", "for its own work"),
        pytest.param(
            {"forward": "0.1 * rank", "wrap": SHARD},
            "Rank 1",
            "for its own work",
            marks=needs(FSDP2_ON_CPU),
        ),
    ],
)
def test_the_slow_rank_is_blamed_wherever_the_others_wait_for_it(parts, verdict, cause):
    (notice,) = run_cell(loop(**parts)).notices
    assert notice.kind == "slow-rank"
    assert notice.message.startswith(f"{verdict} holds up the others") and cause in notice.message


@pytest.mark.parametrize(("nproc", "workers"), [(2, 0), (1, 4)])
def test_a_job_whose_loaders_are_all_slow_is_bound_by_input(nproc, workers):
    """With workers, three steps in four have their batch at once, and so has the median one."""
    parts = {"data": 0.1 * (workers or 1), "workers": workers, "batches": 24}
    job = run_cell(loop(**parts), nproc=nproc)
    (notice,) = job.notices
    assert {timing.samples for timing in read_timings(job.run).values()} == {4}
    assert notice.kind == "input-bound" and "num_workers" in notice.message


def test_workers_that_keep_up_and_one_checkpoint_are_no_cause_for_a_notice():
    saves = "time.sleep(rank == 0 and index == 5)"
    assert run_cell(loop(data=0.03, workers=1, forward=0.05, each_step=saves)).notices == []


def ranks(*work, data=(), steps=40, preempted=()):
    """DDP ranks. Each of `work` and `data` is one rank's seconds, or a function of the step."""

    def seconds(values, rank, step):
        value = values[rank] if values else 0
        return value(step) if callable(value) else value

    measured = [[] for _ in work]
    for step in range(steps):
        parts = [[seconds(v, r, step) for v in (work, data, preempted)] for r in range(len(work))]
        total = max(map(sum, parts)) + 0.002
        for own, (works, waits, lost) in zip(measured, parts, strict=True):
            waiting = total - works - waits - lost
            time = StepTime(step=total, data=waits, communication=waiting, preempted=lost)
            own.append(MeasuredStep(time, None, None, is_regular=True))
    return dict(enumerate(map(summarize, measured)))


def test_the_sentences_have_the_numbers():
    assert slow_rank(ranks(*[0.1] * 7, 0.3)).startswith(
        "Rank 7 holds up the others: it needs 300 ms for its own work in a step of 302 ms, where "
        "the others need 100 ms."
    )
    assert slow_rank(ranks(*[0.1] * 4, data=[0.001, 1.5, 1.5, 0.001])).startswith(
        "Ranks 1-2 hold up the others: each needs 1.5 s for data in a step of 1.6 s, where the "
        "others need 1 ms."
    )
    assert "waits 300 ms for data in a step of 402 ms (75%)" in input_bound(ranks(0.1, data=[0.3]))


def test_one_slow_loader_does_not_make_the_job_bound_by_input():
    assert input_bound(ranks(0.1, 0.1, data=[0.001, 0.5])) == ""


@pytest.mark.parametrize(
    "timings",
    [
        ranks(0.001, 0.004, data=[0.002, 0.003]),  # a tiny job
        ranks(0.1, 0.5, data=[0.4, 0.4], steps=4),  # too few steps
        ranks(0.1, 0.11, data=[0.01, 0.02]),
        ranks(0.1, 0.1, preempted=[0, 0.3]),  # a busy machine
        ranks(0.1, lambda step: 0.3 if step < 15 else 0.1),  # it is over
        ranks(0.1, 0.1, data=[lambda step: 30 * (step == 7)] * 2),  # one stall of the disk
    ],
)
def test_there_is_no_verdict_on(timings):
    assert slow_rank(timings) == input_bound(timings) == ""


def test_a_trivial_loader_that_only_waits_for_a_busy_cpu_is_no_cause():
    step = MeasuredStep(StepTime(step=0.03, data=0.02, preempted=0.027), None, None, True)
    assert input_bound({0: summarize([step] * 100)}) == ""


def test_a_rank_is_not_blamed_for_its_work_unless_others_were_seen_to_wait():
    def alone(seconds):
        timing = ranks(seconds)[0]
        return replace(timing, halves=tuple(replace(t, communication=0) for t in timing.halves))

    assert slow_rank({0: alone(0.1), 1: alone(0.5)}) == ""


def test_batches_of_random_lengths_blame_no_rank():
    noise = random.Random(0)
    for steps in (6, 10, 20, 50) * 25:
        assert slow_rank(ranks(*[lambda _: noise.uniform(0.1, 0.4)] * 2, steps=steps)) == ""
