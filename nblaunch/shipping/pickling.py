"""cloudpickle, changed so that the notebook's functions share one namespace where they arrive."""

from __future__ import annotations

import enum
import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nblaunch.shipping import arrays, bytecode, definitions, standins
from nblaunch.shipping.buffers import Outgoing
from nblaunch.shipping.obstacles import Obstacle, Unsendable, obstacle_of, unforeseen

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Subclasses decide which globals go along with a function, by `carried`."""

    def __init__(self, file: Any, namespace: Mapping[str, Any], buffers: Outgoing | None) -> None:
        super().__init__(file, protocol=5)
        self.namespace = namespace
        self.buffers = buffers  # without it, tensors and arrays go into the pickle itself
        self._singletons = standins.singletons()
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}
        self._other_globals: dict[int, dict[str, Any]] = {}
        self._cells: dict[int, CellType] = {}
        self._latest: Any = None

    def carried(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        """Those of the notebook's globals that are to go along. `certain`: code does read them."""
        return {}

    def shares(self, kind: type) -> bool:
        """Whether the receiver's class of the same name, if it has one, stands for this one."""
        return False

    def token(self, kind: type, tracked: str) -> str:
        """What makes copies of a class one class where they arrive."""
        return tracked

    def source_file(self, code: CodeType) -> str | None:
        """Where the code's source will lie, within the folder."""
        return None

    def send(self, value: Any) -> None:
        self._latest = value
        try:
            self.dump(value)
        except (Unsendable, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not error.filename:
                raise  # the disk's fault, not the value's
            raise unforeseen(self._latest, error) from None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._singletons:
            return self._singletons[id(value)]
        if kind not in self._reducers:
            self._reducers[kind] = self._choose_reducer(kind)
        self._latest = value
        reducer = self._reducers[kind]
        return reducer(value) if reducer else NotImplemented

    def _choose_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        name = f"{kind.__module__}.{kind.__qualname__}"
        if issubclass(kind, type):
            return self.reduce_class
        if obstacle := self.obstacle(kind):
            return partial(_refuse, obstacle)
        if issubclass(kind, ModuleType):
            return self.reduce_module
        if self.buffers and name in arrays.REDUCERS:
            return partial(arrays.REDUCERS[name], buffers=self.buffers)
        own: dict[type, Callable[[Any], Any]] = {
            FunctionType: self.reduce_function,
            CodeType: self.reduce_code,
            CellType: lambda cell: (definitions.make_cell, _contents(cell)),
        }
        return own.get(kind) or standins.REDUCERS.get(name)

    def obstacle(self, kind: type) -> Obstacle | None:
        return obstacle_of(kind)

    def reduce_module(self, module: ModuleType) -> Any:
        # cloudpickle's table has the plain type alone, and lazy modules are of subclasses.
        return self.dispatch_table[ModuleType](module)

    def reduce_code(self, code: CodeType) -> Any:
        arguments = marshal.dumps(code), definitions.PYTHON, self.source_file(code)
        return definitions.make_code, arguments

    def reduce_function(self, function: FunctionType) -> Any:
        if _importable(function):
            return NotImplemented
        if compiled := standins.reduce_compiled(function):
            return compiled
        code, space = function.__code__, function.__globals__
        read = bytecode.names_used(bytecode.nested(code), bytecode.READS)
        home: str | dict[str, Any] | None
        if space is self.namespace or space is vars(sys.modules["__main__"]):
            written = bytecode.names_used(bytecode.nested(code), bytecode.WRITES)
            hints = [*written, *bytecode.names_quoted(code), *_quoted_types(function)]
            home, names = None, self.carried([n for n in read if n not in written], True)
            names |= self.carried(hints, False) | self._own_name(function)
        elif _is_module_namespace(space):
            home, names = space["__name__"], {}
        else:
            home = self._other_globals.setdefault(id(space), {"__name__": space.get("__name__")})
            names = {name: space[name] for name in read if name in space}
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        cells = function.__closure__ or ()
        # The cells start empty, since what they hold may lead back to this function.
        arguments = code, home, tuple(self._cells.setdefault(id(c), CellType()) for c in cells)
        state = names, attributes, [_contents(cell) for cell in cells]
        return definitions.make_function, arguments, state, None, None, definitions.fill_function

    def reduce_class(self, kind: type) -> Any:
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        make, (*arguments, tracked, extra), contents, _, _, fill = reduced
        members = {}
        if issubclass(kind, enum.Enum):
            members = {member.name: _attributes(member) for member in kind}
        else:  # cloudpickle would give slotted instances a __dict__, which the original has not
            arguments[-1]["__qualname__"] = kind.__qualname__
            if "__slots__" in vars(kind) and not issubclass(kind, tuple):
                arguments[-1]["__slots__"] = vars(kind)["__slots__"]
        shared = kind.__qualname__ if self.shares(kind) else None
        recipe = shared, tracked, make, (*arguments, self.token(kind, tracked), extra)
        names = self.carried(_quoted_types(kind), False) | self._own_name(kind)
        state = names, members, fill, contents
        return definitions.make_class, recipe, state, None, None, definitions.fill_class

    def _own_name(self, definition: Any) -> dict[str, Any]:
        """Plain pickle, as in `torch.save`, finds a definition by its name in `__main__`."""
        if definitions.look_up(self.namespace, definition.__qualname__) is not definition:
            return {}
        name = definition.__qualname__.partition(".")[0]
        return {name: self.namespace[name]}


class _Scale:
    """A file that only counts."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def weigh(value: Any, namespace: Mapping[str, Any]) -> int:
    """The bytes that a value would take, its functions' globals aside. Raises Unsendable."""
    scale, buffers = _Scale(), Outgoing()
    Pickler(scale, namespace, buffers).send(value)
    return scale.size + buffers.size


def _refuse(obstacle: Obstacle, value: Any) -> Any:
    raise Unsendable(value, obstacle)


def _contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # it is empty
        return ()


def _importable(function: FunctionType) -> bool:
    module = sys.modules.get(function.__module__)
    if module is None or not _by_reference(function.__module__):
        return False
    first = function.__qualname__.partition(".")[0]
    found = definitions.look_up({first: getattr(module, first, None)}, function.__qualname__)
    return found is function


def _is_module_namespace(space: dict[str, Any]) -> bool:
    module = sys.modules.get(space.get("__name__", ""))
    return getattr(module, "__dict__", None) is space and _by_reference(space["__name__"])


def _by_reference(module: str) -> bool:
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def _quoted_types(definition: Any) -> list[str]:
    """The names that `typing.get_type_hints` would look up."""
    # Asking a class for annotations that it lacks would add an empty dict to it.
    holder = vars(definition) if isinstance(definition, type) else None
    annotations = definition.__annotations__ if holder is None else holder.get("__annotations__")
    return bytecode.identifiers(annotations.values() if isinstance(annotations, dict) else ())


def _attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}
