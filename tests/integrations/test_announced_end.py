"""When the end is announced all ranks save at one step, and a next attempt gives the same bits."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from nblaunch.store.announcing import announce_end, last_save
from nblaunch.store.events import SavedBeforeEnd
from nblaunch.store.requests import END
from tests.cells import kinds, run_cell, start_cell, succeeded
from tests.support import TIMEOUT, rank_processes, until

# `tick` makes the first attempt announce the end itself, so that no test depends on timing.
COMMON = """
import os, pathlib, random, time, torch, nblaunch
from torch import nn
from torch.utils.data import DataLoader
from nblaunch.store.announcing import announce_end
from nblaunch.store.events import run_folder

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, ticks = int(os.environ["RANK"]), 0

def tick():
    global ticks
    ticks += 1
    if attempt < int(os.environ.get("ENDS", 0)):
        if ticks == int(os.environ.get("AT", 3)):
            announce_end(run_folder())
        time.sleep(0.6 * (ticks <= int(os.environ.get("AT", 3)) + 1))  # so that each step is checked

torch.manual_seed(0)
rows = torch.randn(48, 4)
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
torch.manual_seed(rank + 1)
random.seed(rank)
"""


def saved(job):
    """The step at which all ranks have saved."""
    until(lambda: job.ended or last_save(job.ranks()))
    answers = set(job.ranks().last(SavedBeforeEnd).values())
    assert [answer.error for answer in answers] == [""], job.logs(tail=40)
    return answers.pop().step


def interrupted(source, ends=1, at=3, **options):
    """Runs a cell whose ranks are killed each time that they have saved. Returns those steps."""
    job, steps = start_cell(source, max_restarts=ends, env={"ENDS": ends, "AT": at}, **options), []
    for attempt in range(ends):
        until(lambda: job.ended or {p.attempt for p in job.ranks().latest()} == {attempt})  # noqa: B023
        steps.append(saved(job))
        END.path(job.run).unlink()
        rank_processes(job)[0].kill()
    return succeeded(job), steps


def assert_same_bits(job, unbroken):
    torch.testing.assert_close(job.result(), unbroken.result(), rtol=0, atol=0)


LOOP = """
cfg = nblaunch.config()
model = cfg.wrap(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
seen = {"total": 0.0}

def train_step():
    for _ in range(2):
        loss = model(torch.randn(8, 4) * random.random()).square().mean()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()

start = cfg.restore(model=model, optimizer=optimizer, scheduler=scheduler, seen=seen)
for step in range(start, 20):
    tick()
    seen["total"] += train_step()
    scheduler.step()
    nblaunch.log(step=step, total=seen["total"])
net.state_dict(), seen
"""


def test_a_plain_loop_that_only_restores_ends_with_the_same_bits():
    job, steps = interrupted(COMMON + LOOP, ends=2, time_limit="1h")
    assert 3 <= steps[0] <= 4 and 3 <= steps[1] - steps[0] <= 4
    assert_same_bits(job, run_cell(COMMON + LOOP))
    assert list(job.metrics().index) == list(range(20))
    assert job.notices == []


TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}

class Ticks(TrainerCallback):
    def on_step_begin(self, *_, **__):
        tick()

data = [{"x": row, "labels": row[:1]} for row in rows]
args = TrainingArguments(
    nblaunch.config().output_dir, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    learning_rate=0.05, num_train_epochs=3, eval_strategy="epoch", report_to="none",
    save_strategy="no", save_only_model=True, save_total_limit=1,
)
trainer = Trainer(Net(), args, train_dataset=data, eval_dataset=data, callbacks=[Ticks()])
trainer.train(resume_from_checkpoint=nblaunch.config().resume)
net.state_dict()
"""


def test_a_trainer_that_saves_nothing_itself_ends_with_the_same_bits():
    job, steps = interrupted(COMMON + TRAINER, ends=2, time_limit="1h")
    assert steps == [3, 6]  # within an epoch, and at its end
    assert_same_bits(job, run_cell(COMMON + TRAINER))
    assert list(job.metrics()["eval_loss"].dropna().index) == [6, 12, 18]
    assert job.notices == []
