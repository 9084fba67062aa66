"""A rank's log of the imports of installed libraries that took it time."""

import contextlib
import dis
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from nblaunch.compat.stdlib import callers, time_imports
from nblaunch.shipping.search_path import is_installed
from nblaunch.spec.codec import decode
from nblaunch.system.files import Tail, append_line

_SHORTEST = 0.005  # seconds
_STATEMENTS = (dis.opmap["IMPORT_NAME"], dis.opmap["IMPORT_FROM"])


@dataclass(frozen=True)
class Import:
    """One that was not part of another library's import."""

    module: str
    seconds: float
    library: str  # the one that the user's code has imported or called, which led to it
    by_statement: bool  # an import statement of the user's has led to it, and not a call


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
    library, frame = module.partition(".")[0], None
    if not _is_library(module, getattr(sys.modules.get(module), "__file__", None) or ""):
        return None
    for frame in callers():
        name, file = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
        if _is_library(name, file):
            if frame.f_code.co_name == "<module>":
                return None
            library = name.partition(".")[0]
        elif not _is_plumbing(name):
            break
    return Import(module, seconds, library, _is_importing(frame))


def _is_library(module: str, file: str) -> bool:
    return not _is_plumbing(module) and is_installed(file)


def _is_plumbing(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("nblaunch", "cloudpickle")


def _is_importing(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_code[frame.f_lasti] in _STATEMENTS
