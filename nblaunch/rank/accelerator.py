"""`cfg.accelerator`, and the ground that it shares with Trainer, which runs on Accelerate."""

from __future__ import annotations

import os
from typing import Any

from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin, parse_flag_from_env

from nblaunch.errors import LaunchError
from nblaunch.rank.mesh import own_device
from nblaunch.rank.settings import Settings
from nblaunch.rank.zero import shared_config, spare_the_compiler

HELPER = "accelerator()"


def accelerator(settings: Settings, keywords: dict[str, Any]) -> Any:
    sharding = prepare_state(settings, HELPER)
    chosen: dict[str, Any] = {}
    if settings.precision:
        chosen["mixed_precision"] = "no" if settings.precision == "fp32" else settings.precision
    if settings.chose_accumulation:
        chosen["gradient_accumulation_steps"] = settings.grad_accum
    arguments = overlay(settings, keywords, chosen)
    # Under `accelerate launch`, Accelerate builds the plugin itself, with the YAML's details.
    if sharding == DistributedType.FSDP and not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        arguments.setdefault("fsdp_plugin", plugin)
    if sharding == DistributedType.DEEPSPEED:
        accumulation = arguments.get("gradient_accumulation_steps", 1)
        plugin = arguments.get("deepspeed_plugin") or _deepspeed_plugin(settings, accumulation)
        shared_config(settings, HELPER, plugin.deepspeed_config)
        arguments["deepspeed_plugin"] = plugin
    arguments.setdefault("cpu", on_cpu(settings) and sharding != DistributedType.DEEPSPEED)
    settings.use("strategy", "precision", "grad_accum")
    return Accelerator(**arguments)


def _deepspeed_plugin(settings: Settings, accumulation: int) -> Any:
    if launcher_set_up_deepspeed():
        return DeepSpeedPlugin()
    defaults = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
    }
    return DeepSpeedPlugin(hf_ds_config=defaults | shared_config(settings, HELPER))


def on_cpu(settings: Settings) -> bool:
    return bool(own_device(settings).type == "cpu")


def launcher_set_up_deepspeed() -> bool:
    return bool(parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"))


def prepare_state(settings: Settings, helper: str) -> Any:
    """Refuse what Accelerate would ignore, and give its kind of sharding, if the launch has one."""
    settings.refuse_sizes(helper, "tp", "pp", "cp", "ep")
    if settings.precision == "fp16" and on_cpu(settings):
        raise LaunchError("On a CPU, Accelerate ignores fp16. Launch with --precision bf16.")
    sharding = None
    if settings.strategy == "fsdp":
        sharding = DistributedType.FSDP
    elif settings.zero_stage or settings.deepspeed:
        sharding = DistributedType.DEEPSPEED
    earlier = AcceleratorState._shared_state
    if earlier and (
        earlier["num_processes"] != settings.world_size
        or sharding not in (None, earlier["distributed_type"])
    ):
        raise LaunchError(
            "An earlier Accelerator() has set Accelerate up in another way than was launched, "
            f"and that cannot be undone. Use cfg.{helper} in its place."
        )
    if sharding and on_cpu(settings):
        _shard_on_cpu(sharding)
    return sharding


def _shard_on_cpu(sharding: Any) -> None:
    """FSDP2 and DeepSpeed both run on gloo, but Accelerate makes plain DDP of them on a CPU.

    So let it settle its device and process group first, and then lift the label that stops it.
    """
    state = PartialState(cpu=True)
    if sharding == DistributedType.DEEPSPEED:
        spare_the_compiler()
        os.environ.pop("ACCELERATE_USE_CPU", None)
        state.distributed_type = sharding
    elif state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = DistributedType.MULTI_GPU  # which it then turns into FSDP


def overlay(settings: Settings, keywords: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """The code's keywords are defaults: a value from the launch wins, and the view says so."""
    for name, value in chosen.items():
        if keywords.get(name, value) != value:
            settings.note(f"The launch's {name}={value!r} replaces the code's {keywords[name]!r}.")
    return {**keywords, **chosen}
