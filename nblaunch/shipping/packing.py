"""Writes a cell or a function, with all that it reaches, into a folder that a rank can run."""

from __future__ import annotations

import builtins
import contextlib
import linecache
import os
import site
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping import bytecode, definitions
from nblaunch.shipping.arrival import VALUES
from nblaunch.shipping.buffers import Outgoing
from nblaunch.shipping.contents import (
    CELL,
    Contents,
    imported_packages,
    local_modules,
    shipped_text,
)
from nblaunch.shipping.obstacles import Unsendable
from nblaunch.shipping.pickling import Pickler, weigh
from nblaunch.shipping.reach import Read, reach
from nblaunch.shipping.sources import Sources
from nblaunch.shipping.syntax import check_cell, compile_node, parse_cell

__all__ = [
    "check_cell",
    "imported_packages",
    "local_modules",
    "pack_cell",
    "pack_function",
    "shipped_text",
]

_MODULE_ATTRIBUTES = frozenset(
    f"__{name}__"
    for name in (
        *("annotations", "builtin", "builtins", "cached", "doc"),
        *("file", "loader", "name", "package", "spec"),
    )
)
_REBUILDERS = [f"{__package__}.{name}" for name in ("arrays", "definitions", "standins")]
_PLAIN = (ModuleType, str, bytes, int, float, type(None))  # they lead to no function of a notebook


def pack_cell(
    source: str,
    namespace: Mapping[str, Any],
    folder: Path,
    *,
    future_flags: int = 0,
    earlier: Sequence[Path] = (),
    held: Collection[str] = (),
) -> None:
    """Ship a cell, with the names that it reads from `namespace`.

    For ranks that live on, `earlier` are the folders of the cells before this one, and `held` are
    the names that those cells are known to have assigned.
    """
    tree = parse_cell(source, future_flags)
    found = reach(tree)
    before = [Contents.read(old) for old in earlier]
    reads = [
        *found.reads,
        *(Read(name, frozenset(), False) for old in before for name in old.reads_later),
    ]
    reads = [read for read in reads if read.name not in held]
    perhaps_held = {name for old in before for name in old.assigns}
    contents = Contents(
        future_flags=future_flags, assigns=sorted(found.assigns), reads_later=sorted(found.later)
    )
    with _packer(folder, namespace, contents, earlier) as packer:
        (folder / CELL).write_text(source, encoding="utf-8")
        packer.note_code(compile_node(tree, CELL))
        packer.doubtful = found.assigns | perhaps_held
        for read, assigned in zip(reads, _assigned_from_then_on(reads, namespace), strict=True):
            packer.assigned = assigned.union(held)
            certain = read.certain and read.name not in perhaps_held
            if read.name not in packer.sent and (names := packer.choose([read.name], certain)):
                packer.add(read.name, names[read.name], names)


def pack_function(function: Callable[..., Any], args: Sequence[Any], folder: Path) -> None:
    """Ship a call of `function(*args)`."""
    space = getattr(function, "__globals__", {})
    namespace = space if space.get("__name__") == "__main__" else vars(sys.modules["__main__"])
    with _packer(folder, namespace, Contents(function=True)) as packer:
        code = getattr(function, "__code__", None)
        lines = linecache.getlines(code.co_filename) if code else []
        (folder / CELL).write_text("".join(lines), encoding="utf-8")
        if code and lines:
            packer.sources.files[code.co_filename] = CELL
        packer.add(getattr(function, "__name__", "function"), function, function)
        packer.add("args", tuple(args), tuple(args))


def _assigned_from_then_on(
    reads: Sequence[Read], namespace: Mapping[str, Any]
) -> list[frozenset[str]]:
    """For each read, what the cell has surely assigned at it and at every later one.

    A function of the kernel is pickled once, at the first read that leads to it. It can do without
    a global only if that holds for whichever later read leads to it again.
    """
    common: frozenset[str] | None = None
    result = []
    for read in reversed(reads):
        if not issubclass(type(namespace.get(read.name)), _PLAIN):
            common = read.assigned if common is None else common & read.assigned
        result.append(common or frozenset())
    return result[::-1]


class _Packer(Pickler):
    def __init__(
        self, file: Any, namespace: Mapping[str, Any], folder: Path, contents: Contents
    ) -> None:
        self.outgoing = Outgoing()
        super().__init__(file, namespace, self.outgoing)
        self.contents = contents
        self.sources = Sources(folder)
        self.assigned: frozenset[str] = frozenset()  # by the cell, before a function can read them
        self.doubtful: frozenset[str] = frozenset()  # perhaps so
        self.sent: set[str] = set()
        self.modules: set[str] = set()  # sent as values
        self.imports: set[str] = set()
        self.attributes: set[str] = set()

    def add(self, name: str, value: Any, pickled: Any) -> None:
        try:
            self.send(pickled)
        except Unsendable as error:
            raise LaunchError(_refusal(error, name, value)) from None
        self.contents.pickles += 1

    def choose(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        """The values to send. One that may not be needed stays behind if it cannot be sent."""
        chosen = {}
        for name in names:
            if name == "display" and name not in self.namespace and hasattr(builtins, name):
                chosen[name] = definitions.display
            elif name in self.namespace and not _is_injected(name, self.namespace[name]):
                value = self.namespace[name]
                try:
                    if not certain and name not in self.sent:
                        weigh(value, self.namespace)
                    chosen[name] = value
                except Unsendable as error:
                    self.contents.left_out[name] = _refusal(error, name, value)
        self.sent.update(chosen)
        return chosen

    def carried(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        # Modules go in any case: a method such as __setstate__ runs before the cell does.
        wanted = [
            name
            for name in names
            if name not in self.assigned or type(self.namespace.get(name)) is ModuleType
        ]
        return {
            name: value
            for each in wanted
            for name, value in self.choose([each], certain and each not in self.doubtful).items()
        }

    def token(self, kind: type, tracked: str) -> str:
        definitions.sent[tracked] = kind
        if kind.__module__ == "__main__":
            self.sources.add_class(kind)
        return tracked

    def source_file(self, code: CodeType) -> str | None:
        self.note_code(code)
        return None if _is_installed(code.co_filename) else self.sources.add_code(code)

    def note_code(self, code: CodeType) -> None:
        self.imports.update(bytecode.names_used(bytecode.nested(code), bytecode.IMPORTS))
        self.attributes.update(name for part in bytecode.nested(code) for name in part.co_names)

    def reduce_module(self, module: ModuleType) -> Any:
        self.modules.add(module.__name__)
        return super().reduce_module(module)

    def reduce_function(self, function: FunctionType) -> Any:
        self.imports.add(function.__module__ or "")
        return super().reduce_function(function)

    def reduce_class(self, kind: type) -> Any:
        self.imports.add(kind.__module__)
        return super().reduce_class(kind)

    def submodules(self) -> list[str]:
        """Those that code may reach as attributes, since `import a.b` binds the name `a` alone."""
        found, parents = [], sorted(self.modules)
        while parents:
            children = (f"{parent}.{name}" for parent in parents for name in self.attributes)
            parents = sorted(child for child in children if child in sys.modules)
            found += parents
        return found


@contextlib.contextmanager
def _packer(
    folder: Path, namespace: Mapping[str, Any], contents: Contents, earlier: Sequence[Path] = ()
) -> Iterator[_Packer]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / VALUES).open("wb") as file:
            packer = _Packer(file, namespace, folder, contents)
            yield packer
        packer.outgoing.write(folder, earlier)
        modules = (packer.imports | packer.modules).difference(_REBUILDERS)
        packages = {name.partition(".")[0] for name in modules}
        contents.packages = sorted(packages - {"", "__main__", "builtins", "cloudpickle"})
        contents.submodules = packer.submodules()
        contents.sources = [name for name in packer.sources.files.values() if name != CELL]
        contents.classes = packer.sources.classes()
        contents.path_before, contents.path_after = _path_additions()
        contents.write(folder)
    except OSError as error:
        raise LaunchError(
            f"The code and its values could not be written to {folder}: {error.strerror}. "
            "Make room there, or set NBLAUNCH_HOME to another folder."
        ) from None


def _refusal(error: Unsendable, name: str, value: Any) -> str:
    place = error.describe(name, value)
    return f"{place}, and cannot be sent to the ranks. {error.obstacle.advice}"


def _is_injected(name: str, value: Any) -> bool:
    """Whether Python or IPython put the name there, so that a rank has its own or needs none."""
    if name in ("exit", "quit", "get_ipython"):
        return str(getattr(value, "__module__", "")).startswith("IPython.")
    if name == "open":
        return getattr(value, "__wrapped__", None) is builtins.open
    return name in _MODULE_ATTRIBUTES


def _is_installed(path: str) -> bool:
    """Whether a file or folder belongs to this Python, which another Python must not import."""
    library = os.path.dirname(os.__file__)
    roots = (library, *site.getsitepackages(), site.USER_SITE)
    zipped = path.endswith(".zip") and os.path.dirname(path) == os.path.dirname(library)
    return zipped or any(root and f"{path}/".startswith(f"{root}/") for root in roots)


def _path_additions() -> tuple[list[str], list[str]]:
    """The user's own entries of sys.path: those before the installed packages, and those after."""
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    packages = site.getsitepackages()
    split = next((i for i, entry in enumerate(entries) if entry in packages), len(entries))
    before = dict.fromkeys(e for e in (*entries[:split], os.getcwd()) if not _is_installed(e))
    return list(before), [e for e in entries[split:] if not _is_installed(e) and e not in before]
