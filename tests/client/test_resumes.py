"""A resumed job's history is that of the job which really saved its checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

import nblaunch
from nblaunch.views.markup import join
from nblaunch.views.monitor import Monitor
from nblaunch.views.text import describe
from tests.cells import run_cell, succeeded
from tests.integrations.test_trainer import BUILDS, MODEL, arguments
from tests.support import until, write
from tests.views.pages import Page, curves, page

# Each job's loss is its `tag`, so a point shows which job it is from.
LOOP = """
import nblaunch, torch
cfg = nblaunch.config()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(cfg.restore(model=model, optimizer=optimizer), cfg.params["until"]):
    model(torch.ones(1)).backward()
    optimizer.step()
    nblaunch.log(step=step, loss=cfg.params["tag"])
    if step + 1 == cfg.params["save"]:
        cfg.save(step + 1, model=model, optimizer=optimizer)
"""
OWN_FLAG = """
import argparse, os, time, torch
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
for name in ("--tag", "--until", "--save"):
    parser.add_argument(name, type=int)
args = parser.parse_args()
model, start = torch.nn.Linear(1, 1), 0
optimizer = torch.optim.Adam(model.parameters())
if args.resume:
    start, state = torch.load(args.resume)
    optimizer.load_state_dict(state)
for step in range(start + 1, args.until + 1):
    model(torch.ones(1)).backward()
    optimizer.step()
    print(f"step {step} loss {args.tag}.0")
    if step == args.save:
        torch.save((step, optimizer.state_dict()), "last.pt")
"""
STOPS = """
class Stops(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 4
"""
LIGHTNING = """
import lightning, nblaunch, torch
params = nblaunch.config().params

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("loss", float(params["tag"]))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=2)
trainer = lightning.Trainer(max_steps=params["until"], callbacks=saver, logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path=params["start"])
"""


def loop(tag, until, save=0, **options):
    params = {"tag": tag, "until": until, "save": save}
    return settled(run_cell(LOOP, params=params, nproc=1, **{"output_dir": "out", **options}))


def settled(job):
    until(lambda: job.settled)
    return job


def tags(job):
    return job.metrics(history=True)["loss"].dropna().astype(int).tolist()


def forget_files(job):
    """As the first release wrote the event."""
    events = [json.loads(line) for line in job.run.events(0).read_text().splitlines()]
    lines = (json.dumps({k: v for k, v in event.items() if k != "files"}) for event in events)
    job.run.events(0).write_text("\n".join(lines) + "\n")
    return nblaunch.attach(job.id)


def test_a_chain_has_each_jobs_points_up_to_the_checkpoint_that_the_next_loaded():
    first = loop(1, until=6, save=3)
    second = loop(2, until=7, save=5, resume=True)
    third, fork = loop(3, until=8, resume=True), loop(4, until=6, resume=True)

    assert tags(first) == [1] * 6 and first.metrics(history=True).attrs == {"joins": []}
    assert tags(third) == tags(forget_files(third)) == [1, 1, 1, 2, 2, 3, 3, 3]
    assert tags(fork) == [1, 1, 1, 2, 2, 4]
    frame = third.metrics(history=True, observed=True)
    assert frame["lr"].dropna().index.tolist() == list(range(8))
    assert frame.attrs["joins"] == [
        {"step": 3, "from": first.id, "to": second.id},
        {"step": 5, "from": second.id, "to": third.id},
    ]
    assert third.metrics().index.tolist() == [5, 6, 7] and not third.metrics().attrs

    view = Monitor(third)
    assert curves(view.widget) == [tags(third)]
    assert view.widget.charts[0]["marks"] == [{"step": n, "label": "resumed"} for n in (3, 5)]
    assert f"include job {second.id} and 1 earlier job" in Page(join(view.static_content()[0])).text
    view.act("charts", {"axis": "time", "by_rank": True})
    until(lambda: not view.is_reading)
    assert curves(view.widget) == [tags(third)]
    (seconds,) = curves(view.widget, part="positions")
    assert len(seconds) == 8 and seconds == sorted(set(seconds))

    first.delete()
    assert third.metrics(history=True)["loss"].to_dict() == {3: 2, 4: 2, 5: 3, 6: 3, 7: 3}
    assert third.metrics(history=True).attrs["joins"][0]["from"] is None
    said = f"start at the checkpoint of step 3: job {first.id}, which saved it, has been deleted"
    assert said in describe(third) and said in page(Monitor(third)).text


def test_a_job_that_found_no_checkpoint_or_did_not_ask_has_no_history():
    assert tags(loop(1, until=2, save=2, resume=True)) == [1, 1]
    fresh = loop(2, until=3, save=2)
    resumed = loop(3, until=4, resume=True)
    assert (tags(fresh), tags(resumed)) == ([2, 2, 2], [2, 2, 3, 3])
    shutil.rmtree("out")
    assert tags(resumed) == [2, 2, 3, 3]
    assert tags(forget_files(resumed)) == [3, 3]


def test_a_restart_from_the_jobs_own_checkpoint_is_no_join():
    source = LOOP + "        assert cfg.attempt\n"
    job = run_cell(source, params={"tag": 1, "until": 4, "save": 2}, nproc=1, max_restarts=1)
    assert tags(job) == [1] * 4 and job.joins() == []


def test_trainers_history_is_that_of_the_job_that_wrote_the_folders_checkpoint_last():
    def train(seed, **options):
        own = arguments(max_steps=5, save_steps=3, save_total_limit=1, seed=seed)
        stops = "trainer.add_callback(Stops())\n" * (not options)
        return settled(
            run_cell(f"{MODEL}{STOPS}{own}{BUILDS}{stops}trainer.train()", nproc=1, **options)
        )

    _, writer, resumed = train(1), train(2), train(2, resume=True)
    assert not Path("out/checkpoint-3").exists()
    frame = resumed.metrics(history=True)
    assert frame.attrs["joins"] == [{"step": 3, "from": writer.id, "to": resumed.id}]
    own, earlier = resumed.metrics()["loss"].to_dict(), writer.metrics()["loss"].to_dict()
    assert (list(own), list(earlier)) == ([4, 5], [1, 2, 3, 4])
    assert frame["loss"].to_dict() == earlier | own

    writer.delete()
    assert resumed.metrics(history=True).index.tolist() == [4, 5]
    assert "no job that is still listed is known to have saved it" in describe(resumed)


def test_lightnings_checkpoint_leads_to_its_writer():
    pytest.importorskip("lightning")
    run_cell(LIGHTNING, params={"tag": 1, "until": 3, "start": None}, nproc=1)
    job = run_cell(LIGHTNING, params={"tag": 2, "until": 4, "start": "saved/step=2.ckpt"}, nproc=1)
    assert tags(job) == [1, 1, 2, 2]


def test_a_scripts_own_checkpoint_leads_to_its_writer_after_it_is_overwritten():
    def train(tag, until, save, *more):
        words = ["--tag", tag, "--until", until, "--save", save, *more]
        return settled(succeeded(nblaunch.launch("train.py", list(map(str, words)), devices="cpu")))

    write("train.py", OWN_FLAG)
    train(1, 4, 2), train(2, 4, 2)
    third, fourth = train(3, 5, 4, "--resume", "last.pt"), train(4, 6, 6, "--resume=last.pt")
    assert (tags(third), tags(fourth)) == ([2, 2, 3, 3, 3], [2, 2, 3, 3, 4, 4])
    shutil.copy("last.pt", "copy.pt")
    assert tags(train(5, 7, 0, "--resume", "copy.pt")) == [5]
