"""Collectives with no other rank. Every rank is taken to hold what rank 0 holds."""

from dataclasses import replace
from typing import Any

from nblaunch.compat.dispatch import Operator
from nblaunch.compat.fake_group import finished_work, group_size, is_sum
from nblaunch.estimation.storages import Storages, tensors_in

_REDUCES = ("allreduce_", "allreduce_coalesced_", "reduce_")
_GATHERS = ("allgather_", "_allgather_base_", "gather_")
_WRITES_NOTHING = ("barrier", "monitored_barrier_", "send", "check_for_nan")


def run_collective(operator: Operator, given: dict[str, Any], storages: Storages) -> Any:
    """The first argument of each is what it writes, and the second may be what it reads."""
    first, second = [*given.values(), None][:2]
    outputs, inputs = tensors_in(first), tensors_in(second) or tensors_in(first)
    has_values = all(storages.allocation_of(tensor).has_values for tensor in inputs)
    is_own_broadcast = operator.name == "broadcast_" and given["root_rank"] == 0
    if operator.name in _WRITES_NOTHING or is_own_broadcast:
        pass
    elif has_values and operator.name in _REDUCES and is_sum(given["reduce_op"]) is not None:
        for tensor in outputs if is_sum(given["reduce_op"]) else ():
            tensor.copy_(tensor * group_size(given["process_group"]))
    elif has_values and operator.name in _GATHERS and len(inputs) == 1:
        for tensor in outputs if inputs[0].numel() else ():
            own = inputs[0].flatten()
            tensor.copy_(own.repeat(tensor.numel() // own.numel()).view(tensor.shape))
    else:
        for tensor in outputs:
            storages.allocation_of(tensor).has_values = False
    if operator.name == "_reduce_scatter_base_" and not storages.allocation_of(inputs[0]).on_gpu:
        copy = replace(storages.allocation_of(inputs[0]), part="other")  # which gloo reduces
        storages.ledger.set_size(copy, inputs[0].nbytes)
        storages.ledger.set_size(copy, 0)
    for allocation in map(storages.allocation_of, (*outputs, *inputs)):
        if allocation.part == "activations":  # a buffer of DDP or FSDP
            allocation.part = "other"
    if not operator.returns:
        return None
    work = finished_work(outputs)
    return (first, work) if len(operator.returns) == 2 else work
