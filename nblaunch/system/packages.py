"""Lists the installed packages by the names of their metadata folders, which is quick."""

import functools
import os
import re
from collections.abc import Iterable

from nblaunch.system.files import stat_of

_METADATA = re.compile(r"([\w.]+)(?:-([^-]+))?.*\.(?:dist|egg)-info")


def installed_packages(folders: Iterable[str]) -> dict[str, str]:
    """Each version by the package's normalised name. An earlier folder hides a later one."""
    found: dict[str, str] = {}
    for folder in folders:
        found = _packages_in(os.path.abspath(folder), stat_of(folder).st_mtime_ns) | found
    return dict(sorted(found.items()))


@functools.lru_cache(maxsize=64)
def _packages_in(folder: str, modified: int) -> dict[str, str]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    versions = {
        re.sub(r"[_.]+", "-", match[1]).lower(): match[2] or _version_in(f"{folder}/{match[0]}")
        for match in map(_METADATA.fullmatch, names)
        if match
    }
    return {name: version for name, version in versions.items() if version}


def _version_in(path: str) -> str:
    from importlib.metadata import Distribution

    return Distribution.at(path).version if os.path.isfile(f"{path}/PKG-INFO") else ""
