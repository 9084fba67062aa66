"""Searches by Optuna, and pruning, with real jobs."""

import math
import os
import sys
import time

import pytest

import nblaunch
from nblaunch.backends.queue import cores
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import job_text
from tests.backends.test_notify import KEY, files_with, service  # noqa: F401
from tests.support import TIMEOUT, printed, until, write

optuna = pytest.importorskip("optuna")
Float, Int = optuna.distributions.FloatDistribution, optuna.distributions.IntDistribution

SECRET = "a-secret-of-a-search"


def study_of(sweep):
    journal = optuna.storages.journal.JournalFileBackend(str(sweep.dir / "optuna.log"))
    return optuna.load_study(study_name=sweep.name, storage=optuna.storages.JournalStorage(journal))


def states_in(study):
    return [trial.state.name for trial in study.trials]


LEVEL = """
    import time, nblaunch
    level = float(nblaunch.config().params["level"])
    for step in range(nblaunch.config().steps):
        nblaunch.log(step=step, loss=level + 1 / (1 + step))
        if step == 40 and not level < 5:  # a bad point stays here until it is stopped
            time.sleep(600)
"""


def test_points_that_fall_behind_are_pruned_and_one_message_names_the_best(service):  # noqa: F811
    grid = {"level": [2, 3, 9, "nan", 1]}
    options = {"steps": 100, "params": {"level": 0}, "nproc": cores()}  # so one runs at a time
    runs = nblaunch.sweep(
        write("level.py", LEVEL), grid, prune=True, name="level", notify=service.url(), **options
    ).wait(TIMEOUT)
    assert [job.state for job in runs] == [*["succeeded"] * 2, *["stopped"] * 2, "succeeded"]
    assert [job.pruned for job in runs] == [False, False, True, True, False]
    assert "The median of 2 other points there was 2.533" in runs[2].status().detail
    assert repr(runs[2]).endswith(" pruned>")
    frame = runs.to_frame()
    assert list(frame["state"][2:]) == ["pruned", "pruned", "succeeded"]
    assert frame.loc["level level=1", "loss"] == pytest.approx(1.01)
    assert runs.best == runs[4]
    body = service.message("Sweep level succeeded")["message"]
    assert "Best: level level=1, with loss 1.01" in body and "3 succeeded" in body
    assert len(service.messages) == 1
    assert files_with(KEY, runs.dir.parent.parent) == []


def test_optuna_is_told_how_each_trial_has_ended():
    def by_turn():
        lr, number = nblaunch.config().lr, len(os.listdir("turns"))
        open(f"turns/{number}", "x").close()
        nblaunch.log(step=32, loss=[1, 2, 9, 1, 1][number])
        time.sleep(600 if number == 2 else 0)
        nblaunch.log(step=100, loss=math.nan if number == 3 else lr)
        assert number != 4

    os.mkdir("turns")
    space = {"lr": Float(1e-4, 1, log=True)}
    runs = nblaunch.sweep(by_turn, space, trials=5, prune=True, steps=100, max_parallel=1)
    assert (runs.planned, runs.logarithmic) == (5, ("lr",))
    study = study_of(runs.wait(TIMEOUT))
    assert states_in(study) == ["COMPLETE", "COMPLETE", "PRUNED", "FAIL", "FAIL"]
    assert [trial.user_attrs["job"] for trial in study.trials] == [job.id for job in runs]
    assert [trial.params["lr"] for trial in study.trials] == [job.plan.lr for job in runs]
    assert study.trials[2].intermediate_values == {32: 9}
    assert study.best_value == runs.best.plan.lr


def test_later_trials_run_the_code_of_the_call_after_the_kernel_has_died(kernel, folder):
    write("helper.py", "VERSION = 'old'")
    for name in "ab":
        write(f"{name}.yaml", f"old {name}")
    kernel.run(f"""
import os, time, nblaunch
value = "old"
def train():
    while not os.path.exists("go"):
        time.sleep(0.05)
    import helper
    params = nblaunch.config().params
    nblaunch.log(step=1, score=nblaunch.config().lr)
    return value, helper.VERSION, open(params["config"]).read(), len(params["api_key"])
space = {{"lr": [1, 2], "config": ["a.yaml", "b.yaml"], "api_key": ["{SECRET}"]}}
options = dict(params={{"config": "", "api_key": ""}}, trials=4, seed=1, max_parallel=1)
nblaunch.sweep(train, space, "score", "max", name="later", **options)
""")
    kernel.restart(now=True)
    runs = nblaunch.attach("later")
    assert (len(runs), runs.state, runs.best) == (1, "running", None)
    write("helper.py", "VERSION = 'new'")
    write("a.yaml", "new a")
    os.unlink("b.yaml")
    write("go", "")
    for job in runs.wait(TIMEOUT):
        config = f"old {runs.values_of(job)['config'][0]}"
        assert job.result() == ("old", "old", config, len(SECRET))
    assert [job.status().start for job in runs] == ["warm"] * 4
    assert runs.best.plan.lr == study_of(runs).best_value == max(job.plan.lr for job in runs)
    assert files_with(SECRET, runs.dir.parent.parent) == []


def test_a_trial_that_cannot_be_planned_fails_and_the_search_goes_on():
    def train():
        nblaunch.log(step=1, loss=nblaunch.config().lr)

    # --sbatch without --slurm has no plan at all, and a rate below the floor has one with an error.
    space = {"lr": [0.3, 0.1], "sbatch": [None, "--nodes 1"]}
    options = {"min_lr": 0.2, "schedule": "cosine", "steps": 9}
    runs = nblaunch.sweep(train, space, trials=8, seed=0, **options).wait(TIMEOUT)
    values = [runs.values_of(job) for job in runs]
    assert len({tuple(each.values()) for each in values}) == 4
    for job, each, told in zip(runs, values, states_in(study_of(runs)), strict=True):
        if each == {"lr": 0.3, "sbatch": None}:
            assert (job.state, told) == ("succeeded", "COMPLETE")
        else:
            assert (job.state, told) == ("failed", "FAIL")
            assert ("--slurm" if each["sbatch"] else "0.2") in job.failure.message
            assert job.failure.message in job_text(JobSnapshot(job))
    assert runs.state == "succeeded"


def test_a_search_gives_up_on_a_metric_that_no_point_logs(capsys):
    def train():
        nblaunch.log(step=1, accuracy=nblaunch.config().lr)

    runs = nblaunch.sweep(train, {"lr": Float(0, 1)}, "acuracy", trials=500).wait(TIMEOUT)
    assert runs.state == "failed" and len(runs) < 500
    said = "No point has logged the metric acuracy. Did you mean metric='accuracy'?"
    assert f"The search has given up. {said}" in capsys.readouterr().err


def test_stop_ends_a_search_that_is_still_adding_trials():
    script = write("wait.py", "import time\nprint('waiting')\ntime.sleep(600)")
    runs = nblaunch.sweep(script, {"steps": Int(1, 9)}, trials=500)
    printed(runs[0], "waiting")
    until(lambda: len(runs) > 1)
    runs.stop()
    assert {each.state for each in (runs, *runs)} == {"stopped"}
    assert states_in(study_of(runs)) == ["FAIL"] * len(runs)


@pytest.mark.parametrize(
    ("grid", "keywords", "message"),
    [
        ({"lr": Float(0, 1)}, {}, "give trials="),
        ([{"lr": 1}], {"trials": 2}, "leave out trials="),
        ({"lr": [1]}, {"trials": 0}, "trials is a whole number"),
        ({"lr": [1]}, {"seed": 0}, "needs trials="),
        ({"batch_size": Float(1, 8)}, {"trials": 2}, "--batch-size takes a whole number"),
        ({"rl": Float(0, 1)}, {"trials": 2}, "neither an option nor declared"),
        ({"lr": Float(0, 1)}, {"trials": 2, "nproc": 2, "global_batch_size": 3}, "Global batch 3"),
        ({"cwd": [".", "/"]}, {"trials": 2}, "the same cwd"),
        ({"lr": [1]}, {"trials": 2, "group": "g"}, "cannot run in a group"),
        ([0.1, 0.2], {}, "It has a float"),
    ],
)
def test_a_bad_search_starts_nothing(grid, keywords, message):
    with pytest.raises(nblaunch.OptionError, match=message):
        nblaunch.sweep(print, grid, **keywords)
    assert (nblaunch.jobs(), nblaunch.jobs().sweeps) == ([], [])


def test_without_optuna_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(nblaunch.OptionError, match=r"nblaunch\[search\]"):
        nblaunch.sweep(print, {"lr": [1]}, trials=1)
