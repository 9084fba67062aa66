"""Lets processes that a rank spawns, such as DataLoader workers, use the notebook's definitions.

A spawned process would run the main script again to get them. Here they are sent to it instead.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from nblaunch.shipping.arrival import Arrival
from nblaunch.shipping.definitions import look_up
from nblaunch.shipping.obstacles import Unsendable
from nblaunch.shipping.pickling import Pickler, weigh

_spawner: int | None = None  # this process, once it has spawned another


def serve_spawned_processes() -> None:
    # multiprocessing does not run a main module again that has this name.
    sys.modules["__main__"].__spec__ = ModuleSpec("__main__", None)
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment,unused-ignore]


class _SpawnPickler(Pickler):
    def carried(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        chosen = {}
        for name in names:
            if name in self.namespace and not name.startswith("__"):
                with contextlib.suppress(Unsendable):  # a worker seldom needs what cannot go
                    weigh(self.namespace[name], self.namespace)
                    chosen[name] = self.namespace[name]
        return chosen

    def shares(self, kind: type) -> bool:
        return look_up(self.namespace, kind.__qualname__) is kind


def _reduce(_pickler: Any, value: Any) -> Any:
    global _spawner
    if get_spawning_popen() is not None:
        _spawner = os.getpid()
    definition = isinstance(value, type | FunctionType) or hasattr(type(value), "cache_parameters")
    # Forked processes have the definitions already, and answers go back by name.
    if not (definition and value.__module__ == "__main__" and _spawner == os.getpid()):
        return NotImplemented
    file = io.BytesIO()
    _SpawnPickler(file, vars(sys.modules["__main__"]), None).send(value)
    return _load, (file.getvalue(),)


def _load(data: bytes) -> Any:
    serve_spawned_processes()
    namespace = vars(sys.modules["__main__"])
    arrival = Arrival(namespace=namespace, kept=namespace, own=namespace)
    return arrival.load(pickle.Unpickler(io.BytesIO(data)))
