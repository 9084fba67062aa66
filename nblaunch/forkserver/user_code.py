"""Finds the source of a job's own code, and the folders that its ranks import modules from."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.forkserver.first_imports import first_imports
from nblaunch.shipping.contents import CELL, CodeManifest, shipped_text
from nblaunch.shipping.imports import imported_names, module_files, user_files
from nblaunch.system.files import bytes_of

_MAX_FILES = 500
_CALLS = {".accelerator(": "accelerate", ".training_arguments(": "transformers"}


@dataclass(frozen=True)
class UserCode:
    payload: JobPayload
    text: str  # of the program, and of each of the user's modules that it imports
    libraries: frozenset[str]  # the top-level packages that it may import

    @functools.cached_property
    def first_imports(self) -> frozenset[str]:
        """The modules that it always imports, before it does anything that could change them."""
        payload, roots = self.payload, _roots(self.payload)
        entry, cwd = payload.plan.entry or "", payload.plan.cwd
        if not payload.spec.target.shipped:
            script = Path(cwd, entry)
            files = [script] if script.is_file() else module_files(f"{entry}.__main__", roots)
            return first_imports([(file, bytes_of(file)) for file in files], roots)
        manifest, cell = CodeManifest.read(payload.run.code), payload.run.code / CELL
        # A package that no statement names is imported for a value that is sent.
        sent = set(manifest.packages) - _packages_of([shipped_text(payload.run.code)])
        before = "".join(f"import {package}\n" for package in sorted(sent)).encode()
        function = entry if manifest.function else ""
        return first_imports([(cell, before), (cell, bytes_of(cell))], roots, function)


def read(payload: JobPayload) -> UserCode:
    entry, roots = payload.plan.entry or "", _roots(payload)
    if payload.spec.target.shipped:
        # The packages of pickled values are imported too, though no statement names them.
        packages = CodeManifest.read(payload.run.code).packages
        sources = [shipped_text(payload.run.code) + "".join(f"\nimport {p}" for p in packages)]
        files = user_files(roots, names=imported_names(sources[0]), parents=2)
    else:  # the entry is a script or a module
        sources, script = [], Path(payload.plan.cwd, entry)
        files = user_files(roots, names=[f"{entry}.__main__"], files=[script], parents=2)
    sources += [source for _, source in itertools.islice(files, _MAX_FILES)]
    text = "\n".join(sources)
    wrapped = {library for call, library in _CALLS.items() if call in text}
    return UserCode(payload, text, frozenset(_packages_of(sources) | wrapped))


def search_path(payload: JobPayload) -> list[Path]:
    """Returns the folders in which the ranks look for the user's modules, in their order."""
    cwd = Path(payload.plan.cwd)
    script = cwd / (payload.plan.entry or "")
    first = script.resolve().parent if script.is_file() else cwd
    entries: list[str | Path] = [first, *environment.python_path(payload.job_environ)]
    if payload.spec.target.shipped:
        manifest = CodeManifest.read(payload.run.code)
        entries = [*manifest.path_before, *entries, *manifest.path_after]
    return list(dict.fromkeys(cwd / entry for entry in entries))


def _roots(payload: JobPayload) -> list[Path]:
    return [root for root in search_path(payload) if root.name != "site-packages"]


def _packages_of(sources: list[str]) -> set[str]:
    return {name.partition(".")[0] for source in sources for name in imported_names(source)}
