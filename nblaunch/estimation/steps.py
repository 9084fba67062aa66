"""Follows the program's backward passes and optimizer steps, and ends it after the second step."""

import functools
import weakref
from collections import Counter
from typing import Any, NoReturn

import torch
from torch.nn.modules import module
from torch.optim import optimizer as optimizers

from nblaunch.compat.stdlib import callers
from nblaunch.compat.torch import is_state_initialization
from nblaunch.estimation.ledger import Allocation
from nblaunch.estimation.operators import Operators
from nblaunch.estimation.protocol import EstimateReport, finish, note, refuse
from nblaunch.estimation.storages import Storages, tensors_in

_MAX_WAIT = 12  # steps of one optimizer, while another has not stepped
_MAX_BACKWARD_PASSES = 2048  # with no step between them

_NO_STEP = "An estimate needs a step of an optimizer from torch.optim, or of a subclass of one."
_IDLE_OPTIMIZER = (
    f"One of the program's optimizers had not stepped when another had made {_MAX_WAIT} steps. "
    "Its gradients and its state are not counted."
)
_LEFT_ON_THE_CPU = (
    "The program never moves its model to a GPU. The figures count all its tensors, its data too."
)
_UNEVEN_STEPS = (
    "The two steps differ in size, as when batches vary in length. A later step may need more."
)


class Steps:
    """A step ends when each of the program's optimizers has stepped, as both do in a GAN."""

    def __init__(self, storages: Storages, operators: Operators) -> None:
        self._storages, self._operators = storages, operators
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._modules: weakref.WeakSet[Any] = weakref.WeakSet()  # those with buffers
        self._stepped: Counter[int] = Counter()  # by the id of the optimizer, in this step
        self._trained: set[int] = set()  # the ids of the parameters of those
        self._in_step = self._in_backward = self._backward_passes = 0  # the first two are depths
        self._flops: list[int] = []  # at the end of each step
        self._backward_flops = [0]  # in each step. An evaluation adds none
        self._after_first_step: set[Allocation] = set()
        self.zero_stage: int | None = None

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def install(self) -> None:
        self._operators.current_part = self._current_part
        module.register_module_parameter_registration_hook(self._add_parameter)
        module.register_module_buffer_registration_hook(lambda owner, *_: self._modules.add(owner))
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        initialize, backward = torch.optim.Optimizer.__init__, torch.autograd.backward

        @functools.wraps(initialize)
        def add_optimizer(optimizer: Any, *args: Any, **keywords: Any) -> None:
            initialize(optimizer, *args, **keywords)
            self._optimizers.add(optimizer)

        @functools.wraps(backward)
        def run_backward(*args: Any, **keywords: Any) -> None:
            self._backward_passes += not self._in_backward
            if self._backward_passes > _MAX_BACKWARD_PASSES:
                refuse(f"{_MAX_BACKWARD_PASSES} backward passes have led to no step. {_NO_STEP}")
            self._in_backward += 1
            before = self._operators.flops.total
            try:
                backward(*args, **keywords)
            finally:
                self._in_backward -= 1
            if not self._in_backward:
                self._backward_flops[-1] += self._operators.flops.total - before

        torch.optim.Optimizer.__init__ = add_optimizer
        torch.autograd.backward = run_backward

    def after_program(self) -> NoReturn:
        """For a program that has come to its end by itself."""
        if not self._flops and not self._stepped:
            refuse(f"The program has ended with no optimizer step. {_NO_STEP}")
        note("The program has ended before its second step, which usually needs more memory.")
        self._flops = self._flops or [self._operators.flops.total]
        self._finish()

    def _add_parameter(self, owner: Any, name: str, parameter: Any) -> None:
        if parameter is not None:
            self._operators.add_weight(parameter)

    def _current_part(self) -> str:
        """Lightning runs the forward and backward passes inside the optimizer's step."""
        is_update = self._in_step and not self._in_backward and not torch.is_grad_enabled()
        return "activations" if self._operators.has_trained and not is_update else "other"

    def _before_step(self, *_: Any) -> None:
        self._in_step += 1

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._in_step -= 1
        self._mark_parts(optimizer)
        if self._in_step or is_state_initialization(callers()):
            return
        self._backward_passes = 0
        self._stepped[id(optimizer)] += 1
        self._trained.update(map(id, _parameters(optimizer)))
        if any(id(p) not in self._trained for o in self._optimizers for p in _parameters(o)):
            if self._stepped[id(optimizer)] < _MAX_WAIT:
                return
            note(_IDLE_OPTIMIZER)
            self._operators.flops.is_complete = False
            self._flops.append(self._operators.flops.total)
            self._finish()
        self._end_step()

    def _end_step(self) -> None:
        self._stepped.clear()
        self._trained.clear()
        self._flops.append(self._operators.flops.total)
        live = set(self._storages.ledger.everywhere.live)
        if len(self._flops) == 1:
            self._after_first_step = live
            self._backward_flops.append(0)
            return
        for allocation in live & self._after_first_step:
            if allocation.part == "activations":  # which would have been freed by now
                allocation.part = "other"
        if self._backward_flops[0] != self._backward_flops[1]:
            note(_UNEVEN_STEPS)
        self._finish()

    def _mark_parts(self, optimizer: Any) -> None:
        mark = self._storages.mark
        for parameter in _parameters(optimizer):
            mark(parameter, "optimizer" if self.zero_stage is not None else "weights")
            for gradient in tensors_in(parameter.grad):
                mark(gradient, "gradients")
        for state in optimizer.state.values():
            for tensor in tensors_in(list(state.values()) if isinstance(state, dict) else state):
                mark(tensor, "optimizer")

    def _finish(self) -> NoReturn:
        for owner in self._modules:
            for buffer in owner.buffers(recurse=False):
                self._storages.mark(buffer, "weights")
        *_, before, after = 0, *self._flops
        flops = after - before if self._operators.flops.is_complete else None
        parts = self._storages.ledger.on_gpu.parts()
        if not parts["weights"]:
            parts = self._storages.ledger.everywhere.parts()
            if self._storages.is_gpu:
                note(_LEFT_ON_THE_CPU)
        finish(EstimateReport(parts=parts, flops_per_step=flops, zero_stage=self.zero_stage))


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
