"""This rank's device, the process group, and the mesh of ranks."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from nblaunch.rank.settings import Settings


def own_device(settings: Settings) -> Any:
    if settings.device == "cpu" or (settings.device is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", settings.local_rank)
    torch.cuda.set_device(device)
    return device


def join_ranks(settings: Settings) -> None:
    """Open the default process group, if there is none."""
    if dist.is_initialized():
        return
    backend = "gloo" if own_device(settings).type == "cpu" else "cpu:gloo,cuda:nccl"
    if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


class Mesh(DeviceMesh):  # type: ignore[misc]
    """Ranks by (pp, dp, cp, tp).

    Experts are spread over the same ranks, so "ep" cannot be a fifth dimension. It is sliced from
    a second view, (pp, edp, ep), where "edp" joins the ranks that hold the same experts.
    """

    experts: Any

    def __getitem__(self, names: str | tuple[str, ...]) -> Any:
        if {"edp", "ep"}.isdisjoint([names] if isinstance(names, str) else names):
            return super().__getitem__(names)
        return self.experts[names]


def device_mesh(settings: Settings) -> Mesh:
    join_ranks(settings)
    shape = settings.pp, settings.dp, settings.cp, settings.tp
    return _mesh(dist.group.WORLD, own_device(settings).type, shape, settings.ep)


@functools.lru_cache(maxsize=1)  # by process group, since a program may close one and open another
def _mesh(world: Any, device: str, shape: tuple[int, ...], ep: int) -> Mesh:
    ranks, pp = world.size(), shape[0]
    mesh = Mesh(device, torch.arange(ranks).view(shape), mesh_dim_names=("pp", "dp", "cp", "tp"))
    mesh.experts = init_device_mesh(
        device, (pp, ranks // pp // ep, ep), mesh_dim_names=("pp", "edp", "ep")
    )
    return mesh
