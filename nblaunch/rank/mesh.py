"""This rank's device, the process group, and the mesh of ranks."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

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
