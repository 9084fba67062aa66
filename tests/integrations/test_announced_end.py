"""When the end is announced all ranks save at one step, and a next attempt gives the same bits."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from nblaunch.diagnosis.notices import find_notices
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.store.announcing import last_save
from nblaunch.store.events import SavedBeforeEnd
from nblaunch.store.requests import END
from tests.cells import kinds, run_cell, start_cell, succeeded
from tests.support import living, rank_processes, until

# The ranks announce the end themselves and look for it at every step, so nothing depends on time.
COMMON = """
import os, pathlib, random, time, torch, nblaunch
from torch import nn
from torch.utils.data import DataLoader
from nblaunch.integrations import steering
from nblaunch.store.announcing import announce_end
from nblaunch.store.events import run_folder

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, ticks = int(os.environ["RANK"]), 0
steering._CHECK_INTERVAL = 0

def tick():
    global ticks
    ticks += 1
    if attempt < int(os.environ.get("ENDS", 0)) and ticks == int(os.environ.get("AT", 3)):
        announce_end(run_folder())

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


def restart(job):
    attempt = job.ranks().latest()[0].attempt
    END.path(job.run).unlink()
    rank_processes(job)[0].kill()
    until(lambda: job.ended or [p.attempt for p in job.ranks().latest()] == [attempt + 1] * 2)


def interrupted(source, ends=1, at=3, **options):
    """Runs a cell whose ranks are killed each time that they have saved. Returns those steps."""
    job, steps = start_cell(source, max_restarts=ends, env={"ENDS": ends, "AT": at}, **options), []
    for _ in range(ends):
        steps.append(saved(job))
        restart(job)
    return succeeded(job), steps


def notices_under_requeue(job):
    ranks, options = job.ranks(), replace(job.spec.options, requeue=True)
    found = find_notices(TrainingReports(job.run, ranks), options, job.plan, ranks, True)
    return " ".join(notice.message for notice in found)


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
    assert steps == [3, 6]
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


LIGHTNING = """
import lightning as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
        self.register_buffer("average", torch.zeros(()))

    def training_step(self, x, index):
        tick()
        return self.net(x).square().mean()

    def on_train_batch_end(self, *_):  # which runs after every callback's
        self.average = 0.9 * self.average + self.net[0].weight.detach().sum()

    def validation_step(self, x, index):
        self.log("val_loss", -float(self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        falling = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [falling, {"scheduler": plateau, "monitor": "val_loss"}]

module = Module()
trainer = L.Trainer(max_steps=14, logger=False)
trainer.fit(module, DataLoader(rows, 4, shuffle=True), DataLoader(rows, 24))
module.state_dict()
"""


@pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")
def test_lightning_ends_with_the_same_bits_after_a_restart_and_a_resume():
    source = COMMON + LIGHTNING
    job = start_cell(source, max_restarts=1, env={"ENDS": 2, "AT": 4}, output_dir="out")
    assert saved(job) == 4
    restart(job)
    assert saved(job) == 8  # in the second epoch, after a checkpoint of Lightning's own
    job.stop()
    resumed = run_cell(source, resume=True, output_dir="out")
    assert_same_bits(resumed, run_cell(source))
    assert resumed.notices == []


LEAVES = """
import atexit, signal
signal.signal(signal.SIGTERM, lambda *_: print("own handler"))
atexit.register(print, "trackers flushed")
cfg = nblaunch.config()
model = cfg.wrap(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
batches = iter(DataLoader(rows, num_workers=1))
try:
    for step in range(40):
        tick()
        model(next(batches)).sum().backward()
        optimizer.step()
        nblaunch.log(step=step, done=step + 1)
        if step % 5 == 0:
            cfg.save(step + 1, model=net)
finally:
    print("after the loop")
"""


@pytest.mark.parametrize("no_hooks, step", [(False, 3), (True, 6)])
def test_a_rank_that_has_saved_waits_and_then_runs_only_its_exit_functions(no_hooks, step):
    job = start_cell(COMMON + LEAVES, env={"ENDS": 1}, no_hooks=no_hooks, stop_grace="2m")
    assert saved(job) == step
    assert len(living(rank_processes(job))) == 2
    job.stop()
    assert job.wait(60).state == "stopped"
    logs = job.logs(rank=0) + job.logs(rank=1)
    assert logs.count("trackers flushed") == 2
    assert not [text for text in ("own handler", "after the loop", "Traceback") if text in logs]
    assert job.metrics()["done"].max() == step
    assert "has not called cfg.restore()" in notices_under_requeue(job)


def test_a_job_with_a_time_limit_and_no_way_to_save_says_so_at_its_first_step():
    cell = "optimizer = torch.optim.SGD(net.parameters())\noptimizer.step()\ntime.sleep(600)"
    job = start_cell(COMMON + cell, time_limit="1h", nproc=1)
    assert until(lambda: kinds(job)) == ["cannot-save"]
    assert "restore(model=model" in job.notices[0].message
    assert "A new allocation starts from the beginning" in notices_under_requeue(job)
