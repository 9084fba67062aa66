import pytest

import nblaunch
from tests.backends.clusters import slurmd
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
    with slurmd.running_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.ask("scancel", "--me")
    running_cluster.await_idle()
    until(lambda: not running_cluster.processes(), 30)
