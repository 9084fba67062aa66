"""Takes the objects of a checkpoint apart into tensors and the rest, and puts them back.

Tensors go to `torch.distributed.checkpoint` by name, which lets any number of ranks load them.
The rest is small, may differ from rank to rank, and is pickled by each.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor

from nblaunch.errors import LaunchError

Tensors = dict[str, Any]


class Snapshot:
    """One object's state. A subclass knows one kind of object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def take(self) -> tuple[Tensors, Any]:
        return {}, self.value.state_dict()

    def blanks(self, saved: Mapping[str, Any]) -> Tensors:
        """The tensors to load into, given the saved ones' metadata."""
        return {}

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        self.value.load_state_dict(rest)

    def scale_lr(self, factor: float) -> None:
        """Follow a new `--lr`, which the rates that were just put back would overrule."""
        if hasattr(self.value, "base_lrs"):
            self.value.base_lrs = [rate * factor for rate in self.value.base_lrs]


class _Model(Snapshot):
    def take(self) -> tuple[Tensors, Any]:
        return _apart(get_model_state_dict(self.value))

    def blanks(self, saved: Mapping[str, Any]) -> Tensors:
        return self.take()[0]

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        set_model_state_dict(self.value, {**tensors, **rest})


class _Optimizer(Snapshot):
    """torch's own helpers make an optimizer's state by stepping it, which changes the run."""

    def take(self) -> tuple[Tensors, Any]:
        state = self.value.state_dict()
        flat = {f"{i}.{k}": v for i, entries in state["state"].items() for k, v in entries.items()}
        tensors, others = _apart(flat)
        return tensors, (others, state["param_groups"])

    def blanks(self, saved: Mapping[str, Any]) -> Tensors:
        weights = [weight for group in self.value.param_groups for weight in group["params"]]
        indices = {key: int(key.partition(".")[0]) for key in saved}
        return {
            key: _like(weights[i], saved[key]) for key, i in indices.items() if i < len(weights)
        }

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        others, groups = rest
        state: dict[int, dict[str, Any]] = {}
        for key, value in {**tensors, **others}.items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = value
        self.value.load_state_dict({"state": state, "param_groups": groups})

    def scale_lr(self, factor: float) -> None:
        for group in self.value.param_groups:
            for key in group.keys() & {"lr", "initial_lr"}:
                group[key] *= factor


class _Tensor(Snapshot):
    def take(self) -> tuple[Tensors, Any]:
        return self.blanks({}), None

    def blanks(self, saved: Mapping[str, Any]) -> Tensors:
        return {"value": self.value.detach()}

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        """It was loaded in place."""


class _Generator(Snapshot):
    def take(self) -> tuple[Tensors, Any]:
        return {}, self.value.get_state()

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        self.value.set_state(rest)


class _Container(Snapshot):
    def take(self) -> tuple[Tensors, Any]:
        return {}, self.value

    def put_back(self, tensors: Tensors, rest: Any) -> None:
        self.value.clear()
        (self.value.extend if isinstance(self.value, list) else self.value.update)(rest)


_KINDS: dict[Any, type[Snapshot]] = {
    torch.nn.Module: _Model,
    torch.optim.Optimizer: _Optimizer,
    torch.Tensor: _Tensor,
    torch.Generator: _Generator,
    (dict, list, set): _Container,
}


def snapshots(objects: Mapping[str, Any]) -> dict[str, Snapshot]:
    """By name, and in an order that suits loading: a scheduler comes after its optimizer."""
    found = {
        name: snapshot(value)
        for kind, snapshot in _KINDS.items()
        for name, value in objects.items()
        if isinstance(value, kind)
    }
    for name, value in objects.items():
        if isinstance(value, dict) and (hasattr(value, "_metadata") or "param_groups" in value):
            raise LaunchError(
                f"{name} is a state dict, and restoring it would leave its owner as it is. "
                "Pass the model or the optimizer itself."
            )
        if name not in found:
            if not hasattr(value, "load_state_dict"):
                raise LaunchError(
                    f"{name} ({type(value).__name__}) cannot be restored in place. Put it in a "
                    f"dict, as in progress={{'{name}': {name}}}, which restore() then fills."
                )
            found[name] = Snapshot(value)
    return found


def _apart(state: Mapping[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return tensors, {key: value for key, value in state.items() if key not in tensors}


def _like(weight: Any, saved: Any) -> Any:
    """Room for one of a weight's optimizer states, spread over the ranks as the weight is."""
    dtype = saved.properties.dtype
    if saved.size == weight.shape and weight.ndim:
        return torch.zeros_like(weight, dtype=dtype)
    blank = torch.zeros(saved.size, dtype=dtype)
    if isinstance(weight, DTensor) and blank.ndim:
        return DTensor.from_local(blank, weight.device_mesh)
    return blank


def random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])  # unpickling has imported it
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
