"""Writes a cell or a function, with the notebook's values that it needs, into a code folder."""

from __future__ import annotations

import builtins
import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping import bytecode, definitions, library_settings, patches, trackers
from nblaunch.shipping.bulky import bulky_values
from nblaunch.shipping.contents import CELL, NO_HISTORY, CodeManifest, GroupHistory
from nblaunch.shipping.dataflow import NameRead, analyze_cell
from nblaunch.shipping.global_hooks import KernelHooks
from nblaunch.shipping.lookups import Lookups
from nblaunch.shipping.pickle_files import PickleFiles, share_pickles
from nblaunch.shipping.placeholders import ValueKind
from nblaunch.shipping.rank_pickling import RankPickler, check_sendable, check_sendable_unnamed
from nblaunch.shipping.search_path import is_installed, path_additions
from nblaunch.shipping.sources import SourceCollector
from nblaunch.shipping.syntax import compile_node, parse_cell
from nblaunch.shipping.unsendable import UnsendableError
from nblaunch.shipping.variables import is_plain
from nblaunch.system.disk_errors import explain

_MODULE_ATTRIBUTES = {
    *vars(ModuleType("empty")),
    *("__annotations__", "__builtin__", "__builtins__", "__cached__", "__file__"),
}
_HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out")  # IPython's inputs and outputs
_PLAIN = (ModuleType, str, bytes, int, float, type(None))  # they lead to no function of a notebook


def pack_cell(
    source: str,
    namespace: Mapping[str, Any],
    folder: Path,
    *,
    future_flags: int = 0,
    history: GroupHistory = NO_HISTORY,
    with_buffers: bool = True,
) -> None:
    """Ships a cell, with the names that it reads from `namespace`."""
    tree = parse_cell(source, future_flags)
    usage = analyze_cell(tree)
    manifest = CodeManifest(
        future_flags=future_flags, assigns=sorted(usage.assigns), rebinds=usage.rebinds
    )
    with _packing(folder, namespace, manifest, history, with_buffers) as packer:
        (folder / CELL).write_text(source, encoding="utf-8")
        code = compile_node(tree, CELL)
        packer.record_imports(code)
        packer.lookups.add_cell(tree, code)
        packer.reads_later |= usage.reads_later
        packer.add_globals(usage.reads)


def pack_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    folder: Path,
    *,
    history: GroupHistory = NO_HISTORY,
    with_buffers: bool = True,
) -> None:
    """Ships a call of `function(*args)`."""
    scope = getattr(function, "__globals__", {})
    namespace = scope if scope.get("__name__") == "__main__" else definitions.main_namespace()
    # The ranks of a group may be of an earlier release, which expects the function first.
    bulky = bulky_values(function, args) if history is NO_HISTORY else []
    manifest = CodeManifest(function=True, before_function=len(bulky))
    with _packing(folder, namespace, manifest, history, with_buffers) as packer:
        (folder / CELL).touch()
        if code := getattr(function, "__code__", None):
            packer.sources.files[code.co_filename] = CELL
            packer.sources.add_code(code)
        for name, value in bulky:
            packer.add(name, value, value)
        packer.add(getattr(function, "__name__", "function"), function, function)
        packer.add("args", tuple(args), tuple(args))


@contextlib.contextmanager
def _packing(
    folder: Path,
    namespace: Mapping[str, Any],
    manifest: CodeManifest,
    history: GroupHistory,
    with_buffers: bool,
) -> Iterator[_Packer]:
    """Yields a packer to add values to, and then completes the folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(PickleFiles(folder, "wb")) as files:
            packer = _Packer(files, namespace, manifest, history)
            yield packer
            packer.add_implicit()
        if with_buffers:
            packer.buffers.write(folder)
            share_pickles(folder)
        packer.sources.write(folder)
        packer.write_manifest(folder)
    except OSError as error:
        raise LaunchError(
            f"The code and its values could not be written to {folder}: {explain(error)}"
        ) from None


class _Packer(RankPickler):
    """Chooses which of the kernel's globals go to the ranks, and records what their code uses."""

    def __init__(
        self,
        files: PickleFiles,
        namespace: Mapping[str, Any],
        manifest: CodeManifest,
        history: GroupHistory,
    ) -> None:
        super().__init__(files, namespace)
        self.sources = SourceCollector()
        self.lookups = Lookups(namespace)
        self.reads_later: set[str] = set()
        self._files, self._manifest, self._held = files, manifest, history.held
        self._earlier = [CodeManifest.read(folder) for folder in history.folders]
        self._assigned = history.held  # by the time that a function can read them
        self._maybe_held = {name for cell in self._earlier for name in cell.assigns}
        self._certain = True  # whether the value that is being pickled is surely needed
        self._unnamed = False  # whether no name or string in the code has led to that value
        self._sent: set[str] = set()
        self._values: list[Any] = []  # that were added
        self._modules: set[str] = set()  # sent as values
        self._imports: set[str] = set()
        self._attributes: set[str] = set()
        self._stored: set[str] = set()  # those of them that the code assigns

    def add_globals(self, reads: Sequence[NameRead]) -> None:
        if self._earlier and self.lookups.may_miss:
            absent = {read.name for read in reads if read.name not in self.namespace}
            self._manifest.deleted = sorted(absent - _MODULE_ATTRIBUTES)
        # A function that a group's ranks have from an earlier cell must see today's values too.
        later = {name for cell in self._earlier for name in cell.reads_later}
        reads = [*reads, *(NameRead(name, frozenset(), False) for name in sorted(later))]
        reads = [read for read in reads if read.name not in self._held]
        for read, assigned in _with_lasting_assignments(reads, self.namespace):
            self._assigned, self._certain = assigned | self._held, read.certain
            self._add_global(read.name, read.certain)

    def add(self, name: str, value: Any, content: Any) -> None:
        """Pickles `content` into the next file. An error speaks of it as `value`, called `name`."""
        self._files.open_next()
        try:
            self.send(content)
        except UnsendableError as error:
            raise LaunchError(_error_message(error, name, value)) from None
        self._values.append(value)
        self.tensors.locate_new(name, value)
        self._manifest.copied_trackers += trackers.notices_for(self.trackers, name, value)
        self.trackers.clear()

    def add_implicit(self) -> None:
        """Adds what the code can reach without naming it. `running` relies on this order."""
        self._assigned, self._certain = self._held, False
        if (hooks := KernelHooks()).tables:
            for name, hook in hooks.named():
                self.add(name, hook, hook)
            self.add("<global hooks>", hooks, hooks)
        reads_any = self.lookups.any_name or any(cell.reads_any_name for cell in self._earlier)
        self._manifest.reads_any_name = reads_any
        if reads_any:
            values = [*self._values, *(self.namespace[name] for name in self._sent)]
            for name in self.lookups.spelled_out(self._other_names(), values):
                self._add_global(name, certain=False)
        if self.tensors.computed:
            self.add("<autograd graphs>", None, self.tensors)
        if reads_any:
            self._unnamed = True
            # Plain values go first, since a rank that cannot load one value loads no later one.
            for name in sorted(self._other_names(), key=lambda n: not is_plain(self.namespace[n])):
                if names := self._select(name, certain=False):
                    self.add(name, names[name], names)
                    self._manifest.unnamed.append(name)

    def _other_names(self) -> list[str]:
        """Returns the user's globals that the ranks would not have so far."""
        names = [name for name in list(self.namespace) if type(name) is str]
        return [
            n for n in names if not (n in self._sent or n in self._held or _HISTORY.fullmatch(n))
        ]

    def _add_global(self, name: str, certain: bool) -> None:
        if name not in self._sent and (names := self._select(name, certain)):
            self.add(name, names[name], names)

    def write_manifest(self, folder: Path) -> None:
        manifest = self._manifest
        # The pickles name the modules of this package, but the user's code does not import them.
        modules = [m for m in self._imports | self._modules if not m.startswith(f"{__package__}.")]
        packages = {name.partition(".")[0] for name in modules}
        manifest.packages = sorted(packages - {"", "__main__", "builtins", "cloudpickle"})
        manifest.pickles = self._files.count
        manifest.submodules = self._submodules()
        manifest.sources = [name for name in self.sources.files.values() if name != CELL]
        manifest.classes = self.sources.classes
        manifest.reads_later = sorted(self.reads_later)
        manifest.path_before, manifest.path_after = path_additions()
        manifest.left_out = {n: why for n, why in manifest.left_out.items() if n not in self._sent}
        if self.lookups.may_miss or manifest.reads_any_name:
            missable = (*manifest.left_out, *manifest.unnamed)
            manifest.kinds = {name: ValueKind.of(self.namespace[name]) for name in missable}
        manifest.settings = library_settings.changed_settings()
        manifest.seed = library_settings.manual_seed()
        names = self._attributes | self._modules
        manifest.copied_trackers += trackers.notices_for_active_runs(manifest, names)
        manifest.patches = list(patches.notices_for_patches(self.namespace, manifest, self._stored))
        manifest.write(folder)

    def names_looked_up(self, code: CodeType) -> list[str]:
        self.lookups.add_function(code)
        return super().names_looked_up(code)

    def select_globals(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        selected: dict[str, Any] = {}
        for name in names:
            self.reads_later.add(name)
            # Modules go in any case: a method such as __setstate__ runs before the cell does.
            if name not in self._assigned or type(self.namespace.get(name)) is ModuleType:
                needed = certain and self._certain and name not in self._manifest.assigns
                selected |= self._select(name, needed)
        return selected

    def _select(self, name: str, certain: bool) -> dict[str, Any]:
        """Returns the name with its value, or an empty dict if it is not to be sent.

        A value that may not be needed is left out if it cannot be pickled.
        """
        if name == "display" and name not in self.namespace and hasattr(builtins, name):
            return {name: definitions.display}
        if name not in self.namespace or _is_injected(name, value := self.namespace[name]):
            return {}
        try:
            if name not in self._sent and self._unnamed:
                check_sendable_unnamed(name, self.namespace)
            elif name not in self._sent and (not certain or name in self._maybe_held):
                check_sendable(value, self.namespace)
        except UnsendableError as error:
            self._manifest.left_out.setdefault(name, _error_message(error, name, value))
            return {}
        self._sent.add(name)
        return {name: value}

    def class_token(self, kind: type, tracking_id: str) -> str:
        definitions.sent_classes[tracking_id] = kind
        if self.is_current(kind):
            self.sources.add_class(kind)
        return tracking_id

    def source_file(self, code: CodeType) -> str | None:
        self.record_imports(code)
        return None if is_installed(code.co_filename) else self.sources.add_code(code)

    def record_imports(self, code: CodeType) -> None:
        self._imports.update(bytecode.names_used(bytecode.nested(code), bytecode.IMPORTS))
        self._stored.update(bytecode.names_used(bytecode.nested(code), bytecode.SETS_ATTRIBUTE))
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
        """Returns the modules that code may use as attributes: `import a.b` binds only `a`."""
        found, parents = [], sorted(self._modules)
        while parents:
            children = (f"{parent}.{name}" for parent in parents for name in self._attributes)
            parents = sorted(child for child in children if child in sys.modules)
            found += parents
        return found


def _with_lasting_assignments(
    reads: Sequence[NameRead], namespace: Mapping[str, Any]
) -> list[tuple[NameRead, frozenset[str]]]:
    """Pairs each read with the names that are surely assigned at it and at every later read.

    A function of the kernel is pickled once, at the first read that leads to it. It can do without
    a global only if that holds for whichever later read leads to it again.
    """
    common: frozenset[str] | None = None
    result = []
    for read in reversed(reads):
        if not issubclass(type(namespace.get(read.name)), _PLAIN):
            common = read.assigned if common is None else common & read.assigned
        result.append((read, common or frozenset()))
    return result[::-1]


def _error_message(error: UnsendableError, name: str, value: Any) -> str:
    return f"{error.describe(name, value)}, and cannot be sent to the ranks. {error.reason.advice}"


def _is_injected(name: str, value: Any) -> bool:
    """Whether Python or IPython defined the name, so that a rank has its own or needs none."""
    if name in ("exit", "quit", "get_ipython"):
        return str(getattr(value, "__module__", "")).startswith("IPython.")
    if name == "open":
        return getattr(value, "__wrapped__", None) is builtins.open
    return name in _MODULE_ATTRIBUTES
