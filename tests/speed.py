"""A DDP loop whose parts take known times, for the tests of timing, verdicts and profiles."""

import nblaunch
from tests.support import until, write

LOOP = """
import itertools, os, time, torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)

class Rows(Dataset):
    def __init__(self, batches, seconds):
        self.batches, self.seconds = batches, seconds

    def __len__(self):
        return 4 * dist.get_world_size() * self.batches

    def __getitem__(self, index):
        time.sleep(self.seconds / 4)
        return {{"x": torch.full([8], index / 64), "input_ids": torch.arange(16)}}

class Slow(torch.optim.SGD):
    def step(self):
        time.sleep({optimizer})
        super().step()

def batches(*args, **keywords):
    rows = Rows(*args)
    return DataLoader(rows, 4, sampler=DistributedSampler(rows), **keywords)

net = nn.Sequential(nn.Linear(8, 8), {layer}, nn.Linear(8, 1))
net[0].weight.register_hook(lambda _: time.sleep({backward}))
model = {wrap}(net)
optimizer = Slow(model.parameters(), lr=1e-4)
loader = batches({batches}, {data}, num_workers={workers})
for epoch in {epochs}:
    for index, batch in enumerate(loader, 1):
        loss = model(batch["x"]).square().mean()
        time.sleep({forward})
        loss.backward()
        if index % {accumulation} == 0:
            optimizer.step()
            optimizer.zero_grad()
            {each_step}
    {each_epoch}
"""
_DEFAULTS = {
    **dict.fromkeys(("data", "forward", "backward", "optimizer", "workers"), 0),
    **dict.fromkeys(("each_step", "each_epoch"), "pass"),
    "batches": 16,
    "accumulation": 1,
    "epochs": "range(1)",
    "layer": "nn.Tanh()",
    "wrap": "nn.parallel.DistributedDataParallel",
}
ENDLESS = "itertools.count()"


def loop(**parts):
    """The parts named for a phase are its seconds, as code that may use `rank`."""
    return LOOP.format(**{**_DEFAULTS, **parts})


def assert_slept(measured, seconds):
    """A busy machine makes a sleep longer, and never shorter."""
    assert all(seconds <= each < seconds + 0.035 for each in measured), (list(measured), seconds)


def assert_a_slow_loader_is_found_and_profiled(**where):
    """On two nodes with one rank each."""
    job = nblaunch.launch(write("slow.py", loop(data="0.2 * rank", batches=10_000)), **where)
    until(lambda: job.ended or job.notices)
    assert [notice.message[:6] for notice in job.notices] == ["Rank 1"], job.logs()
    assert_slept([job.timing()["data"][1], job.profile(steps=2).summary["data"][1]], 0.2)
    job.stop()
