"""Decides which of the kernel's names go to the ranks, and notes what their code refers to."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping import bytecode, definitions
from nblaunch.shipping.buffers import Outgoing
from nblaunch.shipping.contents import CELL, Contents, Past
from nblaunch.shipping.importing import is_installed
from nblaunch.shipping.obstacles import Unsendable
from nblaunch.shipping.parts import Parts
from nblaunch.shipping.pickling import Pickler, weigh
from nblaunch.shipping.reach import Read
from nblaunch.shipping.sources import Sources

_MODULE_ATTRIBUTES = frozenset(
    f"__{name}__"
    for name in (
        *("annotations", "builtin", "builtins", "cached", "doc"),
        *("file", "loader", "name", "package", "spec"),
    )
)
_REBUILDERS = [f"{__package__}.{name}" for name in ("arrays", "definitions", "standins")]
_PLAIN = (ModuleType, str, bytes, int, float, type(None))  # they lead to no function of a notebook


class Packer(Pickler):
    def __init__(
        self,
        parts: Parts,
        namespace: Mapping[str, Any],
        contents: Contents,
        past: Past,
    ) -> None:
        self.outgoing = Outgoing()
        super().__init__(parts, namespace, self.outgoing)
        self._parts = parts
        self.sources = Sources()
        self.reads_later: set[str] = set()
        self._contents = contents
        self._before = [Contents.read(old) for old in past.folders]
        self._held = self._assigned = past.held  # by the time that a function can read them
        self._perhaps_held = {name for old in self._before for name in old.assigns}
        self._certain = True  # whether the value that is being pickled is surely needed
        self._sent: set[str] = set()
        self._modules: set[str] = set()  # sent as values
        self._imports: set[str] = set()
        self._attributes: set[str] = set()

    def add_names(self, reads: Sequence[Read]) -> None:
        # A function that living ranks have from an earlier cell must see today's values too.
        later = {name for old in self._before for name in old.reads_later}
        reads = [*reads, *(Read(name, frozenset(), False) for name in sorted(later))]
        reads = [read for read in reads if read.name not in self._held]
        for read, assigned in zip(
            reads, _assigned_from_then_on(reads, self.namespace), strict=True
        ):
            self._assigned, self._certain = assigned | self._held, read.certain
            if read.name not in self._sent and (names := self._choose(read.name, read.certain)):
                self.add(read.name, names[read.name], names)

    def add(self, name: str, value: Any, pickled: Any) -> None:
        self._parts.turn()
        try:
            self.send(pickled)
        except Unsendable as error:
            raise LaunchError(_refusal(error, name, value)) from None

    def finish(self) -> None:
        contents = self._contents
        modules = (self._imports | self._modules).difference(_REBUILDERS)
        packages = {name.partition(".")[0] for name in modules}
        contents.packages = sorted(packages - {"", "__main__", "builtins", "cloudpickle"})
        contents.pickles = self._parts.count
        contents.submodules = self._submodules()
        contents.sources = [name for name in self.sources.files.values() if name != CELL]
        contents.classes = self.sources.classes
        contents.reads_later = sorted(self.reads_later)

    def carried(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        for name in names:
            self.reads_later.add(name)
            # Modules go in any case: a method such as __setstate__ runs before the cell does.
            if name not in self._assigned or type(self.namespace.get(name)) is ModuleType:
                needed = certain and self._certain and name not in self._contents.assigns
                chosen |= self._choose(name, needed)
        return chosen

    def _choose(self, name: str, certain: bool) -> dict[str, Any]:
        """A name with its value, or nothing. One that may not be needed can stay behind."""
        if name == "display" and name not in self.namespace and hasattr(builtins, name):
            return {name: definitions.display}
        if name not in self.namespace or _is_injected(name, value := self.namespace[name]):
            return {}
        try:
            if name not in self._sent and (not certain or name in self._perhaps_held):
                weigh(value, self.namespace)
        except Unsendable as error:
            self._contents.left_out[name] = _refusal(error, name, value)
            return {}
        self._sent.add(name)
        return {name: value}

    def token(self, kind: type, tracked: str) -> str:
        definitions.sent[tracked] = kind
        if definitions.look_up(self.namespace, kind.__qualname__) is kind:
            self.sources.add_class(kind)
        return tracked

    def source_file(self, code: CodeType) -> str | None:
        self.note_code(code)
        return None if is_installed(code.co_filename) else self.sources.add_code(code)

    def note_code(self, code: CodeType) -> None:
        self._imports.update(bytecode.names_used(bytecode.nested(code), bytecode.IMPORTS))
        self._attributes.update(name for part in bytecode.nested(code) for name in part.co_names)

    def reduce_module(self, module: ModuleType) -> Any:
        self._modules.add(module.__name__)
        return super().reduce_module(module)

    def reduce_function(self, function: FunctionType) -> Any:
        self._imports.add(function.__module__ or "")
        return super().reduce_function(function)

    def reduce_class(self, kind: type) -> Any:
        self._imports.add(kind.__module__)
        return super().reduce_class(kind)

    def _submodules(self) -> list[str]:
        """Those that code may reach as attributes, since `import a.b` binds the name `a` alone."""
        found, parents = [], sorted(self._modules)
        while parents:
            children = (f"{parent}.{name}" for parent in parents for name in self._attributes)
            parents = sorted(child for child in children if child in sys.modules)
            found += parents
        return found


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
