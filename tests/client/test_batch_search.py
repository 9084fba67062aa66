"""`batch_size="auto"` on real ranks, with `device_memory` as their budget."""

import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.client.batch_search import find_batch_size
from nblaunch.client.trials import TrialResult
from nblaunch.errors import Failure, LaunchError
from nblaunch.store.batch_search import BatchSearch
from nblaunch.store.events import TrialEnded
from nblaunch.system.files import bytes_of, read_record
from tests.cells import run_cell, start_cell, submission, succeeded
from tests.gpus import GIB, card
from tests.integrations.test_trackers import wandb_offline
from tests.support import living, until, write

SAMPLE = 2**20  # bytes, for the layer's output. All else is small
MODEL = """
import nblaunch, torch
model = torch.nn.Linear(1, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train_on(x):
    model(x).mean().backward()
    optimizer.step()
"""
LOADER = f"""{MODEL}
loader = torch.utils.data.DataLoader(torch.ones(50, 1024, 1), batch_size=4, shuffle=True)
for x in loader:
    train_on(x)
"""
READS = f"""{MODEL}
cfg = nblaunch.config()
for step in range(5):
    for _ in range(cfg.grad_accum):
        model(torch.ones(cfg.batch_size, 1024, 1)).mean().backward()
    optimizer.step()
"""


def auto(samples, **options):
    """The options for a budget that has room for so many samples, after the margin."""
    budget = int((samples + 0.7) * SAMPLE / 0.9)
    return {"batch_size": "auto", "device_memory": budget, "nproc": 1, **options}


def search_of(job):
    return read_record(job.run.batch_search_file, BatchSearch)


def trials(job):
    return {trial.batch_size: trial.outcome for trial in search_of(job).made_by("trial")}


@pytest.fixture
def no_estimates(monkeypatch):
    """For the tests of trials, which then take a fraction of the time."""

    def refuse(*_):
        raise LaunchError("There is no estimate. It is a test.")

    monkeypatch.setattr("nblaunch.client.known_estimates.estimate_submission", refuse)


def test_it_starts_from_estimates_confirms_by_trials_and_remembers(capsys):
    script = write("train.py", LOADER)
    job = succeeded(nblaunch.launch(script, **auto(20, nproc=2)))
    assert trials(job) == {20: "fits", 21: "over the limit"}
    assert search_of(job).made_by("estimate")
    saved = nblaunch.attach(job.id).spec.options
    assert (job.plan.batch_size, job.observed.batch_size, saved.chosen()["batch_size"]) == (20,) * 3
    assert list(nblaunch.jobs()) == [job]
    assert "trial of batch size 21: over the limit" in capsys.readouterr().err

    command = [sys.executable, "-m", "nblaunch", "run", "--json", "-n", "2", "--lr", "0.5"]
    command += ["--batch-size", "auto", "--device-memory", str(saved.device_memory), script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Batch size 20, remembered from 2 trials" in done.stderr
    assert nblaunch.attach(json.loads(done.stdout)["id"]).plan.batch_size == 20
    assert "auto" not in (job.export("out") / "run.sh").read_text()


def test_a_bash_script_does_not_go_on_after_a_trial():
    write("train.py", READS)
    script = write("run.sh", "torchrun --nproc-per-node 1 train.py\necho trained >> done.txt\n")
    job = succeeded(nblaunch.launch(script, **auto(9, global_batch_size=2)))
    assert (trials(job), job.plan.batch_size) == ({2: "fits"}, 2)
    assert Path("done.txt").read_text() == "trained\n"
    assert list(nblaunch.jobs()) == [job]


@pytest.mark.usefixtures("no_estimates")
class TestTrials:
    def test_other_code_or_another_budget_is_searched_again(self):
        first = run_cell(READS, **auto(3, global_batch_size=4))
        wider = run_cell(READS.replace("1024", "2048"), **auto(3, global_batch_size=4))
        larger = first.rerun(**auto(4))
        jobs = first, wider, larger, first.rerun(lr=1), first.rerun(batch_size="auto")
        assert [job.plan.batch_size for job in jobs] == [2, 1, 4, 2, 2]
        assert [search_of(job).remembered for job in jobs[:3]] == [False] * 3

    def test_they_leave_no_checkpoint_and_no_trackers_run(self):
        pytest.importorskip("wandb"), pytest.importorskip("mlflow")
        source = f"""{MODEL}
import os, mlflow, wandb
if "NBLAUNCH_TRIAL" not in os.environ:
    raise SystemExit
cfg = nblaunch.config()
wandb.init(mode="offline")
mlflow.set_tracking_uri("mlruns")
mlflow.start_run()
for step in range(9):
    train_on(torch.ones(cfg.batch_size, 1024, 1))
    mlflow.log_metric("loss", 1)
    cfg.save(step, model=model)
    (cfg.output_dir / "notes.txt").write_text("")
    torch.save(model.state_dict(), "new.pt")
    os.replace("new.pt", "last.pt")
"""
        write("last.pt", "an earlier job's")
        env = wandb_offline() | {"MLFLOW_ALLOW_FILE_STORE": "true"}
        job = run_cell(source, **auto(9, global_batch_size=2, output_dir="out", env=env))
        assert trials(job) == {2: "fits"}
        assert [path.name for path in Path().iterdir()] == ["last.pt"]
        assert Path("last.pt").read_text() == "an earlier job's"

    def test_without_an_estimate_it_says_so_and_the_answer_divides_the_global_batch(self):
        job = run_cell(READS, **auto(5, global_batch_size=24, nproc=2))
        assert (job.plan.batch_size, job.plan.grad_accum, trials(job)[6]) == (
            4,
            3,
            "over the limit",
        )
        assert "Trials alone find the batch size. There is no estimate." in search_of(job).notes[0]

    def test_a_batch_is_no_larger_than_the_data(self):
        job = run_cell(LOADER.replace("50", "6"), **auto(100))
        assert job.plan.batch_size == 6
        notes = " ".join(search_of(job).notes)
        assert "stop growing at 6 samples" in notes
        assert "only one step, and a second needs more memory. The answer is not remem" in notes

    def test_a_size_that_runs_out_of_memory_or_makes_no_step_is_too_large(self):
        source = LOADER.replace("50", "7").replace("shuffle=True", "shuffle=True, drop_last=True")
        job = run_cell(f"{source}    torch.ones(2**50 * (len(x) > 3))", **auto(100))
        assert trials(job) == {2: "fits", 8: "made no step", 4: "out of memory", 3: "fits"}
        assert job.plan.batch_size == 3

    def test_a_size_that_leaves_too_few_steps_for_the_warm_up_is_too_large(self):
        job = run_cell(READS, **auto(100, tokens=20, seq_len=1, warmup=10))
        assert job.plan.batch_size == 2
        assert "A warm-up of 10 steps is longer than the run" in trials(job)[3]

    def test_the_notebooks_own_weights_count(self):
        earlier = "import torch\nfrozen = torch.nn.Linear(1024, 1024).requires_grad_(False)"
        job = run_cell(f"frozen\n{READS}", earlier, **auto(5, global_batch_size=2))
        assert trials(job) == {2: "over the limit", 1: "fits"}

    def test_a_loop_without_an_optimizer_is_ended_too(self):
        source = """
            import os, nblaunch, torch
            weight = torch.ones(256, requires_grad=True)
            while "NBLAUNCH_TRIAL" in os.environ:
                (torch.ones(nblaunch.config().batch_size, 1) * weight).sum().backward()
        """
        assert trials(run_cell(source, **auto(9, global_batch_size=2))) == {2: "fits"}

    @pytest.mark.parametrize(
        ("source", "message"),
        [
            (f"{MODEL}\ntrain_on(torch.ones(3, 1))", "does not reach the program. No effect from"),
            (READS.replace("1024", "8192"), r"Not even batch size 1 fits: .* take 8\.\d+ MiB"),
            (f"{READS}\n".replace("step()", "stop()"), r"(?s)batch size 2 failed.*'stop'"),
            ("print('no training')", "ended without a training step"),
        ],
        ids=["not reached", "too large", "fails", "no step"],
    )
    def test_with_no_answer_no_job_starts(self, source, message):
        with pytest.raises(LaunchError, match=message):
            start_cell(source, **auto(3))
        assert not nblaunch.jobs()
        assert not list(Path().iterdir())

    def test_a_sweep_searches_once_for_the_points_that_need_the_same_memory(self):
        script = write("train.py", READS)
        runs = nblaunch.sweep(script, {"lr": [0.1, 0.2]}, **auto(3, global_batch_size=4)).wait()
        assert [job.plan.batch_size for job in runs] == [2, 2]
        assert [search_of(job).remembered for job in runs] == [False, True]

    def test_trainer_gets_the_answer_and_its_trials_save_nothing(self):
        source = """
            import torch
            from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

            model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=8, n_layer=1, n_head=1))
            data = [dict.fromkeys(("input_ids", "labels"), torch.arange(64))] * 64
            arguments = TrainingArguments(
                "out", max_steps=4, save_steps=1, report_to="tensorboard", dataloader_num_workers=1
            )
            Trainer(model, arguments, train_dataset=data).train()
        """
        job = run_cell(source, **auto(3, global_batch_size=16))
        assert (job.observed.batch_size, job.observed.grad_accum, job.notices) == (4, 4, [])
        assert [path.name for path in Path().iterdir()] == ["out"]
        assert len(list(Path("out").glob("runs/*"))) == 1
        assert len(list(Path("out").glob("checkpoint-*"))) == 4

    def test_an_interrupt_ends_the_trial_and_starts_no_job(self, kernel):
        write("t.py", "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)")
        kernel.run("import nblaunch.client.batch_search as s; s.size_for_first_trial = lambda _: 2")
        request = kernel.send("%launch --batch-size auto --device-memory 1MB t.py")
        rank = psutil.Process(int(until(lambda: bytes_of("pid"))))
        kernel.manager.interrupt_kernel()
        outcome = kernel.collect(request)
        assert "Trying batch size 2" in outcome.text and "KeyboardInterrupt" in outcome.error
        assert (list(nblaunch.jobs()), living([rank])) == ([], [])


@pytest.mark.parametrize(("in_use", "answer", "remembered"), [(1, 60, True), (31, 30, False)])
def test_on_gpus_the_limit_is_what_the_fullest_card_has_left(
    gpus, monkeypatch, no_estimates, in_use, answer, remembered
):
    """No job can run on these cards. A sample takes 1 GiB, and all other tensors 11."""

    def run_trial(submission, options, cancel):
        peak = (11 + options.batch_size) * GIB
        if peak + in_use * GIB > 80 * GIB:
            return TrialResult(failure=Failure("gpu-oom", "CUDA out of memory"))
        rank = partial(TrialEnded, steps=3, peak_bytes=peak, device_memory=80 * GIB)
        return TrialResult((rank(other_bytes=GIB // 2), rank(other_bytes=in_use * GIB)))

    def find():
        cell = submission(READS, batch_size="auto", devices=None)
        return find_batch_size(cell, cell.spec.options, lambda _: None, threading.Event())

    monkeypatch.setattr("nblaunch.client.batch_search.run_trial", run_trial)
    gpus.are(card("H100"), card("H100"))
    assert (find().batch_size, find().remembered) == (answer, remembered)
    gpus.are(card("A100"), card("A100"))
    assert not find().remembered
