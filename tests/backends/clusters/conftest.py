import contextlib
import os

import pytest

import nblaunch
from tests.backends.clusters.machines import require
from tests.backends.clusters.slurmd import CLIENTS, Cluster
from tests.backends.clusters.training import train
from tests.conftest import own_folder
from tests.kernels import Kernel
from tests.support import until


@pytest.fixture(scope="session")
def losses(tmp_path_factory):
    """Those of two ranks on this one machine."""
    with own_folder(tmp_path_factory.mktemp("reference")) as folder, Kernel(folder) as kernel:
        train(kernel, "-n 2")
        losses = list(nblaunch.attach("cell").check().metrics()["loss"])
    assert len(losses) == 8
    return losses


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    require("slurmctld", "slurmd", "munged", "mungekey", *CLIENTS)
    cluster = Cluster(tmp_path_factory.mktemp("slurm"))
    with contextlib.closing(cluster), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("PATH", str(cluster.folder / "bin"), prepend=os.pathsep)
        patch.setenv("SLURM_CONF", str(cluster.config))
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.ask("scancel", "--me")
    running_cluster.await_idle()
    until(lambda: not running_cluster.processes(), 30)
