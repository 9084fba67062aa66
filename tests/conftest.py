"""Every test has a working folder and an NBLAUNCH_HOME of its own, and leaves no job running."""

import contextlib
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

import nblaunch
from tests.kernels import Kernel


def pytest_configure(config):
    """The other tests start more ranks than a machine may have GPUs, so they see none."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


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
        for job in nblaunch.jobs(all=True):
            job.request_stop()


@pytest.fixture(scope="session", autouse=True)
def own_helper():
    """One warm helper serves the whole run. It ends when its folder is deleted."""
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
def kernel(folder):
    """A real kernel in the test's folder, with the extension loaded."""
    with Kernel(folder) as kernel:
        yield kernel
