"""The functions that the doctor's ranks run. Each returns plain values, and judges nothing."""

import time
from typing import Any

from nblaunch.compat.memory import PeakMeter
from nblaunch.rank.configuration import config
from nblaunch.rank.metrics import log

HOLDING = "holding memory"
HELD_BYTES = 512 << 20
LOGGED = [0.5, 1.5, 2.5]


def where() -> str:
    import torch

    ones = torch.ones(2, device=config().device)
    ones.sum().item()  # it fails if this build of torch has no code for the GPU
    return str(ones.device)


def doubled(tensor: Any) -> tuple[bool, Any]:
    """Whether the tensor has arrived on this rank's device, and twice its values."""
    return tensor.device == config().device, 2 * tensor


def all_reduce() -> tuple[bool, float]:
    """Whether the sum is right, and the bus bandwidth in bytes a second, as nccl-tests gives it."""
    import torch
    import torch.distributed as dist

    cfg, rounds = config(), 5
    cfg.mesh()
    ranks, size = cfg.world_size, 1 << (25 if cfg.device.type == "cuda" else 21)
    data = torch.full([size], cfg.rank + 1.0, device=cfg.device)
    dist.all_reduce(data)
    correct = bool(data.eq(ranks * (ranks + 1) / 2).all())
    start = time.perf_counter()
    for _ in range(rounds):
        dist.all_reduce(data)
    data[0].item()  # waits for the GPU
    speed = rounds * data.nbytes / (time.perf_counter() - start)
    return correct, speed * 2 * (ranks - 1) / ranks


def logs_tensors() -> bool | None:
    """Whether `log()` returned while the GPU was still at work. None on a CPU."""
    import torch

    values = torch.tensor(LOGGED, device=config().device)
    log(step=0, value=values[0])  # the first call allocates, and loads kernels
    if not values.is_cuda:
        for step in (1, 2):
            log(step=step, value=values[step])
        return None
    matrix = torch.ones(4096, 4096, device=values.device)
    for _ in range(100):  # far longer than the calls below, on any GPU
        torch.mm(matrix, matrix)
    torch.cuda.set_sync_debug_mode("error")
    for step in (1, 2):
        log(step=step, value=values[step])
    torch.cuda.set_sync_debug_mode("default")
    still_busy = not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    return still_busy


def _model() -> Any:
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def _model_and_optimizer() -> tuple[Any, Any]:
    import torch

    model = config().wrap(_model())
    return model, torch.optim.Adam(model.parameters(), lr=0.02)


def _gradient(model: Any, x: Any) -> Any:
    """The first layer's, in full."""
    model(x).square().mean().backward()
    gradient = next(model.parameters()).grad
    return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).cpu()


def _train(model: Any, optimizer: Any, steps: int) -> list[float]:
    import torch

    cfg, losses = config(), []
    fp16 = cfg.precision == "fp16"
    scaler = torch.amp.GradScaler(cfg.device.type, init_scale=256.0, enabled=fp16)
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(cfg.rank)).to(cfg.device)
    for _ in range(steps):
        with torch.autocast(cfg.device.type, torch.float16, enabled=fp16):
            loss = (model(x).float() - x[:, :1]).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def trains() -> tuple[float, float, float, str, list[float]]:
    """Returns a gradient's relative error, the first and last loss, and the layers' dtype.

    Last come the trained model's outputs, for an input that is the same on every rank.
    """
    import torch

    model, optimizer = _model_and_optimizer()
    shared = torch.eye(16, device=config().device)
    expected = _gradient(_model(), shared.cpu())
    error = float((_gradient(model, shared) - expected).norm() / expected.norm())
    dtypes: list[str] = []
    layer = next(part for part in model.modules() if isinstance(part, torch.nn.Linear))
    layer.register_forward_hook(lambda _, __, output: dtypes.append(str(output.dtype)))
    losses = _train(model, optimizer, 20)
    with torch.no_grad():
        outputs = model(shared).flatten().tolist()
    return error, losses[0], losses[-1], dtypes[0], outputs


def resumes() -> tuple[list[float], list[float]]:
    """The losses after a checkpoint, and the losses after it has been loaded again."""
    model, optimizer = _model_and_optimizer()
    _train(model, optimizer, 2)
    config().save(2, model=model, optimizer=optimizer)
    first = _train(model, optimizer, 3)
    config().restore(model=model, optimizer=optimizer)
    return first, _train(model, optimizer, 3)


def runs_out_of_memory() -> None:
    """It asks for a petabyte at once, which fails without taking memory from anyone."""
    import torch

    torch.empty(1 << 50, dtype=torch.uint8, device=config().device)


def holds_memory() -> None:
    import torch

    held = torch.ones(HELD_BYTES, dtype=torch.uint8, device=config().device)
    print(HOLDING, held[0].item())
    time.sleep(600)


def peak_memory(measure: bool, width: int) -> int | None:
    """Trains a small transformer for two steps. Returns the real peak of its tensors, in bytes."""
    import torch

    cfg = config()
    peak = PeakMeter(cfg.device.type) if measure else None
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = cfg.wrap(torch.nn.TransformerEncoder(layer, 4))
    del layer
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, width // 2, width, device=cfg.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak.stop() if peak else None
