"""ZeRO by formula: an engine that allocates what DeepSpeed's would, in place of `initialize`.

The forward and backward passes are the program's own. With N weights that are trained, on dp ranks:

    weights     in the engine's type. Stage 3 keeps 1/dp of them, and those that it has gathered
    gradients   in that type. Stages 2 and 3 keep N/dp
    optimizer   N/dp in float32, with the optimizer's state for them. None if it is offloaded
    other       the bucket for reductions, and N/dp gradients in float32 during a step
"""

import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from nblaunch.compat.deepspeed import disable_shm_all_reduce
from nblaunch.estimation.protocol import note, refuse
from nblaunch.estimation.steps import Steps
from nblaunch.estimation.storages import Storages

# DeepSpeed's defaults, in elements.
_SIZES = {"reduce_bucket_size": 5e8, "stage3_prefetch_bucket_size": 5e7}
_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_BY_FORMULA = (
    "DeepSpeed itself has not run. The activations are the program's own, and the rest is "
    "calculated from the DeepSpeed config."
)


def calculate_zero(storages: Storages, steps: Steps, deepspeed: Any) -> None:
    def initialize(
        args: Any = None,
        model: Any = None,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        **keywords: Any,
    ) -> tuple[Any, ...]:
        given = keywords.get("config") or keywords.get("config_params") or args.deepspeed_config
        config = given if isinstance(given, dict) else json.loads(Path(given).read_bytes())
        if keywords.get("mpu") or isinstance(model, deepspeed.PipelineModule):
            refuse("DeepSpeed's pipelines and model parallelism are not followed.")
        if not dist.is_initialized():
            dist.init_process_group()
        note(_BY_FORMULA)
        trained = list(model_parameters or model.parameters())
        engine = _FormulaEngine(model, config, storages)
        engine.take_optimizer(optimizer or _configured_optimizer(config), trained)
        steps.zero_stage = engine.stage
        if callable(lr_scheduler):
            lr_scheduler = lr_scheduler(engine.optimizer)
        elif lr_scheduler is None and "scheduler" in config:
            lr_scheduler = torch.optim.lr_scheduler.ConstantLR(engine.optimizer, 1.0)
        size, collate = engine.train_micro_batch_size_per_gpu(), keywords.get("collate_fn")
        loader = training_data and DataLoader(training_data, size, collate_fn=collate)
        return engine, engine.optimizer, loader, lr_scheduler

    deepspeed.initialize = initialize
    disable_shm_all_reduce()  # or its first process group would compile that
    _build_models_whole(deepspeed)


def _build_models_whole(deepspeed: ModuleType) -> None:
    """`zero.Init` would shard each layer as it is built."""
    nothing = {"__init__": lambda *_, **__: None, "__enter__": id, "__exit__": lambda *_: None}
    for name, method in nothing.items():
        setattr(deepspeed.zero.Init, name, method)


def _configured_optimizer(config: dict[str, Any]) -> Any:
    name = config.get("optimizer", {}).get("type", "none")
    if name.lower() not in _OPTIMIZERS:
        refuse(f"The state of DeepSpeed's optimizer {name!r} is not known. Use Adam or SGD.")
    given = config["optimizer"].get("params", {})
    momentum = {"momentum": given["momentum"]} if "momentum" in given else {}
    return functools.partial(_OPTIMIZERS[name.lower()], fused=True, **momentum)


class _FormulaEngine(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, config: dict[str, Any], storages: Storages) -> None:
        super().__init__()
        self._config, self._storages = config, storages
        self._zero = _SIZES | config.get("zero_optimization", {})
        self.stage, self.world_size = int(self._zero.get("stage", 0)), dist.get_world_size()
        self.local_rank = self.global_rank = self.global_steps = self.micro_steps = 0
        self.device = torch.device("cuda:0" if storages.is_gpu else "cpu")
        self._dtype = torch.float32
        for key, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
            self._dtype = dtype if config.get(key, {}).get("enabled") is True else self._dtype
        self._is_boundary: bool | None = None
        self._buffers_held: list[Any] = []
        self.module = model
        self._place_weights()

    def _place_weights(self) -> None:
        """One at a time, as the whole model may not fit."""
        if self.stage < 3:
            self.module.to(self.device, self._dtype)
            return
        share = 0 if self._is_offloaded("offload_param") else 1 / self.world_size

        def shard(tensor: Any) -> Any:
            dtype = self._dtype if tensor.is_floating_point() else None
            moved = tensor.to(self.device, dtype, copy=True)
            if isinstance(tensor, torch.nn.Parameter):
                allocation = self._storages.allocation_of(moved)
                self._storages.ledger.set_share(allocation, share)
            return moved

        for tensor in (*self.module.parameters(), *self.module.buffers()):
            tensor.data = shard(tensor)
        sizes = [parameter.numel() for parameter in self.module.parameters()]
        gathered = max(sizes) + int(self._zero["stage3_prefetch_bucket_size"])
        self._hold(min(gathered, sum(sizes)), self._dtype, "weights")

    def take_optimizer(self, optimizer: Any, trained: list[Any]) -> None:
        """As in DeepSpeed, it gets a flat float32 partition in place of each group's weights."""
        self.optimizer = optimizer(trained) if callable(optimizer) else optimizer
        self.optimizer.state.clear()
        parts, total = self.world_size if self.stage else 1, 0
        is_offloaded = self._is_offloaded("offload_optimizer")
        for group in self.optimizer.param_groups:
            weights = [parameter for parameter in group["params"] if parameter.requires_grad]
            total += (count := sum(parameter.numel() for parameter in weights))
            for parameter in weights:
                parameter.register_post_accumulate_grad_hook(_drop_gradient)
            is_copy = self.stage or self._dtype != torch.float32
            flat = torch.empty(-(-count // parts), device="cpu" if is_offloaded else self.device)
            group["params"] = [flat.requires_grad_()]
            if not is_copy:
                self._storages.ledger.set_share(self._storages.allocation_of(flat), 0)
        if not (is_offloaded and self.stage > 1):
            self._hold(total // (parts if self.stage > 1 else 1), self._dtype, "gradients")
        self._bucket = int(self._zero["reduce_bucket_size"]) if self.stage else total
        self._bucket *= 2 if self._zero.get("overlap_comm") and self.stage in (1, 2) else 1
        if self.stage == 3:
            self._hold(self._bucket, self._dtype, "other")

    def _is_offloaded(self, key: str) -> bool:
        return self._storages.is_gpu and (self._zero.get(key) or {}).get("device", "none") != "none"

    def _allocate(self, count: int, dtype: Any, part: str) -> Any:
        tensor = torch.empty(count, dtype=dtype, device=self.device)
        self._storages.mark(tensor, part)
        return tensor

    def _hold(self, count: int, dtype: Any, part: str) -> None:
        self._buffers_held.append(self._allocate(count, dtype, part))

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self.module(*args, **keywords)

    def backward(self, loss: Any, **_: Any) -> Any:
        bucket = self._allocate(0 if self.stage == 3 else self._bucket, self._dtype, "other")
        loss.backward()
        del bucket
        return loss

    def step(self) -> None:
        if self.is_gradient_accumulation_boundary():
            for group in self.optimizer.param_groups:
                group["params"][0].grad = torch.empty_like(group["params"][0])
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.global_steps += 1
        self.micro_steps += 1

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    def is_gradient_accumulation_boundary(self) -> bool:
        is_last = (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0
        return is_last if self._is_boundary is None else self._is_boundary

    def gradient_accumulation_steps(self) -> int:
        total, size = map(self._config.get, ("train_batch_size", "train_micro_batch_size_per_gpu"))
        derived = total // (size * self.world_size) if total and size else 1
        return int(self._config.get("gradient_accumulation_steps") or derived)

    def train_micro_batch_size_per_gpu(self) -> int:
        passes = self.gradient_accumulation_steps() * self.world_size
        given = self._config.get("train_micro_batch_size_per_gpu")
        return int(given or self._config["train_batch_size"] // passes)

    def get_global_grad_norm(self) -> float:
        return 1.0

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def fp16_enabled(self) -> bool:
        return bool(self._dtype == torch.float16)

    def bfloat16_enabled(self) -> bool:
        return bool(self._dtype == torch.bfloat16)

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """As DeepSpeed's engine does, it has the model's attributes."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


def _drop_gradient(parameter: Any) -> None:
    parameter.grad = None
