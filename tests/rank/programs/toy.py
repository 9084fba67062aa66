"""A small model, its data and its loop, and a way to run many cases in one launch."""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import nblaunch
from nblaunch.rank import configuration
from nblaunch.spec import variables

OUT = Path(sys.argv[1])
STEPS, BATCH, WIDTH = 6, 8, 8
X = torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))
Y = X.sin()
CURVE = {"lr": 0.02, "schedule": "cosine", "warmup": 2, "steps": STEPS}

_launched = json.loads(os.environ.get(variables.CONFIG, "{}"))
_results = {}


def configured(**numbers):
    """The config that a launch with these options would have given."""
    os.environ[variables.CONFIG] = json.dumps({**_launched, **numbers})
    configuration.reset()
    return nblaunch.config()


def case(name, function, *args, **keywords):
    """Record what a case gives, its refusal, or its crash, for the tests to read."""
    try:
        _results[name] = function(*args, **keywords)
    except nblaunch.LaunchError as error:
        _results[name] = f"refused: {error}"
    except Exception:
        _results[name] = f"crashed: {traceback.format_exc()}"
    (OUT / f"rank-{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(_results))


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


def net(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(dropout), Block(dropout))


def tp_plan():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    return {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}


def micro_batches(cfg, step):
    x, y = (data[step].chunk(cfg.dp)[cfg.dp_rank].chunk(cfg.grad_accum) for data in (X, Y))
    return zip(x, y, strict=True)


def mean_over_ranks(losses):
    losses = torch.tensor(losses)
    if not dist.is_initialized():
        return losses.tolist()
    dist.all_reduce(losses)
    return (losses / dist.get_world_size()).tolist()


def train(cfg, model, optimizer, scheduler, steps=range(STEPS)):
    losses = []
    for step in steps:
        losses.append(0.0)
        for x, y in micro_batches(cfg, step):
            loss = nn.functional.mse_loss(model(x), y) / cfg.grad_accum
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return mean_over_ranks(losses)


def held(model):
    """How many of the model's numbers this rank holds."""
    shards = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    return sum(p.numel() + getattr(p, "ds_tensor", torch.empty(0)).numel() for p in shards)


def reference():
    """The same run in plain torch, with no nblaunch and no other rank."""
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    losses = []
    for step, share in enumerate([0, 0.5, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]):
        optimizer.param_groups[0]["lr"] = CURVE["lr"] * share
        loss = nn.functional.mse_loss(model(X[step]), Y[step])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "weights": model.state_dict(), "held": held(model)}
