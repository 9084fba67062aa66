"""Every test has a working folder and an NBLAUNCH_HOME of its own, and leaves no job running."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

import nblaunch
from tests.gpus import Gpus

# Libraries run small programs of their own when they are imported, and those are left alone.
STARTS_A_JOB = re.compile(r"python|nblaunch|torchrun|bash|unshare|\.sh\b")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip each test that starts a process")


def pytest_configure(config):
    """The other tests start more ranks than a machine may have GPUs, so they see none."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session", autouse=True)
def no_processes_if_fast(request):
    """Every rank, kernel and browser begins with a `Popen`, so no test needs a mark for --fast."""
    start = subprocess.Popen.__init__

    def skip_or_start(self, args, *more, **keywords):
        if STARTS_A_JOB.search(str(args)):
            pytest.skip("starts a process, which --fast leaves out")
        start(self, args, *more, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("fast"):
            patch.setattr(subprocess.Popen, "__init__", skip_or_start)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and `-m gpu`")


@contextlib.contextmanager
def own_folder(folder):
    with pytest.MonkeyPatch.context() as patch:
        (folder / "work").mkdir()
        patch.chdir(folder / "work")
        patch.setenv("NBLAUNCH_HOME", str(folder / "home"))
        yield folder / "work"
        patch.setenv("NBLAUNCH_HOME", str(folder / "home"))
        jobs = nblaunch.jobs(all=True)
        for job in (*jobs.sweeps, *jobs):
            job.request_stop()


@pytest.fixture(scope="session", autouse=True)
def own_forkserver():
    """One forkserver serves the whole run. It ends when its folder is deleted."""
    folder = tempfile.mkdtemp(prefix="nbl-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module", autouse=True)
def module_folder(tmp_path_factory):
    """Where module-scoped fixtures launch."""
    with own_folder(tmp_path_factory.mktemp("module")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def folder(tmp_path_factory):
    with own_folder(tmp_path_factory.mktemp("test")) as folder:
        yield folder


@pytest.fixture(params=["warm", "cold"])
def launch(request):
    """`nblaunch.launch`, once each way."""
    return partial(nblaunch.launch, cold=request.param == "cold")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """A machine whose GPUs the test describes, as in `gpus.are(card("T4"), card("H100"))`."""
    return Gpus(tmp_path, monkeypatch)


@pytest.fixture
def kernel(folder):
    """A real kernel in the test's folder, with the extension loaded."""
    from tests.kernels import Kernel  # here, since the GPU tests run without Jupyter

    with Kernel(folder) as kernel:
        yield kernel
