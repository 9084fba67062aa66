"""A rank's log of the imports of installed libraries that took it time."""

import contextlib
import dis
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends.environment import OWN_PACKAGE
from nblaunch.compat.stdlib import callers, time_imports
from nblaunch.forkserver.preload import is_library_file
from nblaunch.spec.codec import decode
from nblaunch.system.files import Tail, append_line

_SHORTEST = 0.005  # seconds
_STATEMENTS = (dis.opmap["IMPORT_NAME"], dis.opmap["IMPORT_FROM"])


@dataclass(frozen=True)
class Import:
    """One that was not part of another library's import."""

    module: str
    seconds: float
    library: str  # the one whose code has made the import; empty if the user's code has
    in_call: bool  # the user's code was in a call, and not at an import statement


def record(path: Path) -> None:
    """In a rank. Each line is written at once, since most long jobs end by a signal."""

    def on_import(module: str, seconds: float) -> None:
        if seconds >= _SHORTEST and (found := _describe(module, seconds)):
            with contextlib.suppress(OSError):
                if os.path.exists(path):  # or a later job has taken this one's place
                    append_line(path, found)

    time_imports(on_import)


def read(path: Path) -> list[Import]:
    return [decode(Import, line) for line in Tail(path).records()]


def _describe(module: str, seconds: float) -> Import | None:
    if not _is_library(module, getattr(sys.modules.get(module), "__file__", None) or ""):
        return None
    library = ""
    for frame in callers():
        name, code = frame.f_globals.get("__name__") or "", frame.f_code
        if _is_library(name, code.co_filename):
            if code.co_name == "<module>":
                return None
            library = name.partition(".")[0]
        elif not _is_plumbing(name, code.co_filename):
            return Import(module, seconds, library, code.co_code[frame.f_lasti] not in _STATEMENTS)
    return Import(module, seconds, library, in_call=False)  # for a value that was sent


def _is_library(module: str, file: str) -> bool:
    return module != "__main__" and not _is_plumbing(module, file) and is_library_file(file)


def _is_plumbing(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    is_ours = package == "nblaunch" or file.startswith(OWN_PACKAGE)
    return is_ours or package == "cloudpickle" or package in sys.stdlib_module_names
