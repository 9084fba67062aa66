"""Decides whether a dry run or a panel may run a program on PATH as far as its launcher call."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from nblaunch.launchers.invocations import PYTHON_NAME, interpreter_of
from nblaunch.launchers.programs import find_program
from nblaunch.planning.installation import Installation, find_module
from nblaunch.shipping.imports import imported_names
from nblaunch.spec.spec import Spec, working_folder
from nblaunch.system.files import bytes_of

_MAX_BYTES = 1 << 20
_LAUNCHER = re.compile(
    rb"torchrun|accelerate\W{1,6}(?:launch|commands)|deepspeed"
    rb"|torch\.distributed(?:\.| import .*\b)(?:run|launch)\b"
)
_IGNORES_HOOK = re.compile(r"-\w*[EIS]\w*")
_PIP_PREAMBLE = "'''exec'"  # by which a shell starts a Python whose path is long


def why_not_to_probe(spec: Spec, environ: Mapping[str, str]) -> str:
    """Empty for a bash script, and for a program that can be stopped at a launcher call."""
    if spec.target.form != "program":
        return ""
    cwd, environ = working_folder(spec), {**environ, **spec.options.env}
    if not (path := find_program(spec.target.entry, cwd, environ, spec.options.python)):
        return "it is not on this machine"
    text = bytes_of(path, _MAX_BYTES).decode(errors="replace")
    if not text.startswith("#!"):
        return "it is a compiled program, which nblaunch could not stop before it trains"
    shebang = text[2:].partition("\n")[0].split()
    if any(PYTHON_NAME.fullmatch(os.path.basename(w)) for w in shebang) or _PIP_PREAMBLE in text:
        if any(map(_IGNORES_HOOK.fullmatch, shebang)):
            return "its Python ignores PYTHONPATH, so nblaunch could not stop it before it trains"
        python = interpreter_of(path, environ) or sys.executable
        folders = [os.path.dirname(path), *Installation(python, cwd, environ).folders()]
        return "" if _may_call_launcher(text, folders) else "its code calls no launcher"
    is_shell = any(word.endswith("sh") for word in shebang)
    return "" if is_shell else "it is neither a Python program nor a shell script"


def _may_call_launcher(source: str, folders: list[str]) -> bool:
    """False only if no file of the program, or of a package that it imports, names a launcher."""
    packages = {name.partition(".")[0] for name in imported_names(source)}
    origins = [find_module(name, folders) for name in packages - sys.stdlib_module_names]
    if _LAUNCHER.search(source.encode()) or not all(origins):
        return True
    files = (file for origin in origins for file in _files_of(Path(str(origin))))
    return any(_LAUNCHER.search(bytes_of(file, _MAX_BYTES)) for file in files)


def _files_of(origin: Path) -> Iterator[Path]:
    yield from origin.parent.rglob("*.py") if origin.name == "__init__.py" else [origin]
