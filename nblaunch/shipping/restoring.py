"""Rebuilds the notebook's names in this process's `__main__`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Container
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from nblaunch.shipping.arrival import VALUES, Arrival
from nblaunch.shipping.buffers import Incoming
from nblaunch.shipping.contents import Contents, files_of
from nblaunch.shipping.sources import show_classes
from nblaunch.shipping.spawning import serve_spawned_processes


def restore(folder: str | os.PathLike[str], *, kept: Container[str] = ()) -> list[Any]:
    """Give `__main__` what the shipped code reaches, and leave the names in `kept` as they are.

    For a shipped function, return it and its arguments.
    """
    folder = Path(folder).absolute()
    contents = Contents.read(folder)
    namespace = vars(sys.modules["__main__"])
    _prepare_imports(contents)
    serve_spawned_processes()
    buffers = Incoming(folder, mapped=True)
    arrival = Arrival(namespace=namespace, kept=kept, folder=folder, buffers=buffers, to_gpu=True)
    with (folder / VALUES).open("rb") as file:
        values = arrival.load(file, contents.pickles)
    for names in () if contents.function else values:
        arrival.install(names)
    show_classes(namespace, {name: folder / file for name, file in contents.classes.items()})
    return values if contents.function else []


def _prepare_imports(contents: Contents) -> None:
    before = contents.path_before
    rest = dict.fromkeys(entry for entry in (*sys.path, *contents.path_after))
    # A script's own folder stays first: an export has its copies of the local modules there.
    script = os.path.dirname(os.path.abspath(sys.argv[0]))
    first = [script] if sys.path[:1] == [script] else []
    sys.path[:] = dict.fromkeys([*first, *before, *rest])
    invalidate_caches()
    _drop_stale_bytecode(contents)
    for name in contents.submodules:
        with contextlib.suppress(ImportError):  # its name alone matched, and it may not be used
            import_module(name)


def _drop_stale_bytecode(contents: Contents) -> None:
    """Python misses an edit that keeps a file's size and comes within the same second."""
    beside = [file for root in contents.path for file in _cached_sources(root)]
    within = [file for name in contents.packages for file in files_of(name, contents.path)]
    for source in {*beside, *within}:
        with contextlib.suppress(OSError):
            cached = cache_from_source(source)
            if os.stat(cached).st_mtime_ns <= source.stat().st_mtime_ns:
                os.unlink(cached)


def _cached_sources(root: Path) -> list[Path]:
    try:
        return [root / f"{name.partition('.')[0]}.py" for name in os.listdir(root / "__pycache__")]
    except OSError:
        return []
