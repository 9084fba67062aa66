"""What a job's Python has installed, found without importing any of it."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder

_ASK_PATH = "import json, sys; print(json.dumps(sys.path[1:]))"
_ASK_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


class Installation:
    def __init__(self, python: str, cwd: str, environ: Mapping[str, str]) -> None:
        self.python, self._cwd, self._environ = python, cwd, environ
        extra = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
        self.own_folders = [cwd, *(os.path.join(cwd, entry) for entry in extra)]

    def folders(self) -> list[str]:
        installed = sys.path if self.python == sys.executable else _search_path(self.python)
        return [*self.own_folders, *filter(None, installed)]

    def has(self, module: str) -> bool:
        """Whether the module can be imported."""
        if find_module(module, self.folders()) is not None:
            return True
        top = module.partition(".")[0]
        if top != module and find_module(top, self.folders()) is not None:
            return False
        if self.python == sys.executable and top not in sys.modules and not _hooks_find(top):
            return False
        try:  # an editable install is found by an import hook, which only that Python has
            command = [self.python, "-c", _ASK_MODULE, top]
            return not subprocess.run(command, env=self._environ, capture_output=True).returncode
        except OSError:
            return False

    def version(self, package: str) -> str | None:
        from importlib import metadata

        found = metadata.distributions(name=package, path=self.folders())
        return next((distribution.version for distribution in found), None)


def find_module(module: str, folders: list[str]) -> str | None:
    """The file of a module, or "" for a package that has none. No parent is imported."""
    origin = None
    for part in module.split("."):
        # The import system's listing of a folder can be older than a file that was just written.
        fresh = any(os.path.exists(os.path.join(folder, f"{part}.py")) for folder in folders[:1])
        if fresh:
            origin, folders = os.path.join(folders[0], f"{part}.py"), []
        elif part and (spec := PathFinder.find_spec(part, folders)):
            origin, folders = spec.origin or "", list(spec.submodule_search_locations or ())
        else:
            return None
    return origin


def _hooks_find(name: str) -> bool:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return bool(name) and any(finder.find_spec(name, None) for finder in finders)


@functools.cache
def _search_path(python: str) -> list[str]:
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    try:
        answer = subprocess.run([python, "-c", _ASK_PATH], env=environ, capture_output=True)
        return list(json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError):
        return []
