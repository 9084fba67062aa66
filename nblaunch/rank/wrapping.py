"""`cfg.wrap`: puts a model under bf16, tensor parallelism, and DDP or FSDP2, in that order."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from nblaunch.errors import LaunchError
from nblaunch.rank.mesh import device_mesh, join_ranks, own_device
from nblaunch.rank.settings import Settings


def wrap(settings: Settings, model: Any, tp_plan: Any, keywords: dict[str, Any]) -> Any:
    _check(settings, model)
    join_ranks(settings)
    device = own_device(settings)
    if settings.precision == "bf16":
        model.forward = _InBf16(model.forward, device.type)
    if settings.precision != "fp16":  # which needs loss scaling, and so is the loop's to apply
        settings.use("precision")
    settings.use("strategy", "tp")
    if settings.dp == settings.world_size and settings.strategy != "fsdp":
        return _replicate(model.to(device), device, keywords)

    mesh = device_mesh(settings)
    whole = weakref.WeakValueDictionary({id(p): p for p in model.parameters()})
    _start_alike(model, mesh, device)
    if settings.tp > 1:
        from nblaunch.rank.tensor_parallel import split

        split(model, mesh, tp_plan)
    if settings.strategy == "fsdp":
        _shard(model, mesh["dp"], keywords)
    elif settings.dp > 1:
        # DDP fails on split weights and in a pipeline. FSDP2 over (dp, 1) replicates as it does.
        _shard(model, mesh["dp", "cp"], keywords)
    else:
        model.to(device)
    for parameter in model.parameters():
        whole.pop(id(parameter), None)
    _refuse_optimizers_of(whole)
    return model


def _check(settings: Settings, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise LaunchError(f"wrap() takes a torch.nn.Module, not {model!r:.60}.")
    if isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "unshard"):
        raise LaunchError(f"This model is already wrapped, as {type(model).__name__}.")
    if settings.zero_stage:
        raise LaunchError(
            f"wrap() cannot apply {settings.strategy}, as DeepSpeed needs the optimizer too. Use "
            "deepspeed.initialize(model=model, config=cfg.deepspeed_config()), "
            "cfg.accelerator() or cfg.training_arguments()."
        )
    settings.refuse_sizes("wrap()", "cp", "ep")
    if settings.pp > 1 and not settings.has_used("pp"):
        raise LaunchError(
            f"wrap() cannot cut a model into {settings.pp} pipeline stages. Take this rank's stage "
            'by cfg.mesh()["pp"], wrap that, and run it with torch.distributed.pipelining.'
        )


class _InBf16:
    """A forward pass under autocast. It gives float32, so that the loss keeps its precision."""

    def __init__(self, forward: Callable[..., Any], device: str) -> None:
        functools.update_wrapper(self, forward)  # transformers reads the signature
        self._forward, self._device = forward, device

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        with torch.autocast(self._device, torch.bfloat16):
            output = self._forward(*args, **keywords)
        return tree_map_only(torch.Tensor, _widen, output)


def _widen(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _replicate(model: Any, device: Any, keywords: dict[str, Any]) -> Any:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return model  # DDP refuses a frozen model, which has nothing to keep in step
    device_ids = None if device.type == "cpu" else [device]
    return nn.parallel.DistributedDataParallel(model, **{"device_ids": device_ids, **keywords})


def _start_alike(model: Any, mesh: Any, device: Any) -> None:
    """Give every rank the first one's weights, as DDP does, with one at a time on the GPU."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta and not hasattr(tensor, "device_mesh"):
            sent = tensor.detach().to(device).contiguous()
            for name in ("tp", "dp"):
                dist.broadcast(sent, group=mesh.get_group(name), group_src=0)
            tensor.detach().copy_(sent)


def _shard(model: Any, mesh: Any, keywords: dict[str, Any]) -> None:
    from torch.distributed.fsdp import fully_shard

    uses = _uses(model)
    for block in _blocks(model):
        own = _uses(block)
        if own and all(uses[key] == count for key, count in own.items()):  # else the root has them
            fully_shard(block, mesh=mesh, **keywords)
    fully_shard(model, mesh=mesh, **keywords)


def _uses(module: Any) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _blocks(module: Any) -> Iterator[Any]:
    """The outermost repeated layers, which FSDP gathers one at a time."""
    lists = nn.ModuleList, nn.ModuleDict
    for child in module.children():
        in_a_row = isinstance(module, (*lists, nn.Sequential)) and not isinstance(child, lists)
        if in_a_row and next(child.children(), None) is not None:
            yield child
        else:
            yield from _blocks(child)


def _refuse_optimizers_of(replaced: weakref.WeakValueDictionary[int, Any]) -> None:
    """An optimizer that was made too early would step, and train nothing."""

    def check(optimizer: Any, *_: Any) -> None:
        if any(id(p) in replaced for group in optimizer.param_groups for p in group["params"]):
            raise LaunchError(
                "This optimizer holds weights that cfg.wrap() has since replaced by shards. "
                "Make it after wrapping, from the wrapped model's parameters."
            )

    if replaced:
        hook = register_optimizer_step_pre_hook(check)
        weakref.finalize(next(replaced.values()), hook.remove)
