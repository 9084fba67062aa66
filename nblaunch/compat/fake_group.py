"""The private parts by which process groups of any size exist in one process."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nblaunch.compat.dispatch import FEATURE
from nblaunch.compat.private import private


def use_fake_groups(on_backend: Callable[[str], None]) -> None:
    """Makes every process group a fake one. `on_backend` gets the backend that was asked for."""
    private("torch.testing._internal.distributed.fake_pg", "FakeStore", FEATURE)  # registers it
    c10d = dist.distributed_c10d
    create = private(c10d, "_new_process_group_helper", FEATURE)
    initialize = c10d.init_process_group

    def create_fake(*args: Any, **keywords: Any) -> Any:
        given = inspect.signature(create).bind(*args, **keywords).arguments
        given.pop("device_id", None)
        given.pop("backend_options", None)
        given.pop("pg_options", None)
        return create(**given | {"backend": dist.Backend("fake")})

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **keywords: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **keywords).arguments
        on_backend(str(given.get("backend")))
        size = given.get("world_size", -1)
        size = size if size > 0 else int(os.environ["WORLD_SIZE"])
        initialize("fake", store=dist.HashStore(), rank=0, world_size=size)

    c10d._new_process_group_helper = create_fake
    dist.init_process_group = c10d.init_process_group = init_process_group
    dist.device_mesh.init_process_group = init_process_group
    for name in ("barrier", "monitored_barrier"):  # they would make a tensor on a GPU themselves
        for module in (dist, c10d):
            setattr(module, name, lambda *args, **keywords: _finished([]))


def group_size(boxed_group: Any) -> int:
    """Of a process group, as an operator gets it."""
    return int(private(dist.ProcessGroup, "unbox", FEATURE)(boxed_group).size())


def is_sum(boxed_reduction: Any) -> bool | None:
    """None under an older torch, such as 2.6, which does not show an operator's reduction."""
    kind = getattr(boxed_reduction, "op", None)
    return bool(kind() == int(dist.ReduceOp.SUM)) if kind else None


def finished_work(result: list[Any]) -> Any:
    """What a collective's operator returns. DDP takes the tensors from its future."""
    return private(_finished(result), "boxed", FEATURE)()


def _finished(result: list[Any]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return private(torch, "_C._distributed_c10d._create_work_from_future", FEATURE)(future)
