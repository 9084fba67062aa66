"""Imports the heavy libraries, and notes all that could make a fork differ from a cold start."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
import time
from array import array
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from nblaunch.supervisor import environment
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.warm import eligibility

# For each library that a job may use, what to import: those parts too that it loads on first use.
LIBRARIES = {
    "torch": (
        "torch",
        "threadpoolctl",
        "torch._dynamo",  # the first optimizer imports it
        "torch.distributed.run",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
        "torch.profiler._cupti_monitor",
        "nblaunch.engines.loopback",
        "nblaunch.rank.attach",
        "nblaunch.rank.configuration",
        "nblaunch.rank.metrics",
        "nblaunch.supervisor.group",
        "nblaunch.supervisor.observer",
        "nblaunch.shipping.running",
        "nblaunch.shipping.results",
    ),
    "accelerate": ("accelerate", "accelerate.commands.launch"),
    "transformers": ("accelerate", "transformers.trainer", "transformers.modeling_layers"),
}
CALLS = {".accelerator(": "accelerate", ".training_arguments(": "transformers"}

# Read when the interpreter or a native library loads, where we cannot watch.
_NATIVE = re.compile(
    r"(LD|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|GLIBC|ATEN|DNNL|ONEDNN|NPY|GLOG|HSA|C10|LC|PYTORCH)_\w+"
    r"|TORCH_(CPP|SHOW|DISTRIBUTED|USE)_\w+|PYTHON[A-Z_0-9]+|LANG|TZ"
)
# Set anew in each rank, or read only when CUDA starts.
_RESTORED = {"OMP_NUM_THREADS", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PWD"}
_ASSIGNMENT = re.compile(
    r"""environ\[\s*['"](\w+)['"]\s*\]\s*=[^=]|(?:environ\.(?:setdefault|pop)|putenv)\(\s*['"](\w+)"""
    r"|environ(?:\.update\(|\s*\|=)([^)]{0,2000})"
)
# Importing scikit-learn sets these in the kernel. They change no result.
_HARMLESS = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}
# For the imports only: ask NVML and not CUDA for devices, and keep Arrow from starting a thread.
_GENTLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


def _installed() -> set[str]:
    """Libraries look at import for which others are there."""
    folders = filter(os.path.isdir, sys.path[1:])
    names = (name for folder in folders for name in os.listdir(folder))
    return {name for name in names if name.endswith((".dist-info", ".egg-info", ".pth"))}


@dataclass
class Loaded:
    installed: set[str] = field(default_factory=_installed)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    libraries: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    variables_set: dict[str, str] = field(default_factory=dict)
    # Two flat objects, since a fork copies each page on which it so much as reads a Python object.
    files: str = ""  # those of the loaded modules, each followed by a NUL
    modified: array[int] = field(default_factory=lambda: array("q"))
    packages: set[str] = field(default_factory=set)
    descriptors: set[int] = field(default_factory=set)  # those that the libraries keep open
    thread_pools: Any = None
    most_threads: int = 1
    flaw: str = ""
    checked: float = 0.0


LOADED = Loaded()


def load(names: Collection[str]) -> None:
    wanted = [n for n in LIBRARIES if n in names and n not in LOADED.libraries and find_spec(n)]
    if "torch" in names and not find_spec("torch"):
        LOADED.flaw = "torch is not installed beside nblaunch"
    elif not wanted:
        return
    before = open_descriptors()
    LOADED.libraries.update(wanted)
    try:
        with _watching_variables():
            for module in (module for name in wanted for module in LIBRARIES[name]):
                if find_spec(module):  # each version has its own parts
                    import_module(module)
        import psutil
        from threadpoolctl import ThreadpoolController

        LOADED.thread_pools = ThreadpoolController()
        LOADED.most_threads = psutil.cpu_count(logical=False) or 1
        LOADED.flaw = LOADED.flaw or _unsafe_to_fork()
    except Exception as error:
        LOADED.flaw = f"the warm helper could not import {', '.join(wanted)}: {error}"
    LOADED.descriptors |= open_descriptors() - before
    sources = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    new = sorted(set(filter(None, sources)) - set(LOADED.files.split("\0")))
    LOADED.files += "".join(f"{path}\0" for path in new)
    LOADED.modified.extend(map(_modified, new))
    LOADED.packages = {name.partition(".")[0] for name in sys.modules} - {"__main__", "nblaunch"}
    gc.collect()
    gc.freeze()  # or each fork's first collection would copy every page


def outdated(environ: Mapping[str, str]) -> str:
    """Why no job from this caller can use the helper any more; empty if one can."""
    return _changed_package() or _changed_variable(environment.inherited(environ))


def changed_since_check() -> str:
    """A package can be upgraded while a job is queued."""
    return _changed_package() if time.monotonic() - LOADED.checked > 1 else ""


def unfit_for(order: Order, code: str) -> str:
    """Why this job, whose own code is `code`, would differ if warm; empty if it would not."""
    env = environment.for_job(order.environ, order.plan, order.run, 0)
    if reason := LOADED.flaw or _changed_variable(env):
        return reason
    if not env.get("OMP_NUM_THREADS", "1").isdigit() or (
        "OMP_NUM_THREADS" in LOADED.environ and "OMP_NUM_THREADS" not in env
    ):
        return "OMP_NUM_THREADS is read at import"
    for name in re.findall(r"\w+", " ".join(map("".join, _ASSIGNMENT.findall(code)))):
        as_it_is = name in env and re.search(rf"""{name}['"]\W+{re.escape(env[name])}['"]""", code)
        if (_read_at_import(name) or name == "OMP_NUM_THREADS") and not as_it_is:
            return f"the program sets {name}, which is read at import"
    for folder in eligibility.search_path(order):
        for name in _modules_in(str(folder)):
            if name in LOADED.packages and not _same_package(name, str(folder)):
                return f"{folder / name} has the name of a module that the helper has loaded"
    return ""


def open_descriptors() -> set[int]:
    return {int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")}


def _read_at_import(name: str) -> bool:
    if name in _RESTORED or name in _HARMLESS:
        return False
    return bool(name in LOADED.variables_read or _NATIVE.fullmatch(name))


def _changed_variable(env: Mapping[str, str]) -> str:
    for name, _ in sorted(env.items() ^ LOADED.environ.items()):
        set_by_import = name in LOADED.variables_set and env.get(name) == LOADED.variables_set[name]
        if _read_at_import(name) and not set_by_import:
            return f"{name} is read at import, and has another value in the warm helper"
    return ""


def _changed_package() -> str:
    LOADED.checked = time.monotonic()
    if others := _installed() ^ LOADED.installed:
        return f"{min(others)} was installed or removed since the warm helper started"
    files = zip(LOADED.files.split("\0"), LOADED.modified, strict=False)
    changed = next((path for path, then in files if _modified(path) != then), None)
    return f"{changed} has changed since the warm helper started" if changed else ""


def _modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return -1


def _modules_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            name, _, suffix = entry.name.partition(".")
            package = not suffix and name in LOADED.packages
            if suffix == "py" or (package and os.path.exists(f"{entry.path}/__init__.py")):
                yield name


def _same_package(name: str, folder: str) -> bool:
    origin = vars(sys.modules[name]).get("__file__") if name in sys.modules else None
    return origin in (f"{folder}/{name}.py", f"{folder}/{name}/__init__.py")


def _unsafe_to_fork() -> str:
    cuda = sys.modules["torch"].cuda
    if (child := os.fork()) == 0:  # which also makes OpenBLAS end its threads
        os._exit(int(cuda._is_in_bad_fork()))
    if os.waitpid(child, 0)[1] or cuda.is_initialized():
        return "a library started CUDA in the warm helper"
    for _ in range(50):  # a thread that has been joined stays listed for an instant
        if len(os.listdir("/proc/self/task")) == 1:
            return ""
        time.sleep(0.01)
    return "a library started threads in the warm helper"


@contextlib.contextmanager
def _watching_variables() -> Iterator[None]:
    mapping: Any = type(os.environ)
    get = mapping.__getitem__

    def watch(environ: Any, name: str) -> Any:
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # those read every one
            LOADED.variables_read.add(os.fsdecode(name))
        return get(environ, name)

    os.environ.update(_GENTLE)
    before = dict(os.environ)
    mapping.__getitem__ = watch
    try:
        yield
    finally:
        mapping.__getitem__ = get
        LOADED.variables_set.update(os.environ.items() - before.items())
