"""Pickles a value of the kernel for the ranks, and tries whether that can be done."""

import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from nblaunch.compat import torch_hooks
from nblaunch.shipping import autograd, optimizers, trackers, trainers
from nblaunch.shipping.buffers import LARGE
from nblaunch.shipping.pickling import ByteCounter, NotebookPickler
from nblaunch.shipping.unsendable import UnsendableError, UnsendableReason
from nblaunch.spec.secrets import is_secret

_NAME_IT = (
    "That is so only while the launched code finds it through globals(), eval() or their like. "
    "Write its name in that code."
)


class RankPickler(NotebookPickler):
    """Also sends the state of training, which a result leaves out as `torch.save` does."""

    def __init__(self, file: Any, namespace: Mapping[str, Any]) -> None:
        super().__init__(file, namespace)
        self.tensors = autograd.SentTensors()
        self.trackers: list[Any] = []
        for (module, name), table in torch_hooks.global_tables().items():  # handles refer to them
            self.singletons[id(table)] = getattr, (sys.modules[module], name)

    def choose_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        if reducer := trainers.reducer_for(kind) or super().choose_reducer(kind):
            return reducer
        if autograd.is_tensor(kind):
            return self.tensors.reduce
        return self._note_tracker if trackers.is_tracker(kind) else optimizers.reducer_for(kind)

    def reduce_function(self, function: FunctionType) -> Any:
        return optimizers.reduce_step(function) or super().reduce_function(function)

    def _note_tracker(self, tracker: Any) -> Any:
        self.trackers.append(tracker)
        return NotImplemented


def check_sendable(value: Any, namespace: Mapping[str, Any]) -> None:
    """Raises UnsendableError unless the value, without its functions' globals, can be sent."""
    RankPickler(ByteCounter(), namespace).send(value)


def check_sendable_unnamed(name: str, namespace: Mapping[str, Any]) -> None:
    """The same for a global that the code may never read, which must cost little and do no harm."""
    value = namespace[name]
    if type(value) is str and is_secret(name, value):
        raise _not_unnamed(value, "named like a secret")
    pickler = _UnnamedPickler(value, namespace)
    pickler.send(value)
    if pickler.tensors.computed:
        raise _not_unnamed(value, "part of an autograd graph")


class _UnnamedPickler(RankPickler):
    """Is its own file, so that it stops as soon as the value has proved to be large."""

    def __init__(self, value: Any, namespace: Mapping[str, Any]) -> None:
        super().__init__(self, namespace)
        self._value, self._counter = value, ByteCounter()

    def write(self, data: Any) -> None:
        self._counter.write(data)
        if self._counter.size + self.buffers.size >= LARGE:
            raise _not_unnamed(self._value, "1 MB or more in size")

    def choose_reducer(self, kind: type) -> Callable[[Any], Any] | None:
        if trainers.reducer_for(kind) or trackers.is_tracker(kind):
            raise _not_unnamed(self._value, "tied to the kernel's process")
        return super().choose_reducer(kind)


def _not_unnamed(value: Any, what: str) -> UnsendableError:
    return UnsendableError(value, UnsendableReason(what, _NAME_IT))
