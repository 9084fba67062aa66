"""`cfg.deepspeed_config`: the launch's choices, laid over its DeepSpeed file if it has one."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.rank.mesh import own_device
from nblaunch.rank.settings import Settings

Json = dict[str, Any]

_MICRO, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"

# DeepSpeed's own sizes are for GPUs: buckets of 2 GB, and small weights whole on every rank.
_ZERO_ON_A_CPU = {
    "reduce_bucket_size": 5_000_000,
    "allgather_bucket_size": 5_000_000,
    "stage3_param_persistence_threshold": 0,
}


def is_engine(value: Any) -> bool:
    deepspeed = sys.modules.get("deepspeed")
    return deepspeed is not None and isinstance(value, deepspeed.DeepSpeedEngine)


def deepspeed_config(settings: Settings) -> Json:
    """For `deepspeed.initialize`, which fills in no "auto" and may be given no optimizer."""
    config = shared_config(settings, "deepspeed_config()")
    if "deepspeed" in sys.modules and own_device(settings).type == "cpu":
        spare_the_compiler()
    if settings.lr is not None:
        adam = {"torch_adam": True} if own_device(settings).type == "cpu" else {}  # no compiler
        optimizer = config.setdefault("optimizer", {"type": "AdamW", "params": adam})
        optimizer.setdefault("params", {})["lr"] = settings.lr
        settings.use("lr")
    if "scheduler" in config:
        _fill_scheduler(config["scheduler"].get("params", {}), settings)
    config = _without_auto(config)
    if "train_batch_size" not in config:
        config.setdefault(_MICRO, 1)  # DeepSpeed insists on one, even if it loads no data
    config.setdefault("gradient_clipping", 0.0)  # as under every other strategy
    return config


def spare_the_compiler() -> None:
    """On a CPU, DeepSpeed's first start compiles an all-reduce for a minute. gloo's serves."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def shared_config(settings: Settings, helper: str, config: Json | None = None) -> Json:
    """The part that also suits Accelerate and Trainer, which bring their own optimizer.

    A `config` that is given takes the file's place, and is changed in place.
    """
    settings.refuse_sizes(helper, "tp", "pp", "cp", "ep")
    if settings.strategy == "fsdp":
        raise LaunchError(
            "DeepSpeed cannot apply fsdp. Use cfg.wrap(model), or launch with --strategy zero3."
        )
    if config is None:
        config = _read(settings.deepspeed) if settings.deepspeed else {}
    config.setdefault("zero_allow_untested_optimizer", True)
    zero = config.setdefault("zero_optimization", {"stage": 0})
    if settings.strategy:
        zero["stage"] = settings.zero_stage or 0
    if settings.precision:
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {})["enabled"] = settings.precision == precision
    if settings.chose_accumulation:
        config[_ACCUMULATION] = settings.grad_accum
        config.pop("train_batch_size", None)
    if settings.batch_size:
        config[_MICRO] = settings.batch_size
        config["train_batch_size"] = settings.batch_size * settings.grad_accum * settings.dp
    settings.use("strategy", "precision", "batch_size", "grad_accum", "global_batch_size")
    if own_device(settings).type == "cpu":
        config["zero_optimization"] = {**_ZERO_ON_A_CPU, **zero}
    return config


def _read(path: str) -> Json:
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LaunchError(f"{path} cannot be read as a DeepSpeed JSON file: {error}") from None


def _fill_scheduler(params: Json, settings: Settings) -> None:
    keys = {
        "lr": "warmup_max_lr",
        "min_lr": "warmup_min_lr",
        "warmup": "warmup_num_steps",
        "steps": "total_num_steps",
    }
    for name, key in keys.items():
        value = getattr(settings, name)
        still_a_ratio = name == "warmup" and not isinstance(value, int)
        if key in params and value is not None and not still_a_ratio:
            params[key] = value
            settings.use(name)


def _without_auto(config: Json) -> Json:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }
