"""Finds what a Python has installed, without importing any of it."""

import functools
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

_PRINT_PATH = "import json, sys; print(json.dumps(sys.path[1:]))"
_CHECK_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None  # the version of CUDA that it was built for
    hip: str | None = None


class Installation:
    """The modules and packages that one Python can import in a job."""

    def __init__(self, python: str, cwd: str, environ: Mapping[str, str]) -> None:
        self.python, self._environ = python, environ
        extra = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
        self.own_folders = [cwd, *(os.path.join(cwd, entry) for entry in extra)]

    def folders(self) -> list[str]:
        """Returns the folders in which the job looks for modules, the user's own first."""
        installed = sys.path if self.python == sys.executable else _search_path(self.python)
        return [*self.own_folders, *filter(None, installed)]

    def has(self, module: str) -> bool:
        """Whether the module can be imported."""
        if find_module(module, self.folders()) is not None:
            return True
        top = module.partition(".")[0]
        if top != module and find_module(top, self.folders()) is not None:
            return False
        if self.python == sys.executable and top not in sys.modules and not _import_hooks_find(top):
            return False
        try:  # an editable install is found by an import hook, which only that Python has
            command = [self.python, "-c", _CHECK_MODULE, top]
            return not subprocess.run(command, env=self._environ, capture_output=True).returncode
        except OSError:
            return False

    def version(self, package: str) -> str | None:
        from importlib import metadata

        found = metadata.distributions(name=package, path=self.folders())
        return next((distribution.version for distribution in found), None)

    def torch_build(self) -> TorchBuild | None:
        """Reads `torch.version`, a file of constants. Importing torch would take seconds."""
        if not (path := find_module("torch.version", self.folders())):
            return None
        values = runpy.run_path(path)
        return TorchBuild(values["__version__"], values.get("cuda"), values.get("hip"))


def find_module(module: str, folders: list[str]) -> str | None:
    """Returns a module's file, "" for a package with no file, or None. Imports no parent."""
    origin = None
    for part in module.split("."):
        # The import system's listing of a folder can be older than a file that was just written.
        if folders and os.path.exists(file := os.path.join(folders[0], f"{part}.py")):
            origin, folders = file, []
        elif folders and os.path.exists(file := os.path.join(folders[0], part, "__init__.py")):
            origin, folders = file, [os.path.dirname(file)]
        elif part and (spec := PathFinder.find_spec(part, folders)):
            origin, folders = spec.origin or "", list(spec.submodule_search_locations or ())
        else:
            return None
    return origin


def _import_hooks_find(name: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return bool(name) and any(finder.find_spec(name, None) for finder in finders)


@functools.cache
def _search_path(python: str) -> list[str]:
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return ask_python(python, _PRINT_PATH, environ)


def ask_python(python: str, code: str, environ: Mapping[str, str]) -> list[Any]:
    """Returns the JSON list that the code prints last, or an empty list if it fails."""
    try:
        result = subprocess.run([python, "-c", code], env=environ, capture_output=True)
        return list(json.loads(result.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError):
        return []  # no such Python, or no torch in it: the plan's checks report those
