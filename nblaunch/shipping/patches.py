"""Finds what earlier cells have assigned in modules, which a rank imports anew."""

import linecache
import re
import sys
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from nblaunch.shipping.contents import CodeManifest
from nblaunch.shipping.sources import cell_filenames

_ASSIGNMENT = re.compile(r"^(\w[\w.]*)\.(\w+) *[-+*/|]?=(?!=)", re.MULTILINE)
# A rank has its own arguments and streams, and `library_settings` sends torch's flags.
_EXEMPT = ("sys.", "os.", "torch.backends.", "__main__.")
_NOT_SENT = (
    "An earlier cell has assigned `{}`, but the ranks import {} anew, without that change. Repeat "
    "the assignment in the launched code."
)


def notices_for_patches(
    namespace: Mapping[str, Any], manifest: CodeManifest, assigned: Container[str]
) -> Iterator[str]:
    """`assigned` has the attributes that the shipped code assigns itself."""
    cells = "\n".join("".join(linecache.getlines(name)) for name in cell_filenames())
    for owner, name in dict.fromkeys(_ASSIGNMENT.findall(cells)):
        module = _module_of(namespace, owner)
        if module and name not in assigned and _is_imported(module, manifest):
            yield _NOT_SENT.format(f"{owner}.{name}", module)


def _module_of(namespace: Mapping[str, Any], path: str) -> str | None:
    """Returns the module that the path leads to, or that of the class. Runs no property."""
    names = namespace
    for name in path.split("."):
        if not issubclass(type(owner := names.get(name)), ModuleType | type):
            return None
        names = vars(owner)
    module = names.get("__name__" if isinstance(owner, ModuleType) else "__module__")
    return module if module in sys.modules and not f"{module}.".startswith(_EXEMPT) else None


def _is_imported(module: str, manifest: CodeManifest) -> bool:
    if module.partition(".")[0] in manifest.packages:
        return True
    return Path(vars(sys.modules[module]).get("__file__") or "") in manifest.local_modules()
