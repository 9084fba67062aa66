"""The hooks time each rank's steps, in plain loops and in every framework."""

import json

import pytest

import nblaunch
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.diagnosis.speed import throughput
from nblaunch.store.timing import peak_memory, read_timings
from tests.cells import kinds, run_cell, start_cell, succeeded
from tests.integrations.test_lightning import needs_lightning
from tests.speed import ENDLESS, assert_slept, loop
from tests.support import needs_deepspeed, until, write

EVALUATION = """for batch in batches(3, 0.1):
        with torch.no_grad():
            model(batch["x"])"""


def rates(job):
    return throughput(TrainingReports(job.run, job.ranks()))


def samples(job):
    return [timing.samples for timing in read_timings(job.run).values()]


def test_a_step_is_split_into_data_the_optimizer_and_the_rest():
    job = run_cell(loop(data=0.04, forward=0.15, optimizer=0.08, batches=9))
    table = job.timing()
    assert (table.index.name, list(table.index)) == ("rank", [0, 1])
    assert list(table.columns) == ["step", "data", "optimizer"]
    assert_slept(table["data"], 0.04)
    assert_slept(table["optimizer"], 0.08)
    assert all(0.27 <= step < 0.4 for step in table["step"])
    assert rates(job).samples == pytest.approx(8 / table["step"].mean(), rel=0.15)
    assert rates(job).tokens == pytest.approx(16 * rates(job).samples)
    assert job.notices == []
    assert job.metrics().empty and list(job.metrics(observed=True)) == ["lr"]


def test_accumulation_counts_and_evaluations_and_epoch_starts_do_not():
    parts = {"data": 0.02, "accumulation": 2, "batches": 4, "epochs": "range(4)"}
    job = run_cell(loop(forward=0.1, each_epoch=EVALUATION, **parts), nproc=1)
    assert_slept(job.timing()["data"], 0.04)
    assert job.timing()["step"][0] < 0.35
    assert (samples(job), job.notices) == ([8], [])


def test_an_evaluation_after_every_step_is_left_out_of_it():
    job = run_cell(loop(data=0.02, batches=1, epochs="range(5)", each_epoch=EVALUATION), nproc=1)
    assert_slept(job.timing()["data"], 0.02)
    assert (job.timing()["step"][0] < 0.1, samples(job)) == (True, [4])


def test_without_a_loader_for_training_the_wait_for_data_is_not_known():
    cell = """
        import time, torch
        weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
        optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda *_: time.sleep(0.04))
        for step in range(6):
            for weight, optimizer in zip(weights, optimizers):
                weight.sum().backward()
                optimizer.step()
            for _ in torch.utils.data.DataLoader(range(4)):
                pass
    """
    job = run_cell(cell, nproc=1)
    assert job.timing()["data"].isna().all() and rates(job).samples is None
    assert_slept(job.timing()["optimizer"], 0.08)


@pytest.mark.parametrize("options", [{"no_hooks": True}, {}])
def test_nothing_is_known_without_hooks_or_without_steps(options):
    job = run_cell(loop(batches=3) if options else "1", **options)
    assert job.timing().shape == (2, 3) and job.timing().isna().all(axis=None)
    assert peak_memory(job.run) is None


def test_the_peak_memory_is_the_highest_that_any_rank_ever_had():
    spike = "torch.ones(50_000_000 * rank) if index == 2 else None"
    job = run_cell(loop(batches=4, each_step=spike))
    low, high = (timing.memory for timing in read_timings(job.run).values())
    assert (peak_memory(job.run), high.kind) == (high, "resident")
    assert high.bytes - low.bytes == pytest.approx(200e6, rel=0.1)


def test_the_files_do_not_grow_with_the_run():
    job = start_cell(loop(epochs=ENDLESS, batches=500), nproc=1)
    until(lambda: (job.observed.steps or 0) > 1000 and job.timing()["step"].notna().all())
    assert job.run.timing(0).stat().st_size < 1500
    assert json.loads(job.run.timing(0).read_text())["steps"] <= 200


def test_after_a_restart_the_figures_are_those_of_the_new_attempt():
    attempt = "int(os.environ['TORCHELASTIC_RESTART_COUNT'])"
    fails = f"assert {attempt} or index < 4"
    job = run_cell(loop(data=f"0.1 - 0.08 * {attempt}", batches=5, each_step=fails), max_restarts=1)
    assert_slept(job.timing()["data"], 0.02)


def test_a_bash_script_gives_the_figures_of_its_last_training():
    write("train.py", loop(data="float(os.environ['WAIT'])", batches=5))
    call = "torchrun --nproc-per-node 2 train.py"
    job = nblaunch.launch(write("run.sh", f"WAIT=0.1 {call}\nWAIT=0.02 {call}"), devices="cpu")
    assert_slept(succeeded(job).timing()["data"], 0.02)


def test_each_cell_of_a_group_has_its_own_figures():
    first = run_cell(loop(data=0.1, batches=4, each_epoch="torch.ones(50_000_000)"), group="g")
    again = """
        for batch in batches(4, 0.02):
            model(batch["x"]).sum().backward()
            optimizer.step()
    """
    second = run_cell(again, group="g")
    assert_slept(first.timing()["data"], 0.1)
    assert_slept(second.timing()["data"], 0.02)
    assert peak_memory(first.run) and peak_memory(second.run) is None  # it was the first cell's


def test_a_compiled_ddp_model_with_buffers_stays_one_graph():
    wrap = "(lambda net: nn.parallel.DistributedDataParallel(torch.compile(net, **FULL)))"
    cell = loop(wrap=wrap, layer="nn.BatchNorm1d(8)", batches=4, data=0.02)
    job = run_cell("FULL = dict(fullgraph=True, backend='eager')" + cell)
    assert_slept(job.timing()["data"], 0.02)
    assert "hook-failed" not in kinds(job)


FRAMEWORKS = """
import time, torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self, length, seconds):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return {"input_ids": torch.full([3], index % 8), "labels": torch.ones(1)}

class Net(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        time.sleep(0.06 * self.training)
        return {"loss": super().forward(input_ids).square().mean()}

class Slow(torch.optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        time.sleep(0.05)
        return loss

net, rows, held_out = Net(8, 4), Rows(40, 0.01), Rows(12, 0.05)
"""
PROGRAMS = {
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader, evaluation = accelerator.prepare(
    net, Slow(net.parameters()), DataLoader(rows, 2, shuffle=True), DataLoader(held_out, 2)
)
for epoch in range(2):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    for batch in evaluation:
        with torch.no_grad():
            model(**batch)
""",
    "trainer": """
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2,
    eval_strategy="epoch", per_device_eval_batch_size=2, report_to="none", save_strategy="no",
)
optimizers = Slow(net.parameters()), None
Trainer(net, arguments, train_dataset=rows, eval_dataset=held_out, optimizers=optimizers).train()
""",
    "lightning": """
import lightning as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    validation_step = training_step

    def configure_optimizers(self):
        return Slow(self.parameters())

trainer = L.Trainer(max_epochs=2, accumulate_grad_batches=2, logger=False, num_sanity_val_steps=0)
trainer.fit(Module(), DataLoader(rows, 2, shuffle=True), DataLoader(held_out, 2))
""",
    "deepspeed": """
import deepspeed, nblaunch
config = nblaunch.config().deepspeed_config()
engine, *_ = deepspeed.initialize(model=net, optimizer=Slow(net.parameters()), config=config)
for epoch in range(2):
    for batch in DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows)):
        engine.backward(engine(**batch)["loss"])
        engine.step()
""",
}


@pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        "trainer",
        pytest.param("lightning", marks=needs_lightning),
        pytest.param("deepspeed", marks=needs_deepspeed),
    ],
)
def test_a_framework_with_accumulation_and_evaluation_is_timed(name):
    options = {"strategy": "zero2", "batch_size": 2, "grad_accum": 2} if name == "deepspeed" else {}
    job = run_cell(FRAMEWORKS + PROGRAMS[name], **options)
    table = job.timing()
    assert_slept(table["data"], 0.04)
    assert_slept(table["optimizer"], 0.05)
    assert all(0.21 <= step < 0.4 for step in table["step"])
    assert [(t.samples, t.tokens) for t in read_timings(job.run).values()] == [(4, 12)] * 2
    assert job.notices == []
