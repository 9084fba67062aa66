import os

import pytest

import nblaunch
from nblaunch.backends.queue import cores


def train():
    cfg = nblaunch.config()
    nblaunch.log(step=0, loss=cfg.lr / cfg.params["width"])
    if (cfg.lr, cfg.params["width"]) == (0.1, 8):
        raise ValueError("diverged")
    return os.environ["OMP_NUM_THREADS"]


def test_each_point_runs_in_turn_and_a_failed_one_stops_no_other():
    grid = {"lr": [0.1, 0.3], "width": [2, 8]}
    runs = nblaunch.sweep(train, grid, params={"width": 1}, nproc=min(cores(), 2)).wait()
    assert [job.state for job in runs] == ["succeeded", "failed", "succeeded", "succeeded"]
    assert runs.best == runs[3]
    assert runs.best.name == "train lr=0.3 width=8"
    assert runs.differences() == {"lr": [0.1, 0.1, 0.3, 0.3], "width": [2, 8, 2, 8]}
    assert runs.code_differences() == ""
    spans = [(job.status().started, job.status().ended) for job in runs]
    at_once = max(sum(start <= moment < end - 0.05 for start, end in spans) for moment, _ in spans)
    assert at_once <= max(1, cores() // 2)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"learning_rate": [1]}, "neither an option nor declared"),
        ({"widht": [1]}, "Did you mean 'width'"),
        ({"lr": 0.1}, "needs a list"),
        ({"lr": [0.1], "global_batch_size": [4, 5]}, "global_batch_size=5: Global batch 5"),
        ({"steps": range(1, 20_000)}, "more than 10,000 points"),
    ],
)
def test_a_bad_grid_starts_nothing(grid, message):
    with pytest.raises(nblaunch.OptionError, match=message):
        nblaunch.sweep(train, grid, params={"width": 1}, nproc=2)
    assert nblaunch.jobs() == []


def test_a_point_on_the_cpu_keeps_to_one_thread_a_rank(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (job,) = nblaunch.sweep(train, {"lr": [1]}, params={"width": 1})
    assert job.result() == "1"


def test_a_comparison_shows_the_code_that_differs():
    def one():
        return 1

    def two():
        return 2

    diff = nblaunch.compare(nblaunch.launch(one), nblaunch.launch(two)).code_differences()
    changed = [line.replace(" ", "") for line in diff.splitlines()]
    assert {"-return1", "+return2"} <= set(changed)


def noisy():
    lr = nblaunch.config().lr
    nblaunch.log(step=0, **{f"m{number}": 0.0 for number in range(60)}, zeta=-lr)
    print(f"step 0 val_loss {lr}")
    print("some words of no meaning, 1 2 3\n" * 100_000)
    print(f"step 1 val_loss {-lr}")


def test_the_best_is_right_as_soon_as_the_jobs_have_ended_whatever_the_metric_is_called():
    runs = nblaunch.sweep(noisy, {"lr": [0.1, 0.3, 0.2]}, metric="val_loss").wait()
    assert runs.best == runs[1]
    assert nblaunch.compare(runs, metric="zeta").best == runs[1]
    assert nblaunch.compare(runs, metric="zeta", mode="max").ranking().scores[runs[0]] == -0.1
