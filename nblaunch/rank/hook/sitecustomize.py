"""Python runs this at start-up in every process of a job, since its folder is first on PYTHONPATH.

It makes nblaunch importable in a Python that does not have it, has the job's recorded files read,
and attaches a rank to its run folder. A Python older than 3.10 runs without all that.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

HERE = os.path.dirname(os.path.abspath(__file__))


class PackageFinder:
    """Finds a few packages in given folders, without putting those folders on sys.path."""

    def __init__(self, names: tuple[str, ...], folders: list[str]) -> None:
        self.names, self.folders = names, folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self.folders) if name in self.names else None


def add_package_finders() -> None:
    beside_nblaunch = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
    libraries = os.environ.get("NBLAUNCH_LIBRARIES", "").split(os.pathsep)
    # First, so that all of a job is one version of nblaunch; last, so that its own copies win.
    sys.meta_path.insert(0, PackageFinder(("nblaunch",), [beside_nblaunch]))
    carried = ("cloudpickle", "nest_asyncio2", "threadpoolctl")
    sys.meta_path.append(PackageFinder(carried, [*libraries, beside_nblaunch]))


def run_shadowed_hook() -> None:
    others = [p for p in sys.path if not os.path.abspath(p).endswith(os.path.join("rank", "hook"))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def is_rank() -> bool:
    """Accelerate's one-process launcher sets no LOCAL_RANK, but always the second variable."""
    env = os.environ
    started_as_rank = "LOCAL_RANK" in env or "ACCELERATE_DYNAMO_BACKEND" in env
    return started_as_rank and "NBLAUNCH_LAUNCH" in env and "NBLAUNCH_RANK" not in env


def is_below_a_script() -> bool:
    return "NBLAUNCH_RUNTIME_DIR" in os.environ and "NBLAUNCH_LAUNCH" not in os.environ


def may_be_a_ranks_launcher() -> bool:
    hints = ("torch", "accelerate", "deepspeed", "/ds")
    words = " ".join(sys.orig_argv[1:])
    return "NBLAUNCH_RANK" in os.environ and any(hint in words for hint in hints)


if sys.version_info >= (3, 10):  # noqa: UP036
    add_package_finders()
    if "NBLAUNCH_SOURCES" in os.environ:
        from nblaunch.compat import overlay

        overlay.install()
    if is_rank():
        from nblaunch.rank.bootstrap import attach

        attach()
    elif is_below_a_script():
        from nblaunch.launchers.intercept import intercept

        intercept()
    elif may_be_a_ranks_launcher():
        from nblaunch.rank.nested import report_if_launcher

        report_if_launcher()
    elif "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ and "NBLAUNCH_RANK" not in os.environ:
        from nblaunch.compat.torchrun import honor_shutdown_timeout

        honor_shutdown_timeout()
run_shadowed_hook()
