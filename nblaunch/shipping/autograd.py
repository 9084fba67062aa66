"""Sends what torch's pickle of a tensor drops: its gradient, its hooks and a parameter's class.

An autograd graph cannot be pickled. A tensor that has one arrives with a graph of one node, which
raises if a gradient would have gone on from there to something that the rank can see.

Pickles call `_leaf`, `_fill` and `_attach_graphs`: keep their names and parameters.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from nblaunch.compat import torch_hooks
from nblaunch.errors import LaunchError
from nblaunch.shipping.parts import places_of
from nblaunch.shipping.unsendable import UnsendableError, UnsendableReason

_MAX_NODES = 200_000  # that one launch visits. Further tensors are taken to depend on every leaf
_NO_GRAPH = (
    "{} was computed in an earlier cell, and its autograd graph cannot be sent to the ranks, so "
    "no gradient can pass through it. Compute it in the launched code. If it is to be a constant, "
    "send its .detach()."
)
_NESTED = UnsendableReason("a nested tensor that needs a gradient", "Send its .detach().")


def is_tensor(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)


class SentTensors:
    """Reduces one pickler's tensors. Its own pickle, loaded after theirs, adds their graphs."""

    def __init__(self) -> None:
        self.computed: list[Any] = []  # those that are not leaves
        self._places: list[str] = []  # one for each of them
        self._leaves: dict[int, Any] = {}  # those that need a gradient, by id
        self._visits = 0

    def reduce(self, tensor: Any) -> Any:
        if tensor.requires_grad and tensor.is_nested:  # torch's pickle gives it another graph
            raise UnsendableError(tensor, _NESTED)
        if not tensor.is_leaf:
            self.computed.append(tensor)
        elif tensor.requires_grad:
            self._leaves[id(tensor)] = tensor
        attributes, hooks = _dropped_attributes(tensor), torch_hooks.tensor_tables(tensor)
        torch = sys.modules["torch"]
        is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        if not (attributes or hooks or (is_subclass and tensor.requires_grad)):
            return NotImplemented
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook")  # "will not be serialized"
            make, arguments, *state = tensor.__reduce_ex__(5)
        if any(part is not None for part in state):  # a subclass that has a pickle of its own
            return make, arguments, *state
        return _leaf, (make, arguments), (attributes, hooks), None, None, _fill

    def locate_new(self, name: str, value: Any) -> None:
        """Finds in this value the tensors that are new in `computed`, for an error to name."""
        new = self.computed[len(self._places) :]
        self._places += [place or f"A tensor in `{name}`" for place in places_of(new, name, value)]

    def __reduce__(self) -> Any:
        watched = {t.grad_fn for t in self.computed if t.retains_grad or _has_hooks(t)}
        graphs = []
        for tensor, place in zip(self.computed, self._places, strict=False):
            leaves, has_effect = self._trace(tensor, watched)
            graphs.append((tensor, leaves, place if has_effect else "", tensor.retains_grad))
        return _attach_graphs, (graphs,)

    def _trace(self, tensor: Any, watched: set[Any]) -> tuple[list[Any], bool]:
        """Returns a graph's sent leaves, and whether a rank could see a backward pass in it."""
        leaves, has_effect = [], False
        pending, seen = [tensor.grad_fn], set()
        while pending:
            self._visits += 1
            if self._visits > _MAX_NODES:
                return list(self._leaves.values()), True
            for node, _ in pending.pop().next_functions:
                if node is None or node in seen:
                    continue
                seen.add(node)
                pending.append(node)
                leaf = None if node.next_functions else getattr(node, "variable", None)
                if id(leaf) in self._leaves:
                    leaves.append(leaf)
                has_effect |= node in watched or (leaf is not None and _has_hooks(leaf))
        return leaves, has_effect or bool(leaves)


def _has_hooks(tensor: Any) -> bool:
    return bool(torch_hooks.tensor_tables(tensor))


def _dropped_attributes(tensor: Any) -> dict[str, Any]:
    """In the order in which they can be set."""
    attributes: dict[str, Any] = {}
    kind, parameter = type(tensor), sys.modules["torch"].nn.Parameter
    if kind is not parameter and kind.__reduce_ex__ is parameter.__reduce_ex__:
        attributes["__class__"] = kind
    if tensor.is_leaf and (dtype := torch_hooks.grad_dtype(tensor)) != tensor.dtype:
        attributes["grad_dtype"] = dtype
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        attributes["grad"] = tensor.grad
    return attributes


def _leaf(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """torch rebuilds a tensor of a subclass as a view of a plain one, which gets its gradient."""
    tensor = make(*arguments)
    if tensor.is_leaf:
        return tensor
    leaf = tensor.detach().as_subclass(type(tensor)).requires_grad_()
    vars(leaf).update(vars(tensor))
    return leaf


def _fill(tensor: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, hooks = state
    for name, value in attributes.items():
        setattr(tensor, name, value)
    torch_hooks.set_tensor_tables(tensor, hooks)


def _attach_graphs(graphs: list[tuple[Any, list[Any], str, bool]]) -> None:
    """A tensor with no place lets a backward pass end at it."""
    import torch

    for tensor, leaves, place, retains_grad in graphs:
        hooks, grad = torch_hooks.tensor_tables(tensor), tensor.grad  # a new node clears both
        # With the leaves as its inputs, the node is reached by `autograd.grad` too.
        inputs = leaves or [torch.zeros((), device="cpu", requires_grad=True)]
        with torch.enable_grad():
            _missing_graph().apply(tensor.requires_grad_(False), place, *inputs)
        torch_hooks.set_tensor_tables(tensor, hooks)
        if retains_grad:
            tensor.retain_grad()
            tensor.grad = grad


@functools.cache
def _missing_graph() -> Any:
    import torch

    class GraphNotSent(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, place: str, *_: Any) -> Any:
            context.place = place
            context.mark_dirty(tensor)  # so that the tensor itself gets this node
            return tensor

        @staticmethod
        def backward(context: Any, _: Any) -> tuple[None, ...]:
            if context.place:
                raise LaunchError(_NO_GRAPH.format(context.place))
            return (None,) * len(context.needs_input_grad)

    return GraphNotSent
