"""No value that `log()` was given takes the place of another, however the program counts."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nblaunch
from nblaunch import log
from nblaunch.metrics.aggregator import all_points
from nblaunch.rank import metrics
from nblaunch.store.outputs import EntryReader
from tests.metrics.folders import Job
from tests.metrics.splits import seeded
from tests.rank.ranks import rank  # noqa: F401
from tests.support import write


@pytest.fixture
def start(rank):  # noqa: F811
    """Makes this process rank 0 of a new job."""

    def start():
        rank.start()
        return Job(rank.run)

    return start


@pytest.fixture
def job(start):
    return start()


def restart(job, attempt=1):
    metrics.reset()
    job.start(attempt=attempt)


def test_a_count_that_starts_again_each_epoch_gives_all_points():
    def train(report):
        for epoch in range(3):
            for i in range(4):
                loss = 1.5 - (4 * epoch + i) / 16
                if report == "log":
                    nblaunch.log(step=i, epoch=epoch, loss=loss)
                else:
                    print(f"epoch {epoch} step {i} loss {loss:.4f}")

    logged, printed = (nblaunch.launch(train, [how], nproc=2) for how in ("log", "print"))
    assert logged.check().metrics()["loss"].to_dict() == {n: 1.5 - n / 16 for n in range(12)}
    assert logged.metrics().equals(printed.check().metrics())
    assert logged.notices == []


def test_an_evaluation_by_epoch_leaves_the_count_of_the_batches_alone(job):
    for epoch in range(3):
        for i in range(5):
            log(loss=5 * epoch + i)
        log(step=epoch, eval_loss=-epoch)
    assert job.points() == {"loss": {n: n for n in range(15)}, "eval_loss": {0: 0, 1: -1, 2: -2}}
    assert job.notices() == []


@pytest.mark.parametrize("epochs", [{}, {"epoch": 0}])
def test_each_metric_keeps_its_own_way_of_counting(job, epochs):
    for epoch in range(5):
        for i in range(4):
            log(step=i, loss=4 * epoch + i, **dict.fromkeys(epochs, epoch))
            if i == epoch:
                log(step=i, rare=4 * epoch + i)
        log(step=i, at_last_batch=epoch, sample="text")
        log(no_step=epoch)
        log(step=epoch, by_epoch=epoch)
        log(step=4 * epoch + 3, by_global_step=epoch)
    points, ends = job.points(), {4 * epoch + 3: epoch for epoch in range(5)}
    assert points["loss"] == {n: n for n in range(20)}
    assert points["rare"] == {n: n for n in (0, 5, 10, 15)}
    assert points["at_last_batch"] == points["no_step"] == points["by_global_step"] == ends
    assert points["by_epoch"] == {n: n for n in range(5)}
    assert [entry.step for entry in EntryReader(job.run).read()] == list(ends)
    assert job.notices() == []


def test_an_evaluation_by_epoch_leaves_the_epochs_of_the_batches_alone(job):
    for step in range(6):
        log(step=step, epoch=step // 3, loss=step)
        if step % 3 == 2:
            log(step=step // 3, epoch=step // 3, eval_loss=step)
    assert job.points()["epoch"] == {step: step // 3 for step in range(6)}
    assert job.notices() == []


def test_steps_in_any_order_stay_as_they_were_given(job):
    for step in (1000, 200, 600, 400, 100):
        log(step=step, acc=step)
    assert job.points() == {"acc": {step: step for step in (100, 200, 400, 600, 1000)}}


def test_a_second_value_at_one_step_is_a_notice(job):
    for step in (0, 0, 1, 1):
        log(step=step, loss=math.nan, lr=0.1, epoch=step)
    assert job.notices() == []
    for loss in (3, 2, 1):
        log(step=2, loss=loss, epoch=1 if loss > 1 else 2)
    assert all_points(job.run)["loss"][2] == 1
    ((kind, message),) = job.notices()
    assert kind == "data-lost"
    assert "more than one loss for step 2" in message


def test_a_name_that_two_counts_share_is_a_notice_and_moves_no_step(job):
    for step in range(6):
        log(step=step, loss=step, lr=step)
        if step % 3 == 2:
            log(step=step // 3, lr=step, eval_loss=step)
    assert job.points()["loss"] == {n: n for n in range(6)}
    assert "more than one lr for step 0" in job.notices()[0][1]


@pytest.mark.parametrize("resumed_at", [0, 2, 4, 6, 8])
@pytest.mark.parametrize("per_epoch", [True, False])
def test_a_restart_finds_the_steps_of_its_epoch_again(job, resumed_at, per_epoch):
    def train(steps, attempt):
        for n in steps:
            log(step=n % 4 if per_epoch else n, epoch=n // 4, loss=100 * attempt + n)

    train(range(8), 0)
    restart(job)
    train(range(resumed_at, 12), 1)
    assert job.points()["loss"] == {n: 100 * (n >= resumed_at) + n for n in range(12)}


def test_tensorboard_scalars_are_counted_in_the_same_way(job):
    job.write_events("loss", [(0, 4), (1, 3), (0, 2), (1, 1)])
    assert job.points() == {"loss": {0: 4, 1: 3, 2: 2, 3: 1}}


def test_a_framework_reports_only_an_evaluation_that_it_has_replaced(job):
    path = job.run.hook_metrics("framework", 0, 0)
    for seconds in (1.0, 2.0):
        metrics.log_to(path, 5, {"eval_loss": 0.5, "eval_runtime": seconds})
    assert job.notices() == []
    metrics.log_to(path, 5, {"eval_loss": 0.25})
    assert "eval_loss at step 5" in job.notices()[0][1]


@settings(seeded, max_examples=80)
@given(
    epochs=st.integers(1, 5),
    batches=st.integers(3, 12),
    first=st.integers(0, 1),
    every=st.integers(1, 3),
    per_epoch=st.booleans(),
    names_epoch=st.booleans(),
    evaluates=st.booleans(),
    resumed_epoch=st.none() | st.integers(0, 4),
)
def test_log_and_print_give_the_same_curve(
    start, epochs, batches, first, every, per_epoch, names_epoch, evaluates, resumed_epoch
):
    logged, printed = start(), Job.create()

    def train(from_epoch, attempt):
        for epoch in range(from_epoch, epochs):
            for batch in range(batches):
                done = epoch * batches + batch
                step = every * (first + (batch if per_epoch else done))
                values = {"epoch": epoch} if names_epoch else {}
                values |= {"loss": attempt + 0.5 + done / 64, "acc": 1 / 128 + done}
                log(values, step=step)
                printed.print(f"step {step} {' '.join(f'{k} {v}' for k, v in values.items())}\n")
            if evaluates:
                log(eval_loss=epoch + 0.25)
                printed.print(f"eval_loss {epoch + 0.25}\n")

    train(0, 0)
    if resumed_epoch is not None and resumed_epoch < epochs and (names_epoch or not per_epoch):
        restart(logged), printed.start(attempt=1)
        train(resumed_epoch, 1)
    assert len(logged.points()["loss"]) == epochs * batches
    assert logged.points() == printed.points()


CALLS = st.tuples(
    st.none() | st.integers(-2, 8),
    st.none() | st.integers(0, 3),
    st.sets(st.sampled_from(["loss", "acc", "lr", "eval_loss"]), min_size=1),
)


@seeded
@given(st.lists(CALLS, max_size=25))
def test_every_value_is_kept_or_there_is_a_notice(start, calls):
    job = start()
    for number, (step, epoch, names) in enumerate(calls):
        log(dict.fromkeys(sorted(names), number) | ({"epoch": epoch} if epoch else {}), step=step)
    points = job.points()
    kept = {(name, value) for name in points.keys() - {"epoch"} for value in points[name].values()}
    logged = {(name, number) for number, (_, _, names) in enumerate(calls) for name in names}
    assert kept <= logged
    assert kept == logged or job.notices()
    if all(step is None for step, _, _ in calls):
        assert kept == logged and not job.notices()


@pytest.mark.parametrize("report", ["log", "print"])
def test_the_last_row_after_a_real_restart_is_the_live_attempts(report):
    program = """
        import os, sys, nblaunch
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        for n in range(5, 7) if attempt else range(10):
            values = {"epoch": n // 4, "step": n % 4, "loss": n + 0.5 + 100 * attempt}
            nblaunch.log(values) if sys.argv[1] == "log" else print(values)
        sys.exit(1 - attempt)
        """
    job = nblaunch.launch(write("train.py", program), [report], max_restarts=1).check()
    assert job.metrics()["loss"].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 105.5, 106.5]
    assert job.metrics()["epoch"].to_dict() == {n: n // 4 for n in range(7)}
