"""The private parts of torch's dispatcher, by which an estimate sees and skips each operator."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from nblaunch.compat.private import private

FEATURE = "An estimate"

_fake = functools.partial(private, "torch._subclasses.fake_tensor", feature=FEATURE)
_active_mode = private(torch, "_C._get_dispatch_mode", FEATURE)
_FAKE_MODE = private(torch, "_C._TorchDispatchModeKey.FAKE", FEATURE)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}
_UNDECLARED_VIEWS |= {"_wrap_tensor_autograd"}  # around the result of a collective

DependsOnValues = _fake("DynamicOutputShapeException")
Unsupported = _fake("UnsupportedOperatorException")

Handler = Callable[["Operator", tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class Operator:
    """What the schema and the tags of one overload say."""

    call: Any
    namespace: str
    name: str  # without the overload
    parameters: tuple[str, ...]
    returns: tuple[str, ...]  # the types
    written: tuple[str, ...]  # the parameters that it changes
    is_view: bool  # it only makes or changes a view of a storage
    reads_value: bool  # it returns a Python value that is computed from a tensor's

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_") and bool(self.written)

    def bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | keywords


@functools.cache
def operator_of(overload: Any) -> Operator:
    schema = private(overload, "_schema", FEATURE)
    namespace, _, name = schema.name.partition("::")
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    changes_view = torch.Tag.inplace_view in overload.tags or name == "set_"
    return Operator(
        call=overload,
        namespace=namespace,
        name=name,
        parameters=tuple(argument.name for argument in schema.arguments),
        returns=tuple(str(value.type) for value in schema.returns),
        written=tuple(written),
        is_view=overload.is_view or changes_view or name in _UNDECLARED_VIEWS,
        reads_value=torch.Tag.data_dependent_output in overload.tags,
    )


def dispatch_mode(handler: Handler) -> Any:
    """A context in which `handler` takes the place of each operator on plain tensors.

    A subclass such as DTensor first turns its operator into those. What torch itself runs on
    its own fake tensors, to find a shape, is left alone.
    """
    base = private("torch.utils._python_dispatch", "TorchDispatchMode", FEATURE)

    class Mode(base):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # nothing is compiled, and the guard against that takes time

        def __torch_dispatch__(
            self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if _active_mode(_FAKE_MODE) is not None:
                return overload(*args, **kwargs or {})
            if any(kind not in _PLAIN for kind in types):
                return NotImplemented
            return handler(operator_of(overload), args, kwargs or {})

    return Mode()


def without_modes() -> Any:
    """A context in which operators really run."""
    return private("torch.utils._python_dispatch", "_disable_current_modes", FEATURE)()


def plain_tensors(tensor: Any) -> Iterator[Any]:
    """The tensor itself, or those that a subclass such as DTensor keeps its data in."""
    if type(tensor) in _PLAIN or not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from plain_tensors(inner)


class TensorLayout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any

    @staticmethod
    def of(tensor: Any) -> "TensorLayout":
        return TensorLayout(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def size(self) -> int:
        """The bytes of the smallest storage that holds it."""
        if 0 in self.shape:
            return 0
        last = sum((length - 1) * step for length, step in zip(*self[:2], strict=True))
        return int((last + 1) * self.dtype.itemsize)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """For an operator's arguments or results. Lists become tuples, which can be hashed."""
    if isinstance(value, list | tuple) and not isinstance(value, TensorLayout):
        return tuple([map_leaves(function, item) for item in value])
    return function(value)


@functools.cache
def _fake_mode() -> Any:
    return _fake("FakeTensorMode")(allow_fallback_kernels=False)


def infer(operator: Operator, args: Any, keywords: dict[str, Any]) -> tuple[Any, int | None]:
    """An operator's results on a CPU, and its FLOPs if torch has a formula for them.

    Each tensor among the arguments and the results is a `TensorLayout`.
    """

    def to_tensor(value: Any) -> Any:
        if not isinstance(value, TensorLayout):
            return value
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="cpu")

    def to_layout(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided:
            raise Unsupported(operator.call)
        return TensorLayout.of(value)

    if operator.name == "_grouped_mm" and (dtype := args[0].dtype) != torch.bfloat16:
        narrow = [matrix._replace(dtype=torch.bfloat16) for matrix in args[:2]]  # torch's only type
        result, flops = infer(operator, (*narrow, *args[2:]), keywords)
        return result._replace(dtype=dtype), flops

    with _fake_mode():
        args = map_leaves(to_tensor, args)
        keywords = {name: map_leaves(to_tensor, value) for name, value in keywords.items()}
        results = operator.call(*args, **keywords)
        formula = flop_counter.flop_registry.get(_same_flops(operator))
        args = [value for value in args if not isinstance(value, torch.dtype)]  # they fail on one
        flops = int(formula(*args, **keywords, out_val=results)) if formula else None
        if operator.name == "mkldnn_rnn_layer":
            results = *results[:3], _lstm_workspace(args[0], results[0])
        return map_leaves(to_layout, results), flops


def _lstm_workspace(inputs: Any, outputs: Any) -> Any:
    """torch takes it to be empty. oneDNN keeps 4 gates, and 6 states with their gradients."""
    steps, batch, hidden = outputs.shape
    elements = 4 * steps * batch * hidden + 12 * (steps + 1) * batch * max(inputs.shape[2], hidden)
    return outputs.new_empty(elements * outputs.itemsize, dtype=torch.uint8)


def _same_flops(operator: Operator) -> Any:
    """torch has no formula for attention on a CPU, whose arguments begin as those on a GPU."""
    if "flash_attention_for_cpu" in operator.name:
        return getattr(torch.ops.aten, operator.name.replace("_for_cpu", ""))
    return operator.call.overloadpacket
