"""Extends cloudpickle, so that the notebook's functions share one namespace when loaded."""

import enum
import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nblaunch.compat.pickling import singleton_reductions, split_class_reduction
from nblaunch.shipping import arrays, bytecode, definitions, frames, standins
from nblaunch.shipping.buffers import BufferWriter
from nblaunch.shipping.unsendable import UnsendableError, UnsendableReason, known_reason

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


class NotebookPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the notebook's definitions by value. Subclasses choose the globals that go along."""

    uses_buffers = True  # if false, the memory of tensors and arrays goes into the pickle itself

    def __init__(self, file: Any, namespace: Mapping[str, Any]) -> None:
        super().__init__(file, protocol=5)
        self.namespace = namespace
        self.buffers = BufferWriter()
        self.singletons = singleton_reductions()
        self._object_arrays = arrays.ObjectArrays()
        self._reducer_for: Callable[[type], Any] = cache(self.choose_reducer)
        self._other_globals: dict[int, dict[str, Any]] = {}
        self._cells: dict[int, CellType] = {}

    def select_globals(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        """Returns the globals to send with a definition. `certain`: its code does read `names`."""
        known = [name for name in names if name in self.namespace and not name.startswith("__")]
        return {name: self.namespace[name] for name in known if self.sends_global(name)}

    def names_looked_up(self, code: CodeType) -> list[str]:
        """Returns the globals that a function of the notebook may ask for by a string."""
        return bytecode.names_quoted(code)

    def sends_global(self, name: str) -> bool:
        return False

    def matches_by_name(self, kind: type) -> bool:
        """Whether the receiver is to use its own class of the same name, if it has one."""
        return False

    def class_token(self, kind: type, tracking_id: str) -> str:
        """Returns the key by which the receiver loads all copies of a class as one class."""
        return tracking_id

    def source_file(self, code: CodeType) -> str | None:
        """Returns the name of the file in the code folder that will hold the code's source."""
        return None

    def is_current(self, definition: Any) -> bool:
        """Whether the name of a function or class still refers to it in the notebook."""
        return definitions.look_up(self.namespace, definition.__qualname__) is definition

    def send(self, value: Any) -> None:
        """Pickles a value. Raises UnsendableError, which holds the part that cannot be pickled."""
        self._latest = value
        try:
            self.dump(value)
        except (UnsendableError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not error.filename:
                raise  # the disk's fault, not the value's
            cause = f"{type(error).__name__}: {error}"
            what = f"a {type(self._latest).__name__} that pickle refuses ({cause})"
            raise UnsendableError(self._latest, UnsendableReason(what)) from None

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.singletons:
            return self.singletons[id(value)]
        self._latest = value
        reducer = self._reducer_for(type(value))
        return reducer(value) if reducer else NotImplemented

    def choose_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        name = f"{kind.__module__}.{kind.__qualname__}"
        if issubclass(kind, type):
            return self.reduce_class
        if reason := known_reason(kind):
            raise UnsendableError(self._latest, reason)
        if issubclass(kind, ModuleType):
            return self.reduce_module
        if self.uses_buffers and name == "numpy.ndarray":
            return self._reduce_array
        if self.uses_buffers and name in arrays.REDUCERS:
            return partial(arrays.REDUCERS[name], buffers=self.buffers)
        if self.uses_buffers and arrays.is_array_subclass(kind):
            return arrays.reduce_subclass
        by_type: dict[type, Callable[[Any], Any]] = {
            FunctionType: self.reduce_function,
            CodeType: self.reduce_code,
            CellType: lambda cell: (definitions.make_cell, _cell_contents(cell)),
        }
        return by_type.get(kind) or standins.reducer_for(kind) or frames.reducer_for(kind)

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.kind == "O":
            return self._object_arrays.reduce(array)
        return arrays.reduce_array(array, self.buffers)

    def reduce_module(self, module: ModuleType) -> Any:
        # cloudpickle's table has the plain type alone, and lazy modules are of subclasses.
        return self.dispatch_table[ModuleType](module)

    def reduce_code(self, code: CodeType) -> Any:
        arguments = marshal.dumps(code), definitions.PYTHON, self.source_file(code)
        return definitions.make_code, arguments

    def reduce_function(self, function: FunctionType) -> Any:
        if _is_importable(function):
            return NotImplemented
        if compiled := standins.reduce_compiled(function):
            return compiled
        code, scope = function.__code__, function.__globals__
        read = bytecode.names_used(bytecode.nested(code), bytecode.READS)
        home: str | dict[str, Any] | None
        if scope is self.namespace or scope is definitions.main_namespace():
            written = bytecode.names_used(bytecode.nested(code), bytecode.WRITES)
            maybe_read = [*written, *self.names_looked_up(code), *_quoted_types(function)]
            home, names = None, self.select_globals([n for n in read if n not in written], True)
            names |= self.select_globals(maybe_read, False) | self._own_global(function)
        elif _is_module_namespace(scope):
            home, names = scope["__name__"], {}
        else:
            home = self._other_globals.setdefault(id(scope), {"__name__": scope.get("__name__")})
            read += bytecode.names_quoted(code)
            names = {name: scope[name] for name in read if name in scope}
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        cells = function.__closure__ or ()
        # The cells start empty, since what they hold may lead back to this function.
        arguments = code, home, tuple(self._cells.setdefault(id(c), CellType()) for c in cells)
        state = names, attributes, [_cell_contents(cell) for cell in cells]
        return definitions.make_function, arguments, state, None, None, definitions.fill_function

    def reduce_class(self, kind: type) -> Any:
        reduction = super().reducer_override(kind)
        if reduction is NotImplemented or len(reduction) == 2:  # it is sent by reference
            return reduction
        make, arguments, tracking_id, extra, body, fill = split_class_reduction(kind, reduction)
        members = {m.name: _attributes(m) for m in kind} if issubclass(kind, enum.Enum) else {}
        qualname = kind.__qualname__ if self.matches_by_name(kind) else None
        token = self.class_token(kind, tracking_id)
        names = self.select_globals(_quoted_types(kind), False) | self._own_global(kind)
        arguments = qualname, tracking_id, make, (*arguments, token, extra)
        state = names, members, fill, body
        return definitions.make_class, arguments, state, None, None, definitions.fill_class

    def _own_global(self, definition: Any) -> dict[str, Any]:
        """Returns the global under which plain pickle, as in `torch.save`, finds a definition."""
        name = definition.__qualname__.partition(".")[0]
        return {name: self.namespace[name]} if self.is_current(definition) else {}


class ByteCounter:
    """A file that only counts the bytes that are written to it."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def pickled_size(value: Any, namespace: Mapping[str, Any]) -> int:
    """Returns a value's size in bytes, without its functions' globals. Raises UnsendableError."""
    counter = ByteCounter()
    pickler = NotebookPickler(counter, namespace)
    pickler.send(value)
    return counter.size + pickler.buffers.size


def _cell_contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # it is empty
        return ()


def _is_importable(function: FunctionType) -> bool:
    module = sys.modules.get(function.__module__)
    if module is None or not _is_sent_by_reference(function.__module__):
        return False
    first = function.__qualname__.partition(".")[0]
    found = definitions.look_up({first: getattr(module, first, None)}, function.__qualname__)
    return found is function


def _is_module_namespace(scope: dict[str, Any]) -> bool:
    module = sys.modules.get(scope.get("__name__", ""))
    return getattr(module, "__dict__", None) is scope and _is_sent_by_reference(scope["__name__"])


def _is_sent_by_reference(module: str) -> bool:
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def _quoted_types(definition: Any) -> list[str]:
    """Returns the names that `typing.get_type_hints` would look up."""
    # Asking a class for annotations that it lacks would add an empty dict to it.
    body = vars(definition) if isinstance(definition, type) else None
    annotations = definition.__annotations__ if body is None else body.get("__annotations__")
    return bytecode.identifiers(annotations.values() if isinstance(annotations, dict) else ())


def _attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}
