"""Takes the place of every operator: it runs those on data, and fakes those on weights.

Weights have no values, and neither has what is computed from them. Batches, masks and positions
keep their real values, so the code that looks at them does what it would do in a real run.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nblaunch.compat import dispatch
from nblaunch.compat.dispatch import Operator, TensorLayout, map_leaves
from nblaunch.estimation import values
from nblaunch.estimation.collectives import run_collective
from nblaunch.estimation.flops import FlopCount
from nblaunch.estimation.ledger import Allocation
from nblaunch.estimation.protocol import refuse
from nblaunch.estimation.storages import Storages, is_dense, recorded, tensors_in

# The largest results that are computed, in bytes. Whole numbers are what decides shapes.
_REAL_FLOATS, _REAL_INTEGERS, _REAL_DATA = 1 << 20, 1 << 26, 1 << 28
_ALL_REAL_DATA = 1 << 29  # that is made before the first forward pass

# These take only a shape or a type from their argument.
_LIKE = {f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_LIKE |= {f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")}
_FINITE = {"isnan", "isinf", "isposinf", "isneginf"}  # numbers are taken to be finite
_ZEROS_LIKE = torch.ops.aten.zeros_like.default
_CHECKS = {"_amp_foreach_non_finite_check_and_unscale_", "_assert_async", "_linalg_check_errors"}

_SHAPE = (
    "The shape of the result of {} depends on the values of a fake tensor. The weights are fake, "
    "and so is what is computed from them."
)
_OPERATOR = "torch cannot find the shape of the result of {} without running it."


class _ThreadState(threading.local):
    on_gpu: bool | None = None  # where the call that is running has asked for its result
    is_loading = False  # a DataLoader is making a batch


class Operators:
    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._thread = _ThreadState()
        self._data_bytes = 0
        self.flops = FlopCount()
        self.current_part: Callable[[], str] = lambda: "other"
        self.has_trained = False  # an operator has been recorded for a backward pass

    @contextlib.contextmanager
    def placing(self, on_gpu: bool) -> Iterator[None]:
        """Results are on the GPU, or on its host, wherever the arguments are."""
        before, self._thread.on_gpu = self._thread.on_gpu, on_gpu
        try:
            yield
        finally:
            self._thread.on_gpu = before

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Results are computed even if they are large, and are not counted."""
        before, self._thread.is_loading = self._thread.is_loading, True
        try:
            with self.placing(on_gpu=False):
                yield
        finally:
            self._thread.is_loading = before

    def add_weight(self, parameter: Any) -> None:
        for allocation in self._storages.allocations_of(parameter):
            allocation.has_values &= not parameter.is_floating_point()
            if not allocation.share and not allocation.on_gpu:  # it is the kernel's, or a file's
                self._storages.ledger.set_share(allocation, 1)

    def run(self, operator: Operator, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tensors = tensors_in((args, *keywords.values()))
        device = keywords.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in tensors):
            return operator.call(*args, **keywords)
        inputs = [self._look_at(tensor) for tensor in tensors if is_dense(tensor)]
        if operator.is_view:
            return self._view(operator, args, keywords, inputs)
        if operator.namespace == "c10d":
            return run_collective(operator, operator.bind(args, keywords), self._storages)
        if operator.namespace == "profiler":
            return operator.call(*args, **keywords)
        if not self.has_trained and torch.is_grad_enabled():
            self.has_trained = any(tensor.requires_grad for tensor in tensors)
        is_collective = operator.namespace.startswith("_c10d")
        if is_collective or not all(allocation.has_values for allocation in inputs):
            return self._run_on_fakes(operator, args, keywords, inputs)
        if operator.written or operator.reads_value or (inputs and self._is_making_data()):
            return self._compute(operator, args, keywords, inputs)
        return self._make_results(operator, args, keywords, inputs, can_compute=True)

    def _run_on_fakes(
        self, operator: Operator, args: Any, keywords: dict[str, Any], inputs: list[Allocation]
    ) -> Any:
        if operator.reads_value:
            is_scalar = operator.name == "_local_scalar_dense"
            return values.stand_in(args[0].dtype if is_scalar else torch.bool)
        if operator.name in _CHECKS:
            return None
        if operator.is_in_place or operator.name == "wait_tensor":
            self._overwrite(operator, args, keywords)
            self.flops.add(operator, args, args[0], by_formula=None)
            return args[0] if operator.returns else None
        if operator.name in _FINITE:
            operator, keywords = dispatch.operator_of(_ZEROS_LIKE), {"dtype": torch.bool}
        elif operator.name == "index":
            args = args[0], self._masks_as_positions(args[1])
        return self._make_results(operator, args, keywords, inputs, operator.name in _LIKE)

    def _look_at(self, tensor: Any) -> Allocation:
        allocation = self._storages.allocation_of(tensor)
        if allocation.part != "weights" and isinstance(tensor, torch.nn.Parameter):
            allocation.part = "weights"
            self.add_weight(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                tensor.register_post_accumulate_grad_hook(self._mark_gradient)
        elif tensor.requires_grad:
            allocation.has_values = False
        return allocation

    def _mark_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None:
            self._storages.mark(parameter.grad, "gradients")

    def _is_making_data(self) -> bool:
        is_early = not self.has_trained and self._data_bytes < _ALL_REAL_DATA
        return is_early or self._thread.is_loading

    def _new(self, size: int, inputs: list[Allocation], has_values: bool) -> Allocation:
        """With no argument and no request for a device, it is a buffer that torch has made.

        That is on the GPU, if anything is.
        """
        if (on_gpu := self._thread.on_gpu) is None:
            uses_gpu = self._storages.ledger.on_gpu.now > 0
            on_gpu = any(allocation.on_gpu for allocation in inputs) if inputs else uses_gpu
        part, share = self.current_part(), 0 if self._thread.is_loading else 1
        return Allocation(size=size, has_values=has_values, on_gpu=on_gpu, part=part, share=share)

    def _view(
        self, operator: Operator, args: Any, keywords: dict[str, Any], inputs: list[Allocation]
    ) -> Any:
        if operator.name != "resize_":
            return operator.call(*args, **keywords)
        tensor, shape = args[:2]
        if not inputs[0].has_values and math.prod(shape) * tensor.itemsize > inputs[0].size:
            self._reallocate(tensor, TensorLayout.of(tensor.new_empty(shape, device="meta")))
            return tensor
        return self._compute(operator, args, keywords, inputs)

    def _compute(
        self, operator: Operator, args: Any, keywords: dict[str, Any], inputs: list[Allocation]
    ) -> Any:
        results = operator.call(*args, **keywords)
        for tensor in filter(is_dense, tensors_in(results)):
            storage = tensor.untyped_storage()
            if allocation := recorded(storage):
                self._storages.ledger.set_size(allocation, storage.nbytes())
            else:
                self._data_bytes += 0 if self._thread.is_loading else storage.nbytes()
                self._storages.record(storage, self._new(storage.nbytes(), inputs, has_values=True))
        return results

    def _make_results(
        self,
        operator: Operator,
        args: Any,
        keywords: dict[str, Any],
        inputs: list[Allocation],
        can_compute: bool,
    ) -> Any:
        """They are fake, unless they can be computed and are small."""
        try:
            layouts, flops = _infer(operator, *_signature(args, keywords))
        except (dispatch.DependsOnValues, dispatch.Unsupported) as error:
            if can_compute:
                return self._compute(operator, args, keywords, inputs)
            reason = _SHAPE if isinstance(error, dispatch.DependsOnValues) else _OPERATOR
            refuse(reason.format(operator.name))
        self.flops.add(operator, args, layouts, flops)
        if operator.written:
            self._overwrite(operator, args, keywords)
            if outs := [keywords[name] for name in operator.written if name in keywords]:
                return self._into(outs, layouts) if operator.returns else None
        if can_compute and self._is_small(layouts):
            return self._compute(operator, args, keywords, inputs)
        return map_leaves(functools.partial(self._make_fake, inputs), layouts)

    def _make_fake(self, inputs: list[Allocation], layout: Any) -> Any:
        if not isinstance(layout, TensorLayout):
            return layout
        return self._storages.make_fake(layout, self._new(layout.size, inputs, has_values=False))

    def _is_small(self, layout: Any) -> bool:
        if not isinstance(layout, TensorLayout):
            return not isinstance(layout, tuple) or all(map(self._is_small, layout))
        if self._is_making_data():
            return layout.size <= _REAL_DATA
        return layout.size <= (_REAL_FLOATS if layout.dtype.is_floating_point else _REAL_INTEGERS)

    def _overwrite(self, operator: Operator, args: Any, keywords: dict[str, Any]) -> None:
        given = operator.bind(args, keywords)
        for tensor in filter(is_dense, tensors_in([given.get(name) for name in operator.written])):
            self._storages.allocation_of(tensor).has_values = False

    def _into(self, outs: list[Any], layouts: Any) -> Any:
        """For `out=`, which gets the shape of the result."""
        for out, layout in zip(outs, layouts if outs[1:] else [layouts], strict=True):
            if out.shape != layout.shape:
                self._reallocate(out, layout)
        return tuple(outs) if outs[1:] else outs[0]

    def _reallocate(self, tensor: Any, layout: TensorLayout) -> None:
        tensor.set_(self._make_fake([self._storages.allocation_of(tensor)], layout))

    def _masks_as_positions(self, indices: list[Any]) -> list[Any]:
        """With positions in place of a mask of real values, the result's shape is known."""
        positions: list[Any] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool and index.dim() > 0
            is_real = is_mask and self._storages.allocation_of(index).has_values
            positions += index.nonzero(as_tuple=True) if is_real else [index]
        return positions


def _signature(args: Any, keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments without their values. The types tell 1 from 1.0 and True."""
    types: list[type] = []

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            types.append(type(value))
            return None if isinstance(value, torch.Generator) else value
        if value.layout is not torch.strided or value.is_nested:
            raise dispatch.Unsupported(None)
        return TensorLayout.of(value)

    named = tuple((name, map_leaves(describe, value)) for name, value in keywords.items())
    return map_leaves(describe, args), named, tuple(types)


@functools.lru_cache(maxsize=1 << 14)  # each layer of a model repeats the first one's operators
def _infer(operator: Operator, args: Any, named: Any, types: Any) -> tuple[Any, int | None]:
    return dispatch.infer(operator, args, dict(named))
