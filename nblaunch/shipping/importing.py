"""Lets a rank import what the kernel can: the user's own modules, freshly from disk."""

from __future__ import annotations

import contextlib
import os
import site
import sys
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source
from pathlib import Path

from nblaunch.shipping.contents import Contents, files_of


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to this Python, which another Python must not import."""
    library = os.path.dirname(os.__file__)
    roots = (library, *site.getsitepackages(), site.USER_SITE)
    zipped = path.endswith(".zip") and os.path.dirname(path) == os.path.dirname(library)
    return zipped or any(root and f"{path}/".startswith(f"{root}/") for root in roots)


def path_additions() -> tuple[list[str], list[str]]:
    """The user's own entries of sys.path: those before the installed packages, and those after."""
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    packages = site.getsitepackages()
    split = next((i for i, entry in enumerate(entries) if entry in packages), len(entries))
    before = dict.fromkeys(e for e in (*entries[:split], os.getcwd()) if not is_installed(e))
    return list(before), [e for e in entries[split:] if not is_installed(e) and e not in before]


def prepare_imports(contents: Contents) -> None:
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
