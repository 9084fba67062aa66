"""Gives a rank the kernel's `sys.path`, so that it finds the user's modules."""

import contextlib
import os
import site
import sys
from importlib import import_module, invalidate_caches

from nblaunch.shipping.contents import CodeManifest
from nblaunch.system.cwd import current_folder


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to this Python, which another Python must not import."""
    library = os.path.dirname(os.__file__)
    roots = (library, *site.getsitepackages(), site.USER_SITE)
    zipped = path.endswith(".zip") and os.path.dirname(path) == os.path.dirname(library)
    return zipped or any(root and f"{path}/".startswith(f"{root}/") for root in roots)


def path_additions() -> tuple[list[str], list[str]]:
    """Returns the user's entries of sys.path: those before site-packages, and those after it."""
    here = current_folder()  # first, since it explains a folder that has been deleted
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    packages = site.getsitepackages()
    split = next((i for i, entry in enumerate(entries) if entry in packages), len(entries))
    before = dict.fromkeys(e for e in (*entries[:split], here) if not is_installed(e))
    return list(before), [e for e in entries[split:] if not is_installed(e) and e not in before]


def prepare_imports(manifest: CodeManifest) -> None:
    """Extends sys.path, and imports the submodules that the shipped code uses as attributes."""
    # A script's own folder stays first: an export has its copies of the local modules there.
    script = os.path.dirname(os.path.abspath(sys.argv[0]))
    first = [script] if sys.path[:1] == [script] else []
    sys.path[:] = dict.fromkeys([*first, *manifest.path_before, *sys.path, *manifest.path_after])
    invalidate_caches()
    for name in manifest.submodules:
        with contextlib.suppress(ImportError):  # its name alone matched, and it may not be used
            import_module(name)
