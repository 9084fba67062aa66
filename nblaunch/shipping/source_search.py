"""Collects the user's own files that a program consists of: its modules and its config files.

It errs towards too many, such as all files of a package. A module that it misses is added by the
rank that imports it.
"""

import fnmatch
import glob
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Container, Iterable, Sequence

from nblaunch.compat.overlay import canonical
from nblaunch.shipping.references import Language, References, language_of, references_in
from nblaunch.shipping.search_path import is_installed
from nblaunch.shipping.source_files import (
    MAX_FILE_BYTES,
    Listing,
    SourceFile,
    list_folder,
    read_source,
)

MAX_FILES, MAX_BYTES = 5000, 32 << 20
_MAX_FOLDERS = 2000

_NOT_OF_A_PACKAGE = {"pyvenv.cfg", "CACHEDIR.TAG"}  # a folder with one of these files
_SYSTEM_FOLDERS = ("/etc/", "/private/etc/")  # each node has its own, as of nccl.conf
_HOLDS_SECRETS = re.compile(r"(?i)secret|credential|service.?account|^(token|kaggle)\.")
# JSON is as often data or a result. Its name, or its flag, tells which.
_CONFIG_NAME = re.compile(r"(?i)conf|cfg|param|setting|args|option|recipe|deepspeed|zero|\bds")
_DATA_NAME = re.compile(
    r"(?i)data|train|val|test|label|class|vocab|token|prompt|annot|sample|split|index|cache"
    r"|out|result|metric|score|loss|pred|stat|log|history|summary|report|checkpoint|ckpt|progress"
)
_NAMES_A_FOLDER = re.compile(r"-cp|-cd|--config[-_](path|dir)")
_EMPTY = Listing(frozenset(), {}, {})


class SourceSearch:
    """`roots` are where the program imports from. Below `output`, no file is a config file.

    The files at the `known` paths are left out, and so is what only they lead to.
    """

    def __init__(
        self, cwd: str, roots: Iterable[str], output: str | None, known: Container[str] = ()
    ) -> None:
        self._known = known
        self.files: dict[str, SourceFile] = {}  # by path
        self.too_large: set[str] = set()
        self._cwd = os.path.realpath(cwd)
        self._output = output and os.path.realpath(output)
        self._size = 0
        self._roots: list[str] = []
        self._local: set[str] = set()  # the top-level names that the roots may supply
        self._tried: set[tuple[str, str, str]] = set()
        self._listings: dict[str, Listing] = {}
        self._packages: set[str] = set()  # the folders of which all files are added
        self._unfollowed: deque[tuple[References, str]] = deque()
        self._followed: list[tuple[References, str]] = []
        for root in roots:
            self._add_root(root)

    def add_text(self, text: str, language: Language) -> None:
        self._unfollowed.append((references_in(text, language), self._cwd))

    def add_program(self, path: str, language: Language) -> None:
        if not is_installed(path := os.path.join(self._cwd, path)):
            self._add(canonical(path), language)

    def add_modules(self, names: Iterable[str]) -> None:
        self.add_text("".join(f"import {name}\n" for name in names), "python")

    def add_words(self, words: Sequence[str]) -> None:
        """Adds what the words of a command line name."""
        for before, word in itertools.pairwise(["", *words]):
            key, equals, value = word.partition("=")
            flag = key if equals else before if before.startswith("-") else ""
            for name in {word, value} - {""}:
                if _NAMES_A_FOLDER.fullmatch(flag):
                    self._add_config_folder(name, self._roots[0] if self._roots else self._cwd)
                self._add_named(os.path.expanduser(name), self._cwd, flag)

    def complete(self) -> "SourceSearch":
        """Adds what the added files import or name, until that finds nothing new."""
        while self._unfollowed:
            self._followed.append(entry := self._unfollowed.popleft())
            self._follow(*entry)
        return self

    def _follow(self, references: References, folder: str) -> None:
        for entry in references.path_entries:
            for base in (folder, os.path.dirname(folder), self._cwd):
                self._add_root(os.path.join(base, entry))
        for package in self._local.intersection(references.modules):
            for name in references.modules[package]:
                self._add_module(name, self._roots)
            if any(f"{root}/{package}" in self._packages for root in self._roots):
                self._local.discard(package)  # all of it is added
        if folder not in self._packages:
            for name in references.modules.get("", ()):
                above = [os.pardir] * (len(name) - len(name.lstrip(".")) - 1)
                self._add_module(name.lstrip("."), [os.path.realpath(os.path.join(folder, *above))])
        if references.imports_by_name:
            for each in (folder, *self._roots[:1]):
                self._add_all(self._listing(each).modules.values())
        for name in references.files:
            self._add_named(name, self._cwd)
            self._add_named(name, folder)
        for name in references.config_folders:
            self._add_config_folder(name, folder)

    def _add_root(self, path: str) -> None:
        root = os.path.realpath(os.path.join(self._cwd, path))
        if root not in self._roots and not is_installed(root) and os.path.isdir(root):
            self._roots.append(root)
            listing = self._listing(root)
            self._local |= {*listing.modules, *listing.folders} - {"nblaunch"}
            self._unfollowed += self._followed
            self._followed = []

    def _add_module(self, name: str, roots: Sequence[str]) -> None:
        """As Python looks for it. A package with an `__init__.py` is added with all its files."""
        for part in name.split("."):
            namespaces = []
            for listing in map(self._listing, roots):
                folder = listing.folders.get(part)
                if folder and "__init__" in self._listing(folder).modules:
                    self._add_package(folder)
                    return
                if part in listing.modules:
                    self._add(listing.modules[part], "python")
                    return
                namespaces += [folder] if folder else []
            roots = namespaces
        for root in roots:  # the name of one of its modules may be made up at run time
            self._add_all(self._listing(root).modules.values())

    def _add_package(self, folder: str) -> None:
        if folder not in self._packages and len(self._packages) < _MAX_FOLDERS:
            self._packages.add(folder)
            if _NOT_OF_A_PACKAGE.isdisjoint((listing := self._listing(folder)).files):
                self._add_all(listing.modules.values())
                for inner in listing.folders.values():
                    self._add_package(inner)

    def _add_config_folder(self, name: str, base: str) -> None:
        folder = os.path.realpath(os.path.join(base, name))
        # In the project's own folder, the folders below are data and outputs.
        pattern = "*.yaml" if f"{self._cwd}/".startswith(f"{folder}/") else "**/*.yaml"
        for file in itertools.islice(
            glob.iglob(pattern, root_dir=folder, recursive=True), MAX_FILES
        ):
            self._add_named(file, folder)

    def _add_named(self, name: str, base: str, flag: str = "") -> None:
        if not (language := language_of(name)) or (name, base, flag) in self._tried:
            return
        self._tried.add((name, base, flag))
        folder, pattern = os.path.split(os.path.normpath(os.path.join(base, name)))
        if "*" in pattern:
            names = sorted(fnmatch.filter(self._listing(folder).files, pattern))
        else:
            names = [pattern] if os.path.isfile(f"{folder}/{pattern}") else []
        for path in (canonical(f"{folder}/{each}") for each in names):
            if not is_installed(path) and (language != "config" or self._is_config(path, flag)):
                self._add(path, language)

    def _is_config(self, path: str, flag: str) -> bool:
        *folders, name = os.path.relpath(path, self._cwd).split(os.sep)
        is_hidden = any(part.startswith(".") and part != os.pardir for part in (*folders, name))
        is_output = self._output not in (None, self._cwd) and path.startswith(f"{self._output}/")
        is_the_machines = path.startswith(_SYSTEM_FOLDERS) and folders[:1] == [os.pardir]
        if is_hidden or is_output or is_the_machines or _HOLDS_SECRETS.search(name):
            return False
        if not name.lower().endswith(".json"):
            return True
        words = " ".join([flag, *folders[-1:], name])
        is_data = _DATA_NAME.search(words) and not _CONFIG_NAME.search(words)
        return not is_data and _is_one_object(read_source(path))

    def _add_all(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._add(path, "python")

    def _add(self, path: str, language: Language) -> None:
        if path in self.files or path in self._known:
            return
        is_full = len(self.files) >= MAX_FILES or self._size >= MAX_BYTES
        file = None if is_full else read_source(path)
        if is_full or (file and len(file.data) > MAX_FILE_BYTES):
            self.too_large.add(path)
        elif file:
            self.files[path] = file
            self._size += len(file.data)
            self._unfollowed.append((file.references(language), path.rpartition(os.sep)[0]))

    def _listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = list_folder(folder) or _EMPTY
        return self._listings[folder]


def _is_one_object(file: SourceFile | None) -> bool:
    try:
        return file is not None and isinstance(json.loads(file.data), dict)
    except (ValueError, RecursionError):
        return False
