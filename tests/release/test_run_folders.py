"""Today's code opens and repeats the run folders, checkpoints and exports of the release."""

import dataclasses
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch

import nblaunch

STATES = {
    "cell": "succeeded",
    "function": "succeeded",
    "script": "succeeded",
    "bash": "succeeded",
    "failure": "failed",
    "live": "stopped",
    "live-1": "succeeded",
    "live-2": "succeeded",
    "uninterrupted": "succeeded",
    "interrupted": "succeeded",
    "bf16": "succeeded",
    "records": "succeeded",
    "options": "succeeded",
    "remote": "failed",
}
OUT_OF_MEMORY = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TODAYS_CODE = f"code {nblaunch.__path__[0]}\n"


def cell_values(rank, lr=0.5):
    return {
        "rank": rank,
        "options": [4, 8, lr, 8],
        "argv": ["--fold", "2"],
        "closure": [11, 10],
        "cache": [27, 7],
        "large": 44_999_850_002.0,
        "tied": True,
        "output": [17.0, 37.0],
        "grid": [[2, 1, 0], [5, 4, 3]],
        "split": "TEST",
    }


PRINTED = {
    "cell": [f"values {json.dumps(cell_values(rank))}" for rank in (0, 1)],
    "function": ["scaled [22.0, 24.0]"],
    "script": ["trained script at 0.25"],
    "bash": ["preparing bash", "trained bash at 0.25"],
}


@pytest.fixture(scope="module")
def ids(release):
    """Each released job's id, by name. The code that ran the jobs is gone."""
    release.run_notebook("ended_jobs.ipy")
    release.end_processes()
    release.uninstall()
    manifests = [json.loads(path.read_text()) for path in release.home.glob("runs/*/job.json")]
    return {manifest["name"]: manifest["id"] for manifest in manifests}


@pytest.fixture(autouse=True)
def released(ids, release, folder, monkeypatch):
    """Opens a released job by its name."""
    release.enter(monkeypatch)
    return lambda name: nblaunch.attach(ids[name])


def saved(job, file):
    return json.loads((job.dir / file).read_text())


def assert_report(report, rank, lr=0.5):
    values = dict(report.values)
    tensor = values.pop("tensor")
    assert values == cell_values(rank, lr)
    assert (tensor.dtype, tensor.shape) == (torch.float64, (300_000,))
    assert tensor[-3:].tolist() == [299_997, 299_999, 300_000]
    assert type(report).__name__ == "Report" and dataclasses.is_dataclass(report)
    assert report.split is type(report.split)("test")
    assert report.cubed_rank() == [8, 27][rank]
    assert report.model.encoder.weight is report.model.decoder.weight
    assert report.model(torch.ones(2)).tolist() == [17, 37]
    assert (report.array.dtype, report.array.tolist()) == ("int16", [[2, 1, 0], [5, 4, 3]])


def assert_runs(export, name):
    done = subprocess.run([export / "run.sh"], cwd=export, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [text for text in (TODAYS_CODE.strip(), *PRINTED[name]) if text not in done.stdout] == []


def test_the_released_ranks_ran_the_released_code(released, release):
    assert not release.package.exists()
    for name in STATES.keys() - {"live", "remote"}:
        job = released(name)
        for rank in range(job.plan.world_size):
            assert job.logs(rank).startswith(f"code {release.package}\n"), name


def test_released_jobs_are_listed_newest_first_with_their_states(ids):
    listed = [job for job in nblaunch.jobs() if job.id in ids.values()]

    assert {job.name: job.state for job in listed} == STATES
    assert (listed[0].name, listed[-1].name) == ("remote", "cell")


def test_released_jobs_belong_to_the_folder_that_launched_them(ids, folder, monkeypatch):
    monkeypatch.chdir(folder)

    assert nblaunch.jobs() == []
    assert {job.id for job in nblaunch.jobs(all=True)} >= set(ids.values())


def test_a_released_job_is_attached_by_its_name(ids, release):
    job = nblaunch.attach("script")

    assert (job.id, job.name) == (ids["script"], "script")
    assert job.dir == release.home / "runs" / ids["script"]


@pytest.mark.parametrize(
    ("name", "exit_code", "world_size"), [("cell", 0, 2), ("bash", 0, 1), ("live", 143, 2)]
)
def test_ls_gives_a_released_job_as_json(released, cli, name, exit_code, world_size):
    job = released(name)
    (row,) = (row for row in cli("ls", "--json") if row["id"] == job.id)

    expected = {
        "name": name,
        "state": STATES[name],
        "exit_code": exit_code,
        "world_size": world_size,
        "created": saved(job, "job.json")["created"],
        "dir": str(job.dir),
    }
    assert {key: row[key] for key in expected} == expected


def test_clean_keeps_a_released_job_that_has_just_ended(released, cli):
    job = released("script")
    assert time.time() - saved(job, "status.json")["ended"] < 86400

    cli("clean", job.id, "--older-than", "1d")

    assert job.dir.exists()


def test_a_released_cell_keeps_its_logs_and_metrics(released, cli):
    job = released("cell")

    assert job.logs(rank=1).splitlines()[1:] == ["rank 1 of 2", PRINTED["cell"][1]]
    assert "[rank 0] rank 0 of 2\n" in job.logs()
    assert cli("logs", job.id, "--rank", 0, "--tail", 1) == PRINTED["cell"][0] + "\n"
    assert job.metrics().to_dict() == {
        "loss": {0: 0.5, 1: 1.0, 2: 1.5},
        "accuracy": {0: 0.0, 1: 0.25, 2: 0.5},
    }


def test_a_released_cell_gives_its_results_with_their_classes_and_tensors(released):
    first, second = released("cell").results()

    assert_report(first, rank=0)
    assert_report(second, rank=1)
    assert type(first) is type(second)


def test_a_released_cell_reruns_with_its_classes_and_tensors(released):
    job = released("cell").rerun(lr=0.25, name="again")

    assert_report(job.result(0), rank=0, lr=0.25)
    assert_report(job.result(1), rank=1, lr=0.25)
    assert job.logs(rank=1).startswith(f"{TODAYS_CODE}rank 1 of 2\n")
    assert job.metrics()["loss"].to_dict() == {0: 0.5, 1: 0.75, 2: 1.0}


def test_a_released_function_opens_and_reruns_with_its_arguments(released):
    job = released("function")

    assert job.results() == [[22, 24]]
    assert job.rerun(lr=1, name="again").results() == [[44, 48]]


@pytest.mark.parametrize("name", ["script", "bash"])
def test_a_released_script_opens_and_reruns_with_its_arguments(released, name):
    job = released(name)
    assert job.logs(rank=0, tail=1) == f"trained {name} at 0.25\n"
    assert job.metrics().to_dict() == {"loss": {7: 0.5}}
    assert (job.plan.lr, job.plan.world_size, job.plan.entry) == (0.25, 1, "train.py")
    assert job.plan.command[-5:] == ["train.py", "--lr", "0.25", "--tag", name]
    assert "--lr: 0.125 → 0.25" in map(str, job.plan.changes)

    again = job.rerun(lr=0.75, name="again").wait()

    assert again.state == "succeeded"
    assert again.logs(rank=0) == f"{TODAYS_CODE}trained {name} at 0.75\n"


def test_a_released_bash_script_keeps_its_own_output_before_its_ranks(released):
    assert released("bash").logs().splitlines()[0] == "[script] preparing bash"


def test_a_released_failure_keeps_every_field(released):
    job = released("failure")
    failure = job.failure

    assert (failure.kind, failure.rank, failure.host) == ("gpu-oom", 1, socket.gethostname())
    assert failure.message == OUT_OF_MEMORY
    assert failure.line.startswith("cell.py:7: raise torch.OutOfMemoryError(")
    assert 'cell.py", line 7, in <module>' in failure.traceback
    assert failure.advice.startswith("Use batch size 4 with accumulation 4, in place of 8 with 2")
    assert list(failure.echoes) == [0]
    assert failure.retry == {"batch_size": 4, "grad_accum": 4}
    assert math.isnan(job.metrics()["loss"][3])
    with pytest.raises(nblaunch.JobFailed) as raised:
        job.result()
    assert raised.value.failure == failure


def test_a_released_failure_reruns_with_the_options_that_it_advised(released):
    job = released("failure")

    assert job.rerun(name="again", **job.failure.retry).results() == [(4, 4), (4, 4)]


def test_a_released_groups_cells_open_and_rerun_on_new_ranks(released):
    first, second = released("live-1"), released("live-2")
    assert (first.results(), second.results()) == ([10, 11], [5, 5.5])
    assert second.metrics().to_dict() == {"total": {1: 10.5}}

    assert first.rerun(lr=2, name="again").results() == [10, 11]
    assert second.rerun(name="again").results() == [20, 22]

    group = nblaunch.attach("live")
    assert group != released("live") and group.state == "running"
    group.stop()


def test_a_released_checkpoint_resumes_to_the_weights_of_an_uninterrupted_run(released):
    weights, losses = released("uninterrupted").result()

    job = released("interrupted").rerun(resume=True, params={"until": 8}, name="again")

    torch.testing.assert_close(job.result()[0], weights, rtol=0, atol=0)
    assert job.result()[1] == losses and len(losses) == 8
    assert list(job.metrics().index) == [4, 5, 6, 7]
    assert list(job.metrics(history=True).index) == list(range(8))


def test_a_released_result_that_was_wrapped_for_bf16_still_computes(released):
    output = released("bf16").result()(torch.tensor([1.001, 1.001]))

    assert (output.dtype, output.tolist()) == (torch.float32, [17, 37])


def test_a_plan_and_a_failure_that_a_released_cell_used_open_and_rerun(released):
    job = released("records")

    for plan, failure in (job.result(), job.rerun(name="again").result()):
        assert isinstance(plan, nblaunch.Plan) and (plan.lr, plan.world_size) == (0.25, 1)
        assert plan.errors[0].message.startswith("A warm-up of 3 steps is longer")
        assert "--lr: 0.125 → 0.25" in map(str, plan.changes)
        assert (failure.rank, failure.message) == (1, OUT_OF_MEMORY)


def test_a_released_plan_keeps_every_number(released):
    job = released("options")

    expected = {
        "engine": "torchrun",
        "nproc": 1,
        "nnodes": 1,
        "world_size": 1,
        "dp": 1,
        "batch_size": 2,
        "grad_accum": 3,
        "global_batch_size": 6,
        "seq_len": 16,
        "lr": 0.5,
        "min_lr": 0.125,
        "schedule": "wsd",
        "warmup": 2,
        "steps": 10,
        "tokens": 960,
        "strategy": "ddp",
        "tp": 1,
        "pp": 1,
        "cp": 1,
        "ep": 1,
        "precision": "bf16",
        "command": saved(job, "job.json")["plan"]["command"],
    }
    assert {name: getattr(job.plan, name) for name in expected} == expected


def test_a_released_plan_keeps_its_problems(released):
    plan = released("remote").plan

    (problem,) = plan.errors
    assert (problem.level, problem.option, plan.epochs) == ("error", "epochs", 2)
    assert problem.message.startswith("--epochs cannot be passed to train.py")
    assert [(fix.label, fix.changes) for fix in problem.fixes] == [
        ("Leave it out", {"epochs": None})
    ]


SAVED_OPTIONS = {
    "options": {
        "nproc": 1,
        "nnodes": 1,
        "node_rank": 0,
        "share_devices": True,
        "engine": "torchrun",
        "config_file": "ds.json",
        "cwd": "inner",
        "python": sys.executable,
        "batch_size": 2,
        "grad_accum": 3,
        "global_batch_size": 6,
        "seq_len": 16,
        "min_lr": 0.125,
        "schedule": "wsd",
        "warmup": 2,
        "tokens": 960,
        "strategy": "ddp",
        "tp": 1,
        "pp": 1,
        "cp": 1,
        "ep": 1,
        "precision": "bf16",
        "HUB_TOKEN": "********",
        "STAGE": "two",
        "layers": [1, 2],
        "no_check": True,
        "cold": True,
        "resume": True,
        "max_restarts": 1,
        "time_limit": 3600,
        "stop_grace": 2,
        "metric": (r"iteration (?P<step>\d+) scored (?P<score>\S+)",),
    },
    "remote": {
        "hosts": ("localhost",),
        "num_processes": 1,
        "epochs": 2,
        "debug_rank": 0,
        "master_addr": "127.0.0.1",
        "master_port": 29611,
    },
    "cell": {"devices": "cpu", "steps": 3, "width": 8, "args": "--fold 2"},
    "script": {"lr": 0.25, "target": "train.py"},
    "live-1": {"group": "live"},
}


@pytest.mark.parametrize(("name", "expected"), SAVED_OPTIONS.items(), ids=SAVED_OPTIONS)
def test_a_released_spec_keeps_every_option(released, name, expected):
    # Beside two jobs that have no option in common, each option is a difference.
    differences = nblaunch.compare(*map(released, (name, "function", "live-2"))).differences()

    assert {key: differences[key][0] for key in expected} == expected


def test_a_released_secret_stays_masked_in_the_logs(released):
    assert "HUB_TOKEN" not in os.environ
    assert "token ******** in inner\n" in released("options").logs(rank=0)


def test_a_released_spec_is_planned_again_once_its_secret_is_given(released, monkeypatch):
    job = released("options")
    with pytest.raises(nblaunch.LaunchError, match="HUB_TOKEN"):
        job.rerun(dry_run=True)

    monkeypatch.setenv("HUB_TOKEN", "not-a-real-token")

    assert {"--monitor_interval=0.05", "--max-restarts=1"} <= set(job.rerun(dry_run=True).command)


def test_released_logs_give_the_metrics_that_the_job_asked_for(released):
    assert released("options").metrics().to_dict() == {"score": {5: 0.75}}


def test_released_jobs_are_ranked_by_their_last_values(released):
    cell, script = released("cell"), released("script")

    assert nblaunch.compare(cell, script).best == script
    assert nblaunch.compare(cell, script, mode="max").best == cell


SHOWN = {
    "cell": ["succeeded", "2 CPU ranks", "warm start", "3 / 3", "loss 1.5", "elapsed"],
    "failure": ["failed", OUT_OF_MEMORY, "Use batch size 4", "NaN or infinite at step 3"],
    "live": ["stopped", "Stopped on request.", "These are a group's ranks."],
    "options": ["cold start", "--cold was given", "attempt 2", "5 / 10", "No effect from"],
}


@pytest.mark.parametrize("name", SHOWN)
def test_the_text_view_shows_a_released_status_and_summary(released, text_view, name):
    view = text_view(released(name))

    assert [text for text in SHOWN[name] if text not in view] == [], view


def test_the_html_view_shows_a_released_jobs_attempts(ids, release, kernel):
    kernel.run(f"%env NBLAUNCH_HOME={release.home}")

    messages = kernel.run(f"nblaunch.attach({ids['options']!r})").messages

    html = "".join(message["content"].get("data", {}).get("text/html", "") for message in messages)
    for text in ("succeeded", "score", "Rank 0: ValueError: the first attempt fails"):
        assert text in html
    assert "not-a-real-token" not in html


@pytest.mark.parametrize("name", ["cell", "function", "bash"])
def test_a_released_export_runs_from_another_folder(release, folder, name):
    assert_runs(shutil.move(release.work / "exports" / name, folder / "moved").absolute(), name)


@pytest.mark.parametrize("name", PRINTED)
def test_a_released_job_is_exported_anew_and_runs(released, folder, name):
    assert_runs(released(name).export(folder / "export"), name)


def test_a_released_jobs_new_export_has_its_variables_folders_and_config_file(released, folder):
    export = released("options").export(folder / "export")

    script = (export / "run.sh").read_text()
    assert all(text in script for text in ("STAGE=two", "HUB_TOKEN", "inner/kept"))
    config = json.loads((export / "configs/ds.json").read_text())
    assert config["train_micro_batch_size_per_gpu"] == 2
