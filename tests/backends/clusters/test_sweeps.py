"""Sweeps whose points have two ranks, on the ssh hosts and through Slurm."""

import nblaunch
from tests.backends.clusters.sshd import BARE_PYTHON
from tests.backends.clusters.test_ssh import hosts  # noqa: F401
from tests.support import TIMEOUT, write

PROGRAM = """
    import time, nblaunch
    from helper import OFFSET
    lr = nblaunch.config().lr
    for step in range(100):
        nblaunch.log(step=step, loss=lr + OFFSET)
        if step == 40 and lr > 5:
            time.sleep(600)
"""


def assert_a_sweep_prunes_and_finds_the_best(**options):
    write("helper.py", "OFFSET = 10")
    script = write("train.py", PROGRAM)
    runs = nblaunch.sweep(script, {"lr": [2, 1, 9]}, prune=True, steps=100, **options)
    write("helper.py", "OFFSET = 20")
    runs.wait(TIMEOUT)
    assert [job.shown_state for job in runs] == ["succeeded", "succeeded", "pruned"]
    assert runs.best.run.ranks() == [0, 1]
    assert (runs.best, runs.best.metrics()["loss"].iloc[-1]) == (runs[1], 11)


def test_a_sweep_runs_on_hosts():
    assert_a_sweep_prunes_and_finds_the_best(hosts="a,b", python=BARE_PYTHON, max_parallel=2)


def test_a_sweep_runs_through_slurm(cluster):
    assert_a_sweep_prunes_and_finds_the_best(slurm=True, sbatch="--nodes 2")
