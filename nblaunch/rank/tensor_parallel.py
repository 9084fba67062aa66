"""Splits a model's layers over the "tp" ranks, by torch's plans or by those of transformers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import Parameter

from nblaunch.errors import LaunchError

_for_good = contextlib.ExitStack()


def split(model: Any, mesh: Any, plan: Any) -> None:
    tp = mesh["tp"]
    by_name = isinstance(plan, Mapping) and any(isinstance(s, str) for s in plan.values())
    if plan is not None and not by_name:
        parallelize_module(model, tp, plan)
    elif hasattr(model, "tp_plan") and (plan or model.tp_plan) and not _is_split(model):
        _split_transformer(model, mesh, plan)
    if not _is_split(model):
        fault = "has no plan" if plan is None else "has no layer that this plan splits"
        raise LaunchError(
            f"tp is {tp.size()}, but {type(model).__name__} {fault}. Name its layers, as in "
            "cfg.wrap(model, {'up': ColwiseParallel(), 'down': RowwiseParallel()}), with the "
            "styles of torch.distributed.tensor.parallel."
        )
    # Without it, fused optimizers and gradient clipping reject a mix of split and whole weights.
    _for_good.enter_context(implicit_replication())


def _is_split(model: Any) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def _split_transformer(model: Any, mesh: Any, plan: Mapping[str, str] | None) -> None:
    """What `from_pretrained` does for a distributed model, but to one that is already built."""
    from transformers.distributed.configuration_utils import DistributedConfig
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism
    from transformers.distributed.utils import TransformersDeviceMesh

    tp = mesh["tp"]
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
    if plan is None and heads % tp.size():
        raise LaunchError(
            f"{type(model).__name__}'s {heads} attention heads do not divide among tp {tp.size()}. "
            f"Use a tp that divides {heads}."
        )
    _untie(model)
    model._mesh_manager = TransformersDeviceMesh(mesh, mesh.experts)
    layers, *_ = model._resolve_parallel_plans(DistributedConfig(tp_size=tp.size(), tp_plan=plan))
    apply_tensor_parallelism(model, tp, layers)
    model.tie_weights()


def _untie(model: Any) -> None:
    """transformers splits a model before it ties its weights, and expects to find it so."""
    first_names = dict(model.named_parameters())
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name not in first_names:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, Parameter(weight, weight.requires_grad))
