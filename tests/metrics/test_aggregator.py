import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nblaunch.metrics.aggregator import MetricsAggregator, all_points
from nblaunch.metrics.curves import thin
from nblaunch.metrics.merging import MAX_NAMES
from nblaunch.spec.codec import encode
from nblaunch.store.records import Mark
from tests.metrics.folders import Job, charted
from tests.metrics.splits import seeded


@pytest.fixture
def job():
    return Job.create()


def test_a_value_is_the_mean_over_the_ranks_that_logged_the_step(job):
    job.log({1: 1.0, 2: 5.0})
    job.log({1: 3.0}, rank=1)
    assert job.points() == {"loss": {1: 2.0, 2: 5.0}}


def test_what_every_rank_prints_and_the_launcher_repeats_counts_once(job):
    for stream in ("rank-0", "rank-1", "rank-2", "script-0"):
        job.print("loss 0.1\nloss 0.7\n", stream)
    job.print("loss 0.1\nloss 0.7\n", "script-0")
    assert job.points() == {"loss": {1: 0.1, 2: 0.7}}


def test_a_script_without_ranks_is_read_by_itself(job):
    job.print("step 2 loss 1\nstep 1 loss 2\nstep 2 loss 1\n", "script-0")
    assert job.points() == {"loss": {1: 2, 2: 1}}


def test_a_logged_metric_is_never_read_from_the_output(job):
    job.log({2: 0.5})
    job.print("step 1 loss 9 acc 1\nstep 2 loss 8\nstep 3 loss 7\n")
    assert job.points() == {"loss": {2: 0.5}, "acc": {1: 1}}


@pytest.mark.parametrize("form", ["step {} loss {:.2f}\n", "step {}00 loss {}\n", "loss {1}\n"])
def test_a_logged_value_that_is_also_printed_at_another_step_counts_once(job, form):
    points = {0: 3.141, 1: 2.718, 2: 1.414}
    job.log(points)
    job.print("".join(form.format(step + 1, value) for step, value in points.items()))
    assert job.points() == {"loss": points}


def test_tensorboard_beats_the_output_which_stands_in_while_it_lags(job):
    job.write_events("train/loss", [(1, 0.125)])
    job.print("loss 0.1\nloss 0.2\n")
    aggregator = MetricsAggregator(job.run)
    aggregator.advance(60)
    assert charted(aggregator.summary()) == {"loss": {1: 0.125, 2: 0.2}}
    assert job.points() == {"loss": {1: 0.125}}


def test_a_restart_replaces_the_steps_that_it_repeats(job):
    job.log({1: 3.0, 2: math.nan, 3: 9.0})
    job.print("step 1 acc 0.1\nstep 2 acc 0.9\nstep 3 acc 0.9")
    with job.run.metrics(0).open("a") as file:
        file.write('{"step": 4, "ti')
    job.start(attempt=1)
    job.log({2: 2.0})
    job.print("step 2 acc 0.2\n")
    assert job.points() == {"loss": {1: 3, 2: 2}, "acc": {1: 0.1, 2: 0.2}}
    summary = job.summary()
    assert (summary.step, summary.marks) == (2, (Mark(2, "restart 1"),))
    assert (summary.series[0].last, summary.series[0].first_bad_step) == (2.0, None)


def test_a_restart_that_ends_earlier_has_the_last_row(job):
    job.log(dict.fromkeys(range(1, 11), 9.0))
    job.log({4: 9.0, 9: 9.0}, name="eval_loss")
    job.log({1: 9.0, 2: 9.0, 3: 9.0}, name="by_epoch")
    job.log({0: 9.0}, name="parameters")
    job.start(attempt=1)
    job.log({0: 1.0}, name="parameters")
    assert len(job.points()["loss"]) == 10
    job.log({5: 1.0, 6: 1.0})
    job.log({2: 1.0}, name="by_epoch")
    assert job.points() == {
        "loss": {1: 9, 2: 9, 3: 9, 4: 9, 5: 1, 6: 1},
        "eval_loss": {4: 9},
        "by_epoch": {1: 9, 2: 1},
        "parameters": {0: 1},
    }
    assert [series.last for series in job.summary().series] == [1, 9, 1, 1]


def test_a_mean_never_mixes_attempts(job):
    for rank in (0, 1):
        job.log({1: 9.0, 2: 9.0, 3: 9.0}, rank)
    job.start(attempt=1)
    job.log({1: 1.0, 2: 1.0})
    job.log({1: 3.0}, rank=1)
    assert job.points() == {"loss": {1: 2, 2: 1}}


ATTEMPTS = st.lists(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9), st.sampled_from(["loss", "acc"]))),
    max_size=3,
)


@seeded
@given(ATTEMPTS)
def test_a_metric_ends_with_the_last_attempt_that_gave_it(attempts):
    job, ends = Job.create(), {}
    for attempt, points in enumerate(attempts, 1):
        job.start(attempt=attempt)
        for rank, step, name in points:
            job.log({step: attempt}, rank, name)
            ends[name] = max(ends.get(name, (0, 0)), (attempt, step))
    found = job.points()
    for name, (attempt, step) in ends.items():
        if attempt == max(ends.values())[0]:
            assert max(found[name].items()) == (step, attempt)


@pytest.mark.parametrize("first", [0, 1, 3])
def test_a_second_launcher_call_goes_on_after_the_first(job, first):
    job.log({1: 4.0, 2: 3.0})
    job.start(launch=1)
    job.log({first: 2.0, first + 1: 1.0})
    assert job.points() == {"loss": {1: 4, 2: 3, 3: 2, 4: 1}}
    assert job.summary().marks == (Mark(3, "launch 2"),)


def test_a_requeued_script_makes_its_launcher_calls_again(job):
    job.start(launch=1)
    job.print("epoch 1 step 1/2 loss 4.0\nepoch 1 step 2/2 loss 3.0\nepoch 2 step 1/2 loss 2.5\n")
    job.start(launch=0, attempt=1)
    job.start(launch=1, attempt=1)
    job.print("epoch 2 step 1/2 loss 2.0\nepoch 2 step 2/2 loss 1.0\n")
    assert job.points()["loss"] == {1: 4, 2: 3, 3: 2, 4: 1}
    assert (job.summary().step, job.summary().marks) == (4, (Mark(3, "restart 1"),))


def test_progress_is_that_of_the_launcher_call_that_began_last(job):
    job.start(launch=1)
    job.log({1: 4.0, 50: 3.0}, rank=1)
    job.start(launch=0, attempt=1)
    job.log({1: 2.0, 2: 1.0})
    assert job.summary().step == 2


def test_a_change_that_every_rank_reports_is_one_mark(job):
    for rank in (0, 1):
        job.report("changed", rank, step=5, values={"lr": 0.01})
    assert job.summary().marks == (Mark(5, "lr 0.01"),)


@pytest.mark.parametrize("first", [0, 1])
def test_progress_is_the_steps_done_whether_they_count_from_0_or_1(job, first):
    job.log(dict.fromkeys(range(first, first + 500), 1.0))
    summary = job.summary(total=500)
    assert (summary.step, summary.total, summary.rate) == (500, 500, pytest.approx(4))


@pytest.mark.parametrize(
    ("steps", "ends", "done"),
    [
        (range(9, 60, 10), ["exited"], 60),
        ([20, 40, 59], ["exited"], 60),
        (range(1, 60), ["exited"], 59),
        (range(9, 60, 10), [], 59),
    ],
)
@pytest.mark.parametrize("printed", [True, False])
def test_a_finished_loop_from_0_is_complete(job, steps, ends, done, printed):
    if printed:
        job.print("".join(f"step {step}/60 loss 0.5\n" for step in steps))
    else:
        job.log(dict.fromkeys(steps, 0.5))
    for event in ends:
        job.report(event, 0), job.report(event, 1)
    summary = job.summary(total=None if printed else 60)
    assert (summary.step, summary.total) == (done, 60)


def test_a_bar_alone_gives_progress(job):
    job.print("\r  0%|  | 0/50 [00:00<?, ?it/s]\r 20%|█ | 10/50 [00:01<00:04, 9.00it/s]")
    summary = job.summary()
    assert (summary.step, summary.total, summary.series) == (10, 50, ())


def test_reading_comes_in_slices_and_follows_growth(job):
    aggregator = MetricsAggregator(job.run)
    assert aggregator.advance(0)
    job.log(dict.fromkeys(range(1, 3001), 1.0))
    job.print("step 1 acc 0.5")
    assert not aggregator.advance(0)
    assert aggregator.advance(60)
    assert (aggregator.summary().step, len(aggregator.summary().series)) == (3000, 1)
    aggregator.finish()
    assert charted(aggregator.summary())["acc"] == {1: 0.5}


def test_a_long_run_is_thinned_to_exact_means_that_keep_its_extremes(job):
    steps = range(30_000)
    job.log({step: math.sin(step) for step in steps} | {777: 99.0, 20_001: math.inf})
    job.log(dict.fromkeys(steps, 1.0) | {15_003: -99.0, 20_002: math.inf}, rank=1)
    exact, (series,) = all_points(job.run)["loss"], job.summary().series
    assert len(exact) == len(steps)
    assert 400 < len(series.steps) <= 1000
    assert {0, 777, 15_003, 29_999} <= set(series.steps)
    assert series.values == [exact[step] for step in series.steps]
    assert (series.first_bad_step, series.last) == (20_001, exact[29_999])


def test_a_restart_far_back_is_charted_too(job):
    job.log(dict.fromkeys(range(20_000), 1.0))
    job.start(attempt=1)
    job.log({5001: 7.0})
    assert charted(job.summary())["loss"][5001] == 7.0


def test_a_thousand_names_give_a_bounded_summary_that_has_the_loss_first(job):
    names = [*(f"layer{n}/norm" for n in range(999)), "loss"]
    job.log_all((step, dict.fromkeys(names, 1 / (step + 3))) for step in range(150))
    summary = job.summary()
    assert (summary.series[0].name, len(summary.series[0].steps)) == ("loss", 150)
    assert (len(summary.series), summary.more_names) == (MAX_NAMES, 1000 - MAX_NAMES)
    assert len(json.dumps(summary, default=encode)) < 120_000
    assert len(all_points(job.run)) == 1000


def test_damaged_lines_are_skipped(job):
    damaged = ["[1]", "{}", '{"step": "a", "values": {}}', '{"step": 1, "values": {"x": "a"}}']
    job.run.metrics(0).write_text("\n".join(damaged) + "\n")
    job.log({2: 1.0})
    assert job.points() == {"loss": {2: 1.0}}


@seeded
@given(st.dictionaries(st.integers(-50, 10**6), st.floats(-9, 9), min_size=1), st.integers(6, 20))
def test_thinning_keeps_the_ends_and_the_extremes(points, limit):
    kept = thin(points, limit)
    assert len(kept) <= limit
    assert kept.items() <= points.items()
    for pick in (min, max):
        assert (pick(kept), pick(kept.values())) == (pick(points), pick(points.values()))
