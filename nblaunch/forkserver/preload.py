"""Imports the heavy libraries, and notes all that could make a fork differ from a cold start."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from unittest import mock

from nblaunch.compat import stdlib, torchrun
from nblaunch.compat.private import Unsupported
from nblaunch.forkserver.import_searches import ImportSearches
from nblaunch.forkserver.thread_pools import ThreadPools
from nblaunch.shipping.search_path import is_installed
from nblaunch.system.files import stat_of
from nblaunch.system.waiting import wait_until

# For each library that a job may use, what to import: those parts too that it loads on first use,
# and the modules with its hooks, which each rank would otherwise import for itself.
LIBRARIES = {
    "torch": (
        "torch",
        "threadpoolctl",
        "torch.distributed.run",
        "torch.distributed.launch",
        "encodings.idna",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.tensor.parallel",
        *torchrun.LAZY_MODULES,
        "nblaunch.integrations.torch",
        "nblaunch.integrations.steps",
    ),
    "accelerate": (
        "accelerate",
        "accelerate.commands.launch",
        "nblaunch.integrations.accelerate",
    ),
    "transformers": (
        "accelerate",
        "transformers.trainer",
        "transformers.modeling_layers",
        "nblaunch.integrations.trainer",
    ),
}
# For the imports only: ask NVML and not CUDA for devices, and keep Arrow from starting a thread.
_IMPORT_ENV = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


def installed_names() -> set[str]:
    """Libraries look at import for which others are there."""
    folders = filter(os.path.isdir, sys.path[1:])
    names = (name for folder in folders for name in os.listdir(folder))
    return {name for name in names if name.endswith((".dist-info", ".egg-info", ".pth"))}


@dataclass
class PreloadState:
    installed: set[str] = field(default_factory=installed_names)
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    path: list[str] = field(default_factory=list)  # sys.path, without its first folder
    folder: str = field(default_factory=os.getcwd)
    libraries: set[str] = field(default_factory=set)
    variables_read: set[str] = field(default_factory=set)
    variables_set: dict[str, str] = field(default_factory=dict)
    # Two flat objects, since a fork copies each page on which it so much as reads a Python object.
    files: str = ""  # those of the loaded modules, each followed by a NUL
    modified: array[int] = field(default_factory=lambda: array("q"))
    packages: set[str] = field(default_factory=set)
    searches: ImportSearches = field(default_factory=ImportSearches)
    descriptors: set[int] = field(default_factory=set)  # those that the libraries keep open
    thread_pools: ThreadPools = field(default_factory=ThreadPools)
    lacks_remote_module: bool = False
    unusable_because: str = ""
    checked: float = 0.0  # when all files were last found unchanged


LOADED = PreloadState()


def load(names: Collection[str]) -> bool:
    """Imports those of `LIBRARIES` that are named. Returns False if that leaves nothing to do."""
    wanted = [n for n in LIBRARIES if n in names and n not in LOADED.libraries and find_spec(n)]
    if "torch" in names and not wanted and not LOADED.libraries:
        LOADED.unusable_because = f"torch is not installed for {sys.executable}"
    elif not wanted:
        return False
    LOADED.libraries.update(wanted)
    try:
        with recording() as readers:
            for module in (module for name in wanted for module in LIBRARIES[name]):
                if find_spec(module):  # each version has its own parts
                    import_module(module)
            LOADED.lacks_remote_module = torchrun.remove_generated_module()
        LOADED.variables_read.update(readers)
        stdlib.check_fork_parts()
        if not LOADED.unusable_because and (started := unsafe_to_fork()):
            LOADED.unusable_because = f"a library started {started} in the forkserver"
    except Unsupported as error:
        LOADED.unusable_because = LOADED.unusable_because or str(error)
    except Exception as error:
        reason = f"the forkserver could not import {', '.join(wanted)}: {error}"
        LOADED.unusable_because = LOADED.unusable_because or reason
    return True


@contextlib.contextmanager
def recording() -> Iterator[dict[str, set[str]]]:
    """Around imports. It gives each variable that they read, with the modules that read it."""
    os.environ.update(_IMPORT_ENV)
    descriptors, environ = open_descriptors(), dict(os.environ)
    putenv = mock.Mock(wraps=os.putenv)
    try:
        with (
            mock.patch.object(os, "putenv", putenv),
            stdlib.recording_variables() as readers,
            LOADED.searches.recording(),
        ):
            yield readers
    finally:
        LOADED.descriptors |= open_descriptors() - descriptors
        written = {os.fsdecode(call.args[0]) for call in putenv.call_args_list}
        for name, value in os.environ.items():
            if value != environ.get(name) or name in written & _IMPORT_ENV.keys():
                LOADED.variables_set[name] = value
        LOADED.path = sys.path[1:]
        LOADED.packages = {name.partition(".")[0] for name in sys.modules}
        LOADED.packages -= {"__main__", "nblaunch"}
        new = sorted(module_files() - set(LOADED.files.split("\0")))
        LOADED.files += "".join(f"{path}\0" for path in new)
        LOADED.modified.extend(stat_of(path).st_mtime_ns for path in new)
    LOADED.thread_pools.find()
    gc.collect()
    gc.freeze()  # or each fork's first collection would copy every page


def module_files() -> set[str]:
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return set(filter(None, (vars(module).get("__file__") for module in modules)))


def is_library_file(file: str) -> bool:
    """An editable install is the user's own code. A `.pth` file may add another site-packages."""
    folders = (f"{folder}/" for folder in LOADED.path if folder.endswith("-packages"))
    return is_installed(file) or file.startswith(tuple(folders))


def open_descriptors() -> set[int]:
    return {int(n) for n in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{n}")}


def unsafe_to_fork() -> str:
    """What this process has started that a fork cannot inherit: "CUDA", "threads" or nothing."""
    cuda, is_in_bad_fork = sys.modules["torch"].cuda, torchrun.bad_fork_check()
    if (child := os.fork()) == 0:  # which also makes OpenBLAS end its threads
        os._exit(int(is_in_bad_fork()))
    if os.waitpid(child, 0)[1] or cuda.is_initialized():
        return "CUDA"
    # A thread that has been joined stays listed for an instant.
    return "" if wait_until(lambda: len(os.listdir("/proc/self/task")) == 1, 0.5) else "threads"
