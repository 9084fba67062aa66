"""Notes what libraries look for as they are imported, and whether a job's own folders have it.

The forkserver imports without those folders. A library that has not found `peft` there would say
so for good, though a cold rank finds it on PYTHONPATH.
"""

import contextlib
import os
import pkgutil
import re
import sys
from collections.abc import Container, Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

_AT_START_UP = ("sitecustomize", "usercustomize")


class ImportSearches:
    """A finder for `sys.meta_path` that finds nothing, and remembers what it was asked for."""

    def __init__(self) -> None:
        self._modules: set[str] = set(_AT_START_UP)  # top-level ones
        self._distributions: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if path is None:
            self._modules.add(name)

    def find_distributions(self, context: Any) -> tuple[()]:
        if context.name:
            self._distributions.add(_normalized(context.name))
        return ()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def differences(self, folder: Path, loaded: Container[str]) -> Iterator[str]:
        """Yields the reasons why imports would have gone otherwise with this folder on the path."""
        entries = _entries(folder)
        for name in sorted({entry.partition(".")[0] for entry in entries}):
            if name in loaded and _has_other_module(folder, name):
                yield f"{folder / name} has the name of a module that the forkserver has loaded"
            elif name in self._modules and _has_other_module(folder, name):
                yield f"{folder / name} is a module that the forkserver has looked for without it"
        for entry in () if str(folder) in sys.path else entries:
            if entry.endswith((".dist-info", ".egg-info")) and self._is_sought(
                folder / entry, loaded
            ):
                yield f"{folder / entry} is a package that the forkserver has looked for without it"

    def _is_sought(self, path: Path, loaded: Container[str]) -> bool:
        """By its name, or as a library's plug-in, whose group begins as in `torch.backends`."""
        if _normalized(path.stem.partition("-")[0]) in self._distributions:
            return True
        groups = {point.group for point in metadata.PathDistribution(path).entry_points}
        return any(re.split(r"[._]", group)[0] in loaded for group in groups)


def _normalized(distribution: str) -> str:
    return re.sub(r"[-_.]+", "_", distribution).lower()


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except NotADirectoryError:  # a zip file
        return [module.name for module in pkgutil.iter_modules([str(folder)])]
    except OSError:
        return []


def _has_other_module(folder: Path, name: str) -> bool:
    if not (spec := PathFinder.find_spec(name, [str(folder)])):
        return False
    module = sys.modules.get(name)
    if spec.origin:
        ours = PathFinder.find_spec(name)
        return spec.origin != (vars(module).get("__file__") if module else ours and ours.origin)
    # A folder with no __init__.py yields to a real package. Most hold no code, as `wandb` does.
    if module or PathFinder.find_spec(name):
        return False
    return any((folder / name).glob("*.py")) or any((folder / name).glob("*/__init__.py"))
