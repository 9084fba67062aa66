"""`--hang-timeout` and `--time-limit` on two nodes, over ssh and under Slurm."""

import contextlib
import os

import pytest

import nblaunch
from nblaunch.store.hangs import recorded_hangs
from tests.backends.clusters.machines import require
from tests.backends.clusters.sshd import Hosts
from tests.supervisor.test_hangs import HANGS
from tests.supervisor.test_time_limit import ANSWERS, SAVES
from tests.support import write


@pytest.fixture(params=["ssh", "slurm"])
def two_nodes(request, tmp_path_factory, monkeypatch):
    """The options that put one rank on each."""
    if request.param == "slurm":
        request.getfixturevalue("cluster")
        yield {"slurm": True, "nnodes": 2, "nproc": 1}
        return
    require("ssh", "sshd", "ssh-keygen", "nft")
    hosts = Hosts(tmp_path_factory.mktemp("hosts"), hidden=tmp_path_factory.getbasetemp())
    with contextlib.closing(hosts):
        monkeypatch.setenv("PATH", str(hosts.folder / "bin"), prepend=os.pathsep)
        yield {"hosts": "a,b", "nproc": 1}


def test_both_nodes_restart_after_a_hang_and_both_save_at_the_time_limit(two_nodes):
    saves = nblaunch.launch(write("answers.py", ANSWERS), [SAVES], time_limit=25, **two_nodes)
    options = {"hang_timeout": 3, "max_restarts": 1, "stop_grace": 1}
    job = nblaunch.launch(write("train.py", HANGS), [2], **options, **two_nodes)

    assert saves.wait().failure.message.endswith("It saved a checkpoint at step 7.")
    assert (saves.failure.kind, saves.status().exit_code) == ("time-limit", 124)

    assert job.wait().failure.kind == "hang", job.logs()
    hangs = [(hang.attempt, hang.step, list(hang.stacks)) for hang in recorded_hangs(job.run)]
    assert hangs == [(0, 1, [0, 1]), (1, 2, [0, 1])]
    assert "Rank 1 differs" in job.failure.message
