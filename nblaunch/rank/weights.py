"""`cfg.state_dict`: the whole weights of a model, however it is spread over the ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from nblaunch.errors import LaunchError
from nblaunch.rank.mesh import device_mesh
from nblaunch.rank.settings import Settings
from nblaunch.rank.zero import is_engine


def whole_weights(settings: Settings, model: Any) -> dict[str, Any] | None:
    if not isinstance(model, torch.nn.Module):
        raise LaunchError(f"state_dict() takes a torch.nn.Module, not {model!r:.60}.")
    if is_engine(model):
        model = model.module
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        weights = _from_zero3(model, keep=settings.rank == 0)
    else:
        options = StateDictOptions(full_state_dict=True, cpu_offload=settings.pp == 1)
        weights = {k: _copy(v) for k, v in get_model_state_dict(model, options=options).items()}
    if settings.pp > 1:
        weights = _join_stages(settings, weights)
    return weights if settings.rank == 0 else None


def _copy(value: Any) -> Any:
    """A snapshot, which further training leaves alone."""
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _from_zero3(model: Any, keep: bool) -> dict[str, Any]:
    import deepspeed

    weights = {}
    for key, value in model.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([value]):
            if keep:
                weights[key] = _copy(value)
    return weights


def _join_stages(settings: Settings, weights: dict[str, Any]) -> dict[str, Any]:
    if settings.rank % (settings.world_size // settings.pp):
        return {}  # not in rank 0's pipeline
    stages: list[Any] = [None] * settings.pp
    group = device_mesh(settings).get_group("pp")
    dist.gather_object(weights, stages if settings.rank == 0 else None, dst=0, group=group)
    joined: dict[str, Any] = {}
    for stage in filter(None, stages):
        if shared := joined.keys() & stage.keys():
            raise LaunchError(
                f"Two pipeline stages both have a {min(shared)}. Keep the whole model's names in "
                "each stage, as slicing an nn.Sequential does."
            )
        joined.update(stage)
    return joined
