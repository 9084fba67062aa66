"""Where the pickle that is being loaded arrives: what the functions that rebuild it need."""

from __future__ import annotations

import pickle
from collections.abc import Container, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nblaunch.shipping.buffers import Incoming


@dataclass(kw_only=True)
class Arrival:
    namespace: dict[str, Any]  # the globals of the notebook's functions
    kept: Container[str] = ()  # names in it that must stay as they are
    own: Mapping[str, Any] = field(default_factory=dict)  # has classes to use instead of copies
    folder: Path = field(default_factory=Path)
    buffers: Incoming | None = None
    to_gpu: bool = False  # whether what was on a GPU goes to this rank's
    adopted: set[int] = field(default_factory=set)  # the ids of the classes taken from `own`

    def install(self, names: Mapping[str, Any]) -> None:
        self.namespace.update({n: value for n, value in names.items() if n not in self.kept})

    def span(self, number: int) -> tuple[memoryview, bool]:
        assert self.buffers
        return self.buffers.span(number)

    def load(self, unpickler: pickle.Unpickler) -> Any:
        token = current.set(self)
        try:
            return unpickler.load()
        finally:
            current.reset(token)


current: ContextVar[Arrival] = ContextVar("arrival")
