"""Finds the source of a job's own code, and the folders that its ranks import modules from."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.forkserver.first_imports import first_imports
from nblaunch.forkserver.preload import LOADED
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
    first_imports: frozenset[str]  # the modules that it always imports, before it changes anything


def read(payload: JobPayload) -> UserCode:
    entry = payload.plan.entry or ""
    roots = [root for root in search_path(payload) if root.name != "site-packages"]
    if payload.spec.target.shipped:
        manifest, cell = CodeManifest.read(payload.run.code), payload.run.code / CELL
        # The packages of pickled values are imported too, though no statement names them.
        text = shipped_text(payload.run.code)
        sent = _import_statements(set(manifest.packages) - _packages_of([text]))
        sources = [f"{text}\n{sent}"]
        files = user_files(roots, names=imported_names(sources[0]), parents=2)
        programs = [(cell, sent.encode()), (cell, bytes_of(cell))]
        first = first_imports(programs, roots, function=entry if manifest.function else "")
    else:
        sources, entries = [], _entry_files(payload, roots)
        files = user_files(roots, files=entries, parents=2)
        first = first_imports([(file, bytes_of(file)) for file in entries], roots)
    sources += [source for _, source in itertools.islice(files, _MAX_FILES)]
    text = "\n".join(sources)
    wrapped = {library for call, library in _CALLS.items() if call in text}
    return UserCode(payload, text, frozenset(_packages_of(sources) | wrapped), first)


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


def _entry_files(payload: JobPayload, roots: list[Path]) -> list[Path]:
    """The script, or the files that `-m` runs. That module may be an installed one."""
    entry = payload.plan.entry or ""
    if (script := Path(payload.plan.cwd, entry)).is_file():
        return [script]
    return list(module_files(f"{entry}.__main__", [*roots, *map(Path, LOADED.path)]))


def _import_statements(packages: set[str]) -> str:
    return "".join(f"import {package}\n" for package in sorted(packages))


def _packages_of(sources: list[str]) -> set[str]:
    return {name.partition(".")[0] for source in sources for name in imported_names(source)}
