"""The private parts of torch that ranks and shipping use. Importing this does not import torch."""

import contextlib
import functools
import inspect
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from nblaunch.compat.private import Unsupported, private
from nblaunch.compat.versions import FSDP2_ON_CPU

_HOOKS = "Observing the training"
_LAST = 9_731  # a priority after those of torch. Two equal ones would be an error

# The methods of a process group that can add to some ranks' counts and not to others', and the
# messages that each sends. A receive is -1.
_TRANSFERS = {
    "send": 1,
    "recv": -1,
    "recv_anysource": -1,
    "monitored_barrier": 0,
    "_start_coalescing": 0,
    "_end_coalescing": 0,
}


def prefix_store_keys(rendezvous: Any, prefix: str) -> None:
    """Patch `torch.distributed.rendezvous`, so that the stores that it opens prefix their keys."""
    create_store = private(rendezvous, "_create_c10d_store", "--max-restarts")

    def create_prefixed_store(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed import PrefixStore

        return PrefixStore(prefix, create_store(*args, **kwargs))

    rendezvous._create_c10d_store = create_prefixed_store


def collective_counts() -> dict[str, int]:
    """How many collectives this process has begun, by process group and backend, as in "0/gloo".

    gloo counts a send or a receive too. The key "groups" counts the process groups created.
    """
    dist = sys.modules.get("torch.distributed")
    if not hasattr(dist, "is_initialized"):  # its import has not begun, or has not finished
        return {"groups": 0}
    counts = {"groups": private(dist, "distributed_c10d._world.group_count", "--group")}
    for group in list(private(dist, "distributed_c10d._world.pg_names", "--group")):
        counts |= _counts_in(group)
    return counts


def _counts_in(group: Any) -> dict[str, int]:
    """A process group such as `cpu:gloo,cuda:nccl` itself reports only one backend's count."""
    counts = {}
    for device in private(group, "_device_types", "--group"):
        with contextlib.suppress(RuntimeError):  # not every backend counts
            backend = private(group, "_get_backend", "--group")(device)
            count = private(backend, "_get_sequence_number_for_group", "--group")
            counts[f"{group.group_name}/{backend.name()}"] = count()
    return counts


def watch_transfers(c10d: Any, callback: Callable[[int, Counter[str]], None]) -> None:
    """After each send or receive, calls `callback(sent, what it added to the counts)`."""

    def watched(method: Any, sent: int) -> Any:
        def transfer(group: Any, *args: Any, **kwargs: Any) -> Any:
            before = Counter(_counts_in(group))
            work = method(group, *args, **kwargs)
            callback(sent, Counter(_counts_in(group)) - before)
            return work

        return transfer

    for name, sent in _TRANSFERS.items():
        method = private(c10d.ProcessGroup, name, "--group")
        setattr(c10d.ProcessGroup, name, watched(method, sent))


def default_store() -> Any:
    """The key-value store of the default process group."""
    return private("torch.distributed", "distributed_c10d._get_default_store", "cfg.scheduler()")()


def load_dtensor() -> Any:
    """Returns the class `DTensor`, which is public from torch 2.5 on."""
    import torch

    module = "tensor" if torch.__version__ >= (2, 5) else "_tensor"
    return private(f"torch.distributed.{module}", "DTensor", "A checkpoint")


def load_tree_map_only() -> Any:
    """Returns `tree_map_only(type, function, tree)`, which maps over nested containers."""
    return private("torch.utils._pytree", "tree_map_only", "--precision bf16")


def is_model_state_dict(value: dict[Any, Any]) -> bool:
    """Whether a dict came from `Module.state_dict()`, which marks its result with an attribute."""
    from torch.nn import Module

    private(Module().state_dict(), "_metadata", "A dict in a checkpoint")
    return hasattr(value, "_metadata")


def untyped_storage(typed: Any) -> Any:
    """The public way warns that TypedStorage is deprecated, but torch's own pickling uses it."""
    return private(typed, "_untyped_storage", "Sending a tensor")


def typed_storage(untyped: Any, dtype: Any) -> Any:
    wrap = private("torch.storage", "TypedStorage", "Sending a tensor")
    try:
        return wrap(wrap_storage=untyped, dtype=dtype, _internal=True)
    except TypeError as error:
        raise Unsupported(
            f"Sending a tensor does not work with this version of torch: {error}"
        ) from None


def allow_cpu_index(serialization: Any) -> None:
    """Lets `torch.load` take `map_location="cpu:0"`, which an older torch refuses.

    A Trainer that resumes on several CPU ranks passes that.
    """

    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cpu:") else None

    serialization.register_package(_LAST, lambda storage: None, restore)


@functools.cache
def prepare_fsdp2_on_cpu() -> None:
    """In torch 2.8, gloo silently sums the gradients where FSDP2 asks for their mean."""
    import torch
    import torch.distributed as dist

    FSDP2_ON_CPU.require()

    def with_mean(collective: Any) -> Any:
        signature = inspect.signature(collective)

        @functools.wraps(collective)
        def reduce(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            result = next(iter(given.values()))
            if given.get("op") != dist.ReduceOp.AVG or given.get("async_op") or not result.is_cpu:
                return collective(*args, **kwargs)
            collective(**{**given, "op": dist.ReduceOp.SUM})
            result.div_(dist.get_world_size(given.get("group")))
            return None

        return reduce

    if torch.__version__ < (2, 9):
        dist.reduce_scatter_tensor = with_mean(dist.reduce_scatter_tensor)
        dist.all_reduce = with_mean(dist.all_reduce)


def without_dynamo(function: Callable[..., Any]) -> Any:
    """Like `torch.compiler.disable`, but dynamo is imported only at the first call."""
    return private("torch", "_disable_dynamo", _HOOKS)(function)


def loader_iterator() -> Any:
    """The base class of a DataLoader's iterators. Its `_next_index` gives one batch's indices."""
    kind = private("torch.utils.data.dataloader", "_BaseDataLoaderIter", _HOOKS)
    private(kind, "_next_index", _HOOKS)
    return kind


def index_sampler(iterator: Any) -> Any:
    """The sampler of a DataLoader's iterator: of batches, unless the loader makes none."""
    return private(iterator, "_index_sampler", _HOOKS)


def is_in_a_pass(iterator: Any) -> bool:
    """Whether a DataLoader's iterator has given some of its batches, but not all."""
    given = private(iterator, "_num_yielded", _HOOKS)
    return bool(given) and given != operator.length_hint(index_sampler(iterator), -1)


def is_state_initialization(frames: Iterable[FrameType]) -> bool:
    """Whether torch's checkpoints step an optimizer, with a rate of 0, only to create its state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in frames)


def gradient_dtypes(node: Any) -> set[str]:
    """The dtypes of the outputs of one operation in the autograd graph. torch 2.4 shows none."""
    return {str(output.dtype) for output in getattr(node, "_input_metadata", ())}


def has_fsdp2_modules() -> bool:
    """`fully_shard` keeps each module in this table, and has no hook."""
    if "torch.distributed._composable_state" not in sys.modules:
        return False
    modules = private("torch.distributed._composable_state", "_module_state_mapping", _HOOKS)
    return any(hasattr(module, "unshard") for module in list(modules))
