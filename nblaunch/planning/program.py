"""The program that the ranks run: where it is, and what its text says that it does."""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator

from nblaunch.planning.command import Command
from nblaunch.planning.installation import find_module
from nblaunch.spec.problems import Problem, error
from nblaunch.spec.spec import Target

_MOST_FILES, _MOST_BYTES = 200, 1_000_000
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+\(?([\w., \t]+)", re.M)
_READS_CONFIG = re.compile(r"\bnblaunch\s*\.\s*config\b|from nblaunch import|import nblaunch as")
_SHARDS_BY_CONFIG = re.compile(r"\.(accelerator|training_arguments|wrap|deepspeed_config)\(")
_PATCHES_ACCELERATE = re.compile(r"_prepare_backend|_shared_state|AcceleratorState\.__init__")
_PARSES_FOR_TRAINER = re.compile(r"HfArgumentParser|TrlParser")
_RUNS_OTHER_CODE = {"importlib", "runpy", "subprocess"}
_WITHOUT_ACCELERATE = {*sys.stdlib_module_names, "deepspeed", "nblaunch", "numpy", "torch", "yaml"}


class Program:
    def __init__(self, target: Target, command: Command, cwd: str) -> None:
        self._target, self._command, self._cwd = target, command, cwd

    def missing(self) -> Iterator[Problem]:
        entry, engine = self._command.entry, self._command.engine
        if self._target.shipped:
            return
        if self._command.is_module:
            if not self._command.installation.has(entry):
                message = f"{self._command.installation.python} has no module {entry}."
                yield error(f"{message} Install it, or set --cwd to the folder that holds it.")
            return
        on_path = engine.on("no_python") and shutil.which(entry, path=engine.environ.get("PATH"))
        if not on_path and not os.path.exists(path := os.path.join(self._cwd, entry)):
            yield error(f"There is no file {path}. Check the name, or set --cwd.")

    @property
    def reads_config(self) -> bool:
        """Whether options can reach it through `nblaunch.config()`."""
        return self._target.shipped or bool(_READS_CONFIG.search(self._text))

    @property
    def shards_by_config(self) -> bool:
        """Whether it calls a helper of `config()` that really shards on a CPU."""
        return self.reads_config and bool(_SHARDS_BY_CONFIG.search(self._text))

    @property
    def patches_accelerate(self) -> bool:
        return bool(_PATCHES_ACCELERATE.search(self._text))

    @property
    def parses_for_trainer(self) -> bool:
        """Whether it takes every flag of Trainer, and not only some of the same names."""
        return bool(_PARSES_FOR_TRAINER.search(self._text)) and "Trainer(" in self._text

    @property
    def may_use_accelerate(self) -> bool:
        """False only if all its text is at hand, and imports nothing that could lead there."""
        if self._target.shipped or not self._text:
            return True
        packages = {name.partition(".")[0] for name in _imports(self._text)} - {""}
        others = packages - (_WITHOUT_ACCELERATE - _RUNS_OTHER_CODE)
        return any(find_module(name, self._own_folders()) is None for name in others)

    def _own_folders(self) -> list[str]:
        beside = os.path.dirname(os.path.join(self._cwd, self._command.entry))
        return [beside, *self._command.installation.own_folders]

    @functools.cached_property
    def _text(self) -> str:
        """Its source, with that of the user's own modules that it imports."""
        if self._target.shipped:
            return self._target.source or ""
        entry, folders = self._command.entry, self._own_folders()
        if self._command.is_module:
            installed = self._command.installation.folders()
            paths = [find_module(name, installed) for name in (entry, f"{entry}.__main__")]
        else:
            paths = [os.path.join(self._cwd, entry)]
        texts: dict[str, str] = {}
        while paths and len(texts) < _MOST_FILES:
            path = paths.pop(0)
            if path and path not in texts:
                texts[path] = _read(path)
                for name in _imports(texts[path]):
                    places = [os.path.dirname(path)] if name.startswith(".") else folders
                    own = name.partition(".")[0] != "nblaunch"
                    paths.append(find_module(name.lstrip("."), places) if own else None)
        return "\n".join(texts.values())


def _read(path: str) -> str:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(_MOST_BYTES)


def _imports(text: str) -> Iterator[str]:
    for parent, listed in _IMPORT.findall(text):
        names = [item.split()[0] for item in listed.split(",") if item.strip()]
        yield from (f"{parent.rstrip('.')}.{name}" if parent else name for name in names)
        if parent.strip("."):
            yield parent
