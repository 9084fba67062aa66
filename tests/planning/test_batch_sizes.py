"""The decisions of `--batch-size auto`, on made-up measurements."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nblaunch
from nblaunch.planning.batch_sizes import (
    LARGEST,
    allowed_sizes,
    at_most,
    largest_effective,
    largest_that_fits,
    next_size,
    sizes_around,
)
from nblaunch.store.batch_search import Measurement
from tests.cells import plan_cell
from tests.support import write

LIMIT = 10**9
READS = "import nblaunch\nprint(nblaunch.config().batch_size, nblaunch.config().grad_accum)"


def point(size, peak, **more):
    return Measurement(batch_size=size, source="trial", peak_bytes=peak, limit_bytes=LIMIT, **more)


def search(sizes, peak_at, start=2):
    """A size that is over the whole memory has no peak, as on a GPU."""
    measured, size = [], at_most(sizes, start)
    while size:
        peak = peak_at(size)
        measured.append(point(size, peak if peak < 1.1 * LIMIT else None))
        size = next_size(sizes, measured, growth=4)
    return measured


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    fixed=st.integers(1, 2 * LIMIT // 3),
    in_optimizer=st.floats(1, 1.6),
    per_sample=st.integers(10**3, 10**9),
    start=st.integers(1, LARGEST),
    global_batch=st.none() | st.integers(1, 5000),
)
def test_the_search_ends_soon_within_5_percent_of_the_largest_that_fits(
    fixed, in_optimizer, per_sample, start, global_batch
):
    def peak_at(size):
        return max(int(fixed * in_optimizer), fixed + size * per_sample)

    sizes = allowed_sizes(global_batch, dp=1)
    measured = search(sizes, peak_at, start)
    largest = 0 if peak_at(1) > LIMIT else at_most(sizes, (LIMIT - fixed) // per_sample)
    answer = largest_that_fits(measured)
    assert largest / 1.051 <= answer <= largest
    assert answer == largest or largest > 39
    assert len({each.batch_size for each in measured}) == len(measured) <= 24


def test_from_a_good_start_two_trials_are_enough():
    sizes, first = allowed_sizes(None, 1), point(100, LIMIT - 1)
    assert next_size(sizes, [first], growth=4, slope=10**6) == 103
    assert next_size(sizes, [first, point(103, LIMIT + 10**6)], growth=4) is None


def test_no_trial_is_more_than_four_times_one_that_fits():
    measured = search(allowed_sizes(None, 1), lambda size: 1000 + size)
    assert [each.batch_size for each in measured][:4] == [2, 8, 32, 128]


@pytest.mark.parametrize(
    ("points", "largest"),
    [
        ([(2, 5, 2, 1), (32, 9, 32, 16)], None),
        ([(2, 5, 2, 1), (32, 9, 20, 10)], 20),  # the data has 20 samples
        ([(32, 9, 20, 10), (128, 9, 20, 10)], 20),
        ([(2, 5, 16, 1), (32, 5, 16, 1)], 0),  # a loader with a batch size of its own
        ([(2, 5, 1, 1), (32, 9, 16, 16)], None),  # it divides the batch among two ranks
        ([(2, 5, None, 1), (32, 5, None, 16)], None),  # the peak is in the optimizer's step
        ([(2, 5, None, 1), (32, 5, None, 1)], 0),
        ([(2, 5, None, 1), (32, 9, None, 10), (512, 9, None, 10)], 32),
        ([(2, 5, None, None), (512, 5, None, None)], None),
        ([(2, 5, None, None), (512, 5, None, None), (LARGEST, 5, None, None)], 0),
    ],
)
def test_it_sees_where_the_programs_batches_stop_growing(points, largest):
    measured = [point(n, peak, seen_batch_size=s, flops_per_step=f) for n, peak, s, f in points]
    assert largest_effective(measured, keeps_global_batch=False) == largest


def test_the_bar_gets_points_on_both_sides_with_and_without_accumulation():
    assert sizes_around(16, None) == [2, 16, 64]
    assert sizes_around(1, None) == [1, 4]
    assert sizes_around(4, per_step=24) == [2, 4, 12, 24]


@pytest.mark.parametrize(
    ("options", "known"),
    [
        ({}, (None, 1, None, None)),
        ({"grad_accum": 4}, (None, 4, None, None)),
        ({"global_batch_size": 64, "tokens": 6400, "seq_len": 10}, (None, None, 64, 10)),
        ({"tokens": 6400, "seq_len": 10}, (None, 1, None, None)),
    ],
)
def test_a_plan_leaves_unknown_what_follows_from_the_batch_size(options, known):
    plan = plan_cell(READS, batch_size="auto", device_memory="1GB", **options)
    assert (plan.batch_size, plan.grad_accum, plan.global_batch_size, plan.steps) == known
    assert plan.problems == ()
    assert "Launch finds the batch size" in plan.notice


def test_a_command_keeps_the_global_batch_of_its_own_flags():
    write("pretrain_gpt.py", "")
    flags = "--micro-batch-size 4 --global-batch-size 32 --tensor-model-parallel-size 1"
    command = f"torchrun --nproc-per-node 2 pretrain_gpt.py {flags}"
    plan = nblaunch.plan(command, batch_size="auto", device_memory="1GB")
    assert (plan.batch_size, plan.global_batch_size) == (None, 32)
    assert [str(change) for change in plan.changes] == ["--micro-batch-size: 4 → auto"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_memory": None}, "needs a budget"),
        ({"grad_accum": 2, "global_batch_size": 16}, "nothing to choose"),
        ({"no_hooks": True}, "Leave out --no-hooks"),
        ({"group": "ranks"}, "Leave out --group"),
        ({"nnodes": 2, "node_rank": 0}, "has to start every node"),
        ({"global_batch_size": 7}, "does not divide among 2 ranks"),
    ],
)
def test_what_auto_cannot_do_is_an_error_of_the_plan(options, message):
    write("train.py", READS)
    options = {"nproc": 2, "batch_size": "auto", "device_memory": "1GB", **options}
    source = {"target": "train.py"} if "group" not in options else {"target": lambda: None}
    with pytest.raises(nblaunch.OptionError, match=message):
        nblaunch.launch(**source, **options)
    assert not nblaunch.jobs()
