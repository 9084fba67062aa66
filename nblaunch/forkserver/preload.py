"""Imports the heavy libraries, and notes all that could make a fork differ from a cold start."""

from __future__ import annotations

import gc
import os
import re
import sys
import time
from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.compat import stdlib, torchrun
from nblaunch.compat.private import Unsupported
from nblaunch.forkserver import user_code
from nblaunch.forkserver.import_searches import ImportSearches
from nblaunch.system.files import stat_of
from nblaunch.system.waiting import wait_until

# For each library that a job may use, what to import: those parts too that it loads on first use,
# and the modules with its hooks, which each rank would otherwise import for itself.
LIBRARIES = {
    "torch": (
        "torch",
        "threadpoolctl",
        "torch.distributed.run",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
        *torchrun.LAZY_MODULES,
        "nblaunch.integrations.torch",
        "nblaunch.integrations.steps",
    ),
    "accelerate": ("accelerate", "accelerate.commands.launch", "nblaunch.integrations.accelerate"),
    "transformers": (
        "accelerate",
        "transformers.trainer",
        "transformers.modeling_layers",
        "nblaunch.integrations.trainer",
    ),
}
CALLS = {".accelerator(": "accelerate", ".training_arguments(": "transformers"}

# Read where we cannot watch: as the interpreter or a native library loads, or by their prefix.
_NATIVE = re.compile(
    r"(LD|OMP|GOMP|KMP|MKL|OPENBLAS|MALLOC|GLIBC|ATEN|DNNL|ONEDNN|NPY|GLOG|HSA|C10|LC|PYTORCH)_\w+"
    r"|(FSSPEC|TQDM)_\w+|TORCH_(CPP|SHOW|DISTRIBUTED|USE)_\w+|PYTHON[A-Z_0-9]+|LANG|TZ"
)
# Set again in each rank, or read only when CUDA starts.
_RESTORED = {"OMP_NUM_THREADS", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PWD"}
_ASSIGNMENT = re.compile(
    r"""environ\[\s*['"](\w+)['"]\s*\]\s*=[^=]|(?:environ\.(?:setdefault|pop)|putenv)\(\s*['"](\w+)"""
    r"|environ(?:\.update\(|\s*\|=)([^)]{0,2000})"
)
# Importing scikit-learn sets these in the kernel. They change no result.
_HARMLESS = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}
# For the imports only: ask NVML and not CUDA for devices, and keep Arrow from starting a thread.
_IMPORT_ENV = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


def _installed() -> set[str]:
    """Libraries look at import for which others are there."""
    folders = filter(os.path.isdir, sys.path[1:])
    names = (name for folder in folders for name in os.listdir(folder))
    return {name for name in names if name.endswith((".dist-info", ".egg-info", ".pth"))}


@dataclass
class PreloadState:
    installed: set[str] = field(default_factory=_installed)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    libraries: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    variables_set: dict[str, str] = field(default_factory=dict)
    # Two flat objects, since a fork copies each page on which it so much as reads a Python object.
    files: str = ""  # those of the loaded modules, each followed by a NUL
    modified: array[int] = field(default_factory=lambda: array("q"))
    packages: set[str] = field(default_factory=set)
    searches: ImportSearches = field(default_factory=ImportSearches)
    descriptors: set[int] = field(default_factory=set)  # those that the libraries keep open
    thread_pools: Any = None
    most_threads: int = 1
    lacks_remote_module: bool = False
    unusable_because: str = ""
    checked: float = 0.0


LOADED = PreloadState()


def load(names: Collection[str]) -> None:
    wanted = [n for n in LIBRARIES if n in names and n not in LOADED.libraries and find_spec(n)]
    if "torch" in names and not find_spec("torch"):
        LOADED.unusable_because = "torch is not installed beside nblaunch"
    elif not wanted:
        return
    os.environ.update(_IMPORT_ENV)
    descriptors, environ = open_descriptors(), dict(os.environ)
    LOADED.libraries.update(wanted)
    try:
        with stdlib.recording_variables(LOADED.variables_read), LOADED.searches.recording():
            for module in (module for name in wanted for module in LIBRARIES[name]):
                if find_spec(module):  # each version has its own parts
                    import_module(module)
        import psutil
        from threadpoolctl import ThreadpoolController

        LOADED.lacks_remote_module = torchrun.remove_generated_module()
        torchrun.check_popen()
        stdlib.check_fork_parts()
        LOADED.thread_pools = ThreadpoolController()
        LOADED.most_threads = psutil.cpu_count(logical=False) or 1
        LOADED.unusable_because = LOADED.unusable_because or _why_unsafe_to_fork()
    except Unsupported as error:
        LOADED.unusable_because = str(error)
    except Exception as error:
        LOADED.unusable_because = f"the forkserver could not import {', '.join(wanted)}: {error}"
    LOADED.descriptors |= open_descriptors() - descriptors
    LOADED.variables_set.update(os.environ.items() - environ.items())
    sources = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    new = sorted(set(filter(None, sources)) - set(LOADED.files.split("\0")))
    LOADED.files += "".join(f"{path}\0" for path in new)
    LOADED.modified.extend(stat_of(path).st_mtime_ns for path in new)
    LOADED.packages = {name.partition(".")[0] for name in sys.modules} - {"__main__", "nblaunch"}
    gc.collect()
    gc.freeze()  # or each fork's first collection would copy every page


def why_outdated(environ: Mapping[str, str]) -> str:
    """Why no job from this caller can use the forkserver any more; empty if one can."""
    return _changed_package() or _changed_variable(environment.inherited(environ))


def why_outdated_since_check() -> str:
    """A package can be upgraded while a job is queued."""
    return _changed_package() if time.monotonic() - LOADED.checked > 1 else ""


def why_unfit(payload: JobPayload, code: str) -> str:
    """Why this job, whose own code is `code`, would differ if warm; empty if it would not."""
    env = environment.for_job(payload)
    if reason := LOADED.unusable_because or _changed_variable(env):
        return reason
    if not env.get("OMP_NUM_THREADS", "1").isdigit() or (
        "OMP_NUM_THREADS" in LOADED.environ and "OMP_NUM_THREADS" not in env
    ):
        return "OMP_NUM_THREADS is read at import"
    if LOADED.lacks_remote_module and "RemoteModule" in code:
        return "this torch's RemoteModule needs a temporary folder that it makes at import"
    for name in re.findall(r"\w+", " ".join(map("".join, _ASSIGNMENT.findall(code)))):
        as_it_is = name in env and re.search(rf"""{name}['"]\W+{re.escape(env[name])}['"]""", code)
        if (_read_at_import(name) or name == "OMP_NUM_THREADS") and not as_it_is:
            return f"the program sets {name}, which is read at import"
    folders = user_code.search_path(payload)
    return next(
        (why for f in folders for why in LOADED.searches.differences(f, LOADED.packages)), ""
    )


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
            return f"{name} is read at import, and has another value in the forkserver"
    return ""


def _changed_package() -> str:
    LOADED.checked = time.monotonic()
    if others := _installed() ^ LOADED.installed:
        return f"{min(others)} was installed or removed since the forkserver started"
    files = zip(LOADED.files.split("\0"), LOADED.modified, strict=False)
    changed = next((path for path, then in files if stat_of(path).st_mtime_ns != then), None)
    return f"{changed} has changed since the forkserver started" if changed else ""


def _why_unsafe_to_fork() -> str:
    cuda, is_in_bad_fork = sys.modules["torch"].cuda, torchrun.bad_fork_check()
    if (child := os.fork()) == 0:  # which also makes OpenBLAS end its threads
        os._exit(int(is_in_bad_fork()))
    if os.waitpid(child, 0)[1] or cuda.is_initialized():
        return "a library started CUDA in the forkserver"
    # A thread that has been joined stays listed for an instant.
    one_thread = wait_until(lambda: len(os.listdir("/proc/self/task")) == 1, 0.5)
    return "" if one_thread else "a library started threads in the forkserver"
