"""What goes out to the hosts: nblaunch itself, and the user's files that the job names."""

from __future__ import annotations

import io
import itertools
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from nblaunch.shipping.contents import Contents, files_of, local_modules, shipped_text
from nblaunch.supervisor.environment import CARRIED
from nblaunch.supervisor.order import Order

LARGEST = 64 << 20  # bytes in one file or folder; what is larger is data for the hosts to have
_MOST_FILES = 2000  # in one folder
_LIBRARY = ("nblaunch", *CARRIED, "pynvml", "yaml")  # the last two are for a node's plan
_NAMES_MORE = (".py", ".sh", ".bash", ".slurm", ".sbatch", ".yaml", ".yml", ".toml")
_WORD = re.compile(r"[\w./+-]+")
_QUOTED = re.compile(r"""(?=["']([^"'\n]{1,255})["'])""")
_IMPORTED = re.compile(r"(?:\bfrom|\bimport|\s-m|--module)\s+(\w+)([\w., \t]*)")


def library() -> bytes:
    """Our own source, and the pure Python that it needs, as a zip file."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for spec in filter(None, map(find_spec, _LIBRARY)):
            origin = Path(spec.origin or "")
            top = origin.parent if spec.submodule_search_locations else origin
            for file in _files_in(top):
                if file.suffix != ".so" and "views" not in file.relative_to(top).parts:
                    packed.write(file, file.relative_to(top.parent))
    return archive.getvalue()


class Luggage:
    """The program, and whatever it names in its folder, as far as text tells."""

    def __init__(self, cwd: Path) -> None:
        self.files: set[Path] = set()
        self.too_large: set[Path] = set()
        self._cwd = cwd
        self._unread: list[Path] = []
        self._folders: set[Path] = set()
        self._packages: set[tuple[str, Path]] = set()

    def take_named(self, name: str, roots: list[Path], folders: bool) -> None:
        """An absolute path outside the job's folder is taken to be the hosts' own."""
        for root in roots:
            path = Path(os.path.normpath(root / name))
            inside = self._cwd in path.parents
            if os.path.isabs(name) and (not inside or _hides(path.relative_to(self._cwd).parts)):
                return
            if os.path.isfile(path):
                self.take(path)
            elif folders and inside and os.path.isdir(path):
                self._take_folder(path)

    def take(self, file: Path, is_code: bool = False) -> None:
        if file in self.files or not (os.path.isfile(file) and os.access(file, os.R_OK)):
            return
        if file.stat().st_size > LARGEST:
            self.too_large.add(file)
            return
        self.files.add(file)
        if is_code or file.suffix in _NAMES_MORE:
            self._unread.append(file)

    def read(self, text: str, roots: list[Path]) -> None:
        for name in set(_QUOTED.findall(text)):
            self.take_named(name, roots, folders=True)
        for word in {word for word in _WORD.findall(text) if "." in word or "/" in word}:
            parts = word.split("/")  # `$ROOT/configs/a.yaml` may be any of its tails
            for start in range(1 if _hides(parts) else len(parts)):
                self.take_named("/".join(parts[start:]), roots, folders=False)
        for first, more in set(_IMPORTED.findall(text)):
            for package, root in itertools.product([first, *re.findall(r",\s*(\w+)", more)], roots):
                if (package, root) not in self._packages:
                    self._packages.add((package, root))
                    for file in files_of(package, [root]):
                        self.take(file)

    def complete(self) -> Luggage:
        """Take what the files that have been taken name in their turn."""
        while self._unread:
            file = self._unread.pop()
            self.read(file.read_text(errors="replace"), [self._cwd, file.parent])
        return self

    def _take_folder(self, folder: Path) -> None:
        if folder not in self._folders:
            self._folders.add(folder)
            files = list(itertools.islice(_files_in(folder), _MOST_FILES + 1))
            if len(files) > _MOST_FILES or sum(f.stat().st_size for f in files) > LARGEST:
                self.too_large.add(folder)
            else:
                for file in files:
                    self.take(file)


def _hides(parts: Sequence[str]) -> bool:
    """For a notebook in the home folder, `~/.ssh/key` would else pass for one of its files."""
    return any(part.startswith(".") and part.strip(".") for part in parts)


def pack(order: Order) -> Luggage:
    target, options = order.spec.target, order.spec.options
    luggage = Luggage(cwd := Path(os.path.normpath(order.plan.cwd)))
    if target.shipped:
        for file in local_modules(order.run.code):
            luggage.take(file)
        luggage.read(shipped_text(order.run.code), [cwd, *Contents.read(order.run.code).path])
    elif target.source:
        luggage.read(target.source, [cwd])
    elif target.form == "module":
        luggage.read(f"import {target.entry}", [cwd])
    elif program := order.plan.entry if target.form == "command" else target.entry:
        luggage.take(Path(os.path.normpath(cwd / program)), is_code=True)
        luggage.read(f"import {program}", [cwd])
    if options.config_file:
        luggage.take(Path(os.path.normpath(cwd / os.path.expanduser(options.config_file))))
    values = (*options.env.values(), *map(str, options.params.values()))
    for word in (*target.args, *options.launcher_flags, *values):
        for name in {word, word.partition("=")[2]} - {""}:
            luggage.take_named(name, [cwd], folders=True)
    return luggage.complete()


def _files_in(top: Path) -> Iterator[Path]:
    if os.path.isfile(top):
        yield top
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        yield from filter(os.path.isfile, (Path(folder, name) for name in names))
