"""Stands in for `torch.cuda` where there is no GPU, and lists what names a device in torch."""

import contextlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from nblaunch.compat.dispatch import FEATURE
from nblaunch.compat.private import private

# For code that asks, the GPU is an A100.
_CARD = {"major": 8, "minor": 0, "multi_processor_count": 108, "warp_size": 32, "uuid": ""}
_CARD |= {"clock_rate": 1_410_000, "memory_clock_rate": 1_593_000, "memory_bus_width": 5120}
_DO_NOTHING = (
    *("init", "_lazy_init", "set_device", "set_device_index", "set_stream", "synchronize"),
    *("empty_cache", "ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
)


class _Stream(contextlib.AbstractContextManager[Any]):
    """Also an event, and the context of a stream or a device. Its work is always done."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self.device = torch.device("cuda", 0)

    def __exit__(self, *error: Any) -> None:
        pass

    def _do_nothing(self, *args: Any, **keywords: Any) -> None:
        pass

    wait_stream = wait_event = wait = record = synchronize = _do_nothing

    def record_event(self, event: Any = None) -> "_Stream":
        return _Stream()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, end: Any) -> float:
        return 1.0


def pretend_gpus(
    count: int, memory: int, allocated: Callable[[], int], peak: Callable[[], int]
) -> None:
    """`torch.cuda` and `torch.accelerator` answer as on a node with `count` GPUs."""
    stream = _Stream()
    card = SimpleNamespace(name="GPU", total_memory=memory, **_CARD)
    answers = {
        **dict.fromkeys(_DO_NOTHING),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        **dict.fromkeys(("current_device", "current_device_index", "initial_seed"), 0),
        "is_tf32_supported": True,
        "is_current_stream_capturing": False,
        "device_count": count,
        "current_accelerator": torch.device("cuda"),
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
        "memory_summary": "",
    }
    functions: dict[str, Any] = {name: _returning(answer) for name, answer in answers.items()}
    for kind in ("allocated", "reserved"):
        functions[f"memory_{kind}"] = lambda device=None: allocated()
        functions[f"max_memory_{kind}"] = lambda device=None: peak()
    functions["mem_get_info"] = lambda device=None: (memory - allocated(), memory)
    functions |= dict.fromkeys(("Stream", "Event", "stream", "device", "device_index"), _Stream)
    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        vars(module).update({name: new for name, new in functions.items() if hasattr(module, name)})
    vars(torch.cuda.nvtx).update(dict.fromkeys(("range_push", "range_pop"), _returning(0)))
    torch._C._get_accelerator = _returning(torch.device("cuda"))
    torch.distributed.is_nccl_available = _returning(True)
    torch.version.cuda = torch.version.cuda or "12.4"
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: answer


def factory_names() -> list[str]:
    """The functions in `torch` that make a tensor on the default device.

    torch lists them at the first call of this, and has to find its own functions then.
    """
    factories = private("torch.utils._device", "_device_constructors", FEATURE)()
    names = (getattr(factory, "__name__", "") for factory in factories)
    return [name for name in names if getattr(torch, name, None) in factories]


def default_device() -> Any:
    """That of `with torch.device(...)` or `torch.set_default_device`, or None."""
    return private(torch, "utils._device.CURRENT_DEVICE", FEATURE)


def wrap_to_parser(convert: Callable[[Any], Any]) -> Callable[..., tuple[Any, ...]]:
    """Makes `Module.to` convert its device first. Returns the function that reads its arguments."""
    parse = private(torch, "_C._nn._parse_to", FEATURE)

    def parse_to(*args: Any, **keywords: Any) -> tuple[Any, ...]:
        if "device" in keywords:
            keywords["device"] = convert(keywords["device"])
        return tuple(parse(*map(convert, args[:1]), *args[1:], **keywords))

    torch._C._nn._parse_to = parse_to
    return parse_to
