"""The private parts of torch by which the hooks time and profile a rank's steps."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from nblaunch.compat.private import private

_TIMING, _PROFILING = "Timing the steps", "job.profile()"


def is_profiling() -> bool:
    """Whether any of torch's profilers records in this thread."""
    return bool(private("torch.autograd", "_profiler_enabled", _PROFILING)())


def at_end_of_backward(loss: Any, callback: Callable[[], None]) -> Any:
    """Has the next backward pass call back once its operations are done, before DDP and FSDP wait
    for the other ranks' gradients. Returns a handle with `remove`, or None if it cannot.

    The engine takes a callback only during a pass, and calls them in the order of their arrival.
    """
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if compiler and private(compiler, "compiled_autograd_enabled", _TIMING):
        return None  # it would trace the hook
    queue = _queue_callback()
    node = getattr(loss, "grad_fn", None)

    def call_back() -> None:
        callback()  # below a frame of this module, where a group's cell is never interrupted

    return node and node.register_prehook(lambda _: queue(call_back))


@functools.cache
def _queue_callback() -> Any:
    return private("torch.autograd", "Variable._execution_engine.queue_callback", _TIMING)


def buffer_broadcast() -> tuple[Any, str]:
    """The class and the name of the method in which DDP waits for the other ranks' buffers."""
    owner = private("torch.nn.parallel", "DistributedDataParallel", _TIMING)
    private(owner, "_distributed_broadcast_coalesced", _TIMING)
    return owner, "_distributed_broadcast_coalesced"
