"""Values that cannot leave their process: what they are, where they lie, and what to do."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nblaunch.shipping import bytecode


@dataclass(frozen=True)
class Obstacle:
    what: str
    advice: str = "Create it in the launched code, so that each rank has its own."


_FILE = Obstacle("a file object", "Send its path, and open it in the launched code.")
_LOCK = Obstacle("a lock")
_GENERATOR = Obstacle("a generator", "Create it in the launched code, or send a list of its items.")
_CONNECTION = Obstacle("a connection", "Connect in the launched code.")
_WRAPPED = Obstacle(
    "a model that is tied to a process group", "Send the plain model, and wrap it on the ranks."
)

# By a class or any of its bases, as its top-level package and its name.
_OBSTACLES = {
    "_io.TextIOWrapper": _FILE,
    "_io.BufferedReader": _FILE,
    "_io.BufferedWriter": _FILE,
    "_io.BufferedRandom": _FILE,
    "_io.FileIO": _FILE,
    "tempfile._TemporaryFileWrapper": _FILE,
    "mmap.mmap": _FILE,
    "h5py.HLObject": _FILE,
    "_thread.lock": _LOCK,
    "_thread.RLock": _LOCK,
    "multiprocessing.SemLock": _LOCK,
    "builtins.generator": _GENERATOR,
    "builtins.async_generator": _GENERATOR,
    "builtins.coroutine": Obstacle("a coroutine", "Call its function in the launched code."),
    "threading.Thread": Obstacle("a thread"),
    "concurrent.Executor": Obstacle("a pool of workers"),
    "_socket.socket": _CONNECTION,
    "sqlite3.Connection": _CONNECTION,
    "ipywidgets.Widget": Obstacle(
        "a widget", "Put its value in a variable in an earlier cell, and use that variable."
    ),
    "IPython.InteractiveShell": Obstacle("the IPython shell", "A rank has none: do without it."),
    "nblaunch.Job": Obstacle(
        "a Job", "Put what you need of it, such as its result(), in a variable in an earlier cell."
    ),
    "accelerate.Accelerator": Obstacle("an Accelerator, which is set up for one process"),
    "accelerate.PartialState": Obstacle("Accelerate's state, which is set up for one process"),
    "accelerate.AcceleratorState": Obstacle("Accelerate's state, which is set up for one process"),
    "transformers.TrainingArguments": Obstacle(
        "a TrainingArguments, which is set up for one process"
    ),
    "transformers.Trainer": Obstacle("a Trainer, which is set up for one process"),
    "torch.ProcessGroup": Obstacle("a process group"),
    "torch.DistributedDataParallel": _WRAPPED,
    "torch.FullyShardedDataParallel": _WRAPPED,
    "torch.SummaryWriter": Obstacle("a TensorBoard writer"),
    "torch._BaseDataLoaderIter": Obstacle(
        "a DataLoader's iterator", "Send the DataLoader, and iterate over it in the launched code."
    ),
}

_MOST_SEARCHED = 200_000


class Unsendable(Exception):
    """Pickling stopped at `value`."""

    def __init__(self, value: Any, obstacle: Obstacle) -> None:
        super().__init__(obstacle.what)
        self.value = value
        self.obstacle = obstacle

    def describe(self, name: str, root: Any) -> str:
        """Say where the value lies, such as: `data.file` (which `train` uses) is a file object."""
        if place := _search(name, root, self.value):
            path, user = place
            used = f" (which `{user}` uses)" if user else ""
            return f"`{path}`{used} is {self.obstacle.what}"
        return f"`{name}` holds {self.obstacle.what}"


def obstacle_of(kind: type) -> Obstacle | None:
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((_OBSTACLES[name] for name in names if name in _OBSTACLES), None)


def unforeseen(value: Any, error: Exception) -> Unsendable:
    what = f"a {type(value).__name__} that pickle refuses ({type(error).__name__}: {error})"
    return Unsendable(value, Obstacle(what))


def _search(name: str, root: Any, target: Any) -> tuple[str, str] | None:
    """The shortest path to the target, and the function that it starts from, if any."""
    waiting = deque([(root, name, "")])
    seen = {id(root): root}
    while waiting and len(seen) < _MOST_SEARCHED:
        value, path, user = waiting.popleft()
        if value is target:
            return path, user
        with contextlib.suppress(Exception):  # the user's own containers may raise anything
            for step, part in _parts(value):
                if id(part) not in seen and not isinstance(part, str | int | float | ModuleType):
                    seen[id(part)] = part
                    within = step[0] in ".["
                    place = (path + step, user) if within else (step, value.__qualname__)
                    waiting.append((part, *place))
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What a value holds. A step is `.name`, `[key]`, or a variable that a function uses."""
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, staticmethod | classmethod | property):
        yield ".__func__", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, type):
        if value.__module__ != "__main__":
            return
        yield from ((f".__bases__[{index}]", base) for index, base in enumerate(value.__bases__))
    attributes = getattr(value, "__dict__", {})
    yield from ((f".{name}", part) for name, part in attributes.get("_modules", {}).items())
    yield from ((f".{name}", part) for name, part in attributes.items())
    yield ".__class__", type(value)
    for name in getattr(type(value), "__slots__", ()):
        yield f".{name}", getattr(value, name, None)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if function.__globals__.get("__spec__") is None:
        for name in bytecode.names_used(bytecode.nested(code), bytecode.READS):
            yield name, function.__globals__.get(name)
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell.cell_contents
