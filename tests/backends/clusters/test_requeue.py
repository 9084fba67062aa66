"""Slurm's signals, the checkpoint before an announced end, and `--requeue`, on a real Slurm."""

import subprocess
import sys
import time

import pytest
import torch

import nblaunch
from nblaunch.backends.slurm.allocations import allocations
from nblaunch.store.events import CanSave, SavedBeforeEnd
from nblaunch.store.steps import last_step
from tests.backends.clusters.training import WAITING, supervisor_of
from tests.kernels import Kernel
from tests.support import printed, until, write

pytestmark = pytest.mark.usefixtures("cluster")

STEPS = 400
COMMON = """
import os, time, torch
torch.manual_seed(0)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        )
    def forward(self, x, labels):
        time.sleep(0 if os.path.exists("hurry") else 0.5)
        return {"loss": (self.layers(x) - labels).square().mean()}
model = Net()
"""
LOOP = f"""{COMMON}
import nblaunch
cfg = nblaunch.config()
wrapped = cfg.wrap(model)
optimizer = torch.optim.Adam(wrapped.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.99)
torch.manual_seed(cfg.rank)
for step in range(cfg.restore(model=wrapped, optimizer=optimizer, scheduler=scheduler), {STEPS}):
    loss = wrapped(torch.randn(2, 4), torch.randn(2, 1))["loss"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    nblaunch.log(step=step, loss=loss)
model.state_dict()
"""
TRAINER = f"""{COMMON}
from transformers import Trainer, TrainingArguments
rows = [{{"x": torch.randn(4), "labels": torch.randn(1)}} for _ in range(256)]
args = TrainingArguments(
    os.environ["FOLDER"], max_steps={STEPS}, per_device_train_batch_size=2, learning_rate=0.01,
    logging_steps=1, save_strategy="no", dataloader_num_workers=1, report_to=[], use_cpu=True,
)
Trainer(model, args, train_dataset=rows).train()
model.state_dict()
"""
CELLS = {"loop": LOOP, "trainer": TRAINER}


def number_of(job):
    return until(lambda: job.run.status() and job.run.status().slurm_job)


def end_supervisor(job):
    number_of(job)
    until(lambda: supervisor_of(job)).kill()
    until(lambda: not supervisor_of(job))


def await_steps(job, attempt):
    """By the run folder alone, since asking for a job's state starts a supervisor."""
    until(lambda: last_step(job.run.hook_metrics("steps", 0, attempt)), 400)
    until(lambda: len(job.ranks().last(CanSave)) == 2)


def test_jobs_that_are_preempted_and_time_out_alone_end_with_unbroken_weights(cluster, folder):
    pytest.importorskip("transformers")
    where = '--slurm --sbatch="--nodes 2 --partition graceful --time 60" --requeue'
    with Kernel(folder) as kernel:
        for name, cell in CELLS.items():
            kernel.run(f"%%launch {where} --name {name} --env FOLDER=broken\n{cell}")
        jobs = {name: nblaunch.attach(name) for name in CELLS}
    numbers = [number_of(job) for job in jobs.values()]
    for job in jobs.values():
        end_supervisor(job)
        await_steps(job, 0)
    cluster.preempt()
    for number in numbers:
        cluster.start_again(number)
    for job in jobs.values():
        await_steps(job, 1)
    for number in numbers:
        cluster.ask("scontrol", "update", f"job={number}", "EndTime=now+1")
    for job in jobs.values():
        until(lambda job=job: job.ranks().last(SavedBeforeEnd))
    (folder / "hurry").touch()
    for number in numbers:
        cluster.start_again(number, "TimeLimit=60")
    assert not any(map(supervisor_of, jobs.values()))

    with Kernel(folder) as kernel:
        for name, cell in CELLS.items():
            kernel.run(f"%%launch -n 2 --name whole-{name} --env FOLDER=whole\n{cell}")
    for name, job in jobs.items():
        whole = nblaunch.attach(f"whole-{name}")
        torch.testing.assert_close(job.result(), whole.result(), rtol=0, atol=0)
        losses = [each.metrics()["loss"].dropna() for each in (job, whole)]
        assert len(losses[0]) == STEPS
        assert losses[0].to_dict() == pytest.approx(losses[1].to_dict())
        saves = [(p.attempt, p.rank, save.error) for p, save in job.ranks().every(SavedBeforeEnd)]
        assert sorted(saves) == [(0, 0, ""), (0, 1, ""), (1, 0, ""), (1, 1, "")]
        assert "requeued 2 times. The last time, it reached its time" in job.status().notes[0]
        assert job.notices == []


def test_ranks_save_before_slurms_time_limit_comes(cluster):
    flags = "--nodes 2 --time 30 --signal USR1@1795"
    job = nblaunch.launch(write("loop.py", LOOP), slurm=True, sbatch=flags).wait(400)
    assert (job.failure.kind, job.status().exit_code) == ("time-limit", 124)
    assert "It saved a checkpoint at step" in job.failure.message


HANDLERS = """
    import os, signal, time
    def save(*_):
        print("saving")
        time.sleep(7 if os.environ["LOCAL_RANK"] == "0" else 0)
        print("saved")
        raise SystemExit(143)
    signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
    signal.signal(signal.SIGTERM, save)
    print("waiting")
    time.sleep(999)
"""


def test_signals_reach_the_ranks_once_and_a_preemptions_grace_is_slurms(cluster):
    flags = "--partition graceful --signal=USR1@90"
    job = nblaunch.launch(write("wait.py", HANDLERS), slurm=True, nproc=2, sbatch=flags)
    printed(job, "waiting", times=2)
    cluster.ask("scancel", "--signal=USR2", number_of(job))
    until(lambda: "SIGUSR2, for which the program has no handler" in str(job.status().notes))
    cluster.ask("scancel", "--signal=USR1", number_of(job))
    printed(job, "warned", times=2)
    cluster.preempt()
    assert job.wait(120).failure.kind == "preempted"
    assert [job.logs(rank) for rank in (0, 1)] == ["waiting\nwarned\nsaving\nsaved\n"] * 2


def test_it_gives_up_after_three_allocations_with_no_progress(cluster):
    script = write("wait.sh", WAITING)
    job = nblaunch.launch(script, slurm=True, sbatch="--partition graceful", requeue=True)
    for times in (1, 2, 3):
        printed(job, "waiting", times)
        cluster.preempt()
        if times < 3:
            until(lambda: job.state == "queued" and job.status().notes)
            cluster.start_again(number_of(job))
    assert job.wait(120).failure.kind == "no-progress"
    assert "was preempted, and is not run again: none of its last 3" in job.failure.message


def test_a_failed_node_is_survived_and_a_later_crash_is_not_requeued(cluster):
    program = """
        import os, time
        print("waiting")
        assert not (os.environ["RANK"] == "1" and "SLURM_RESTART_COUNT" in os.environ), "bad shard"
        time.sleep(999)
    """
    job = nblaunch.launch(write("fail.py", program), slurm=True, nnodes=2, requeue=True)
    printed(job, "waiting", times=2)
    cluster.ask("scontrol", "update", "node=elm", "state=down", "reason=test")
    cluster.ask("scontrol", "update", "node=elm", "state=resume")
    cluster.start_again(number_of(job))
    assert (job.wait(180).failure.rank, cluster.state(job)) == (1, "FAILED")
    assert ("bad shard" in job.failure.message, job.status().attempt) == (True, 1)


def test_a_suspended_job_is_no_hang_and_a_cancelled_one_is_not_requeued(cluster):
    script = write("count.sh", "while true; do echo waiting; sleep 0.2; done")
    job = nblaunch.launch(script, slurm=True, requeue=True)
    printed(job, "waiting")
    cluster.ask("scontrol", "suspend", number := number_of(job))
    until(
        lambda: (job.state, job.status().detail) == ("queued", f"Slurm has suspended job {number}.")
    )
    shells = [p for p in cluster.processes() if str(script) in p.cmdline()]
    assert {shell.status() for shell in shells} == {"stopped"}
    lines = job.logs().count("waiting")
    cluster.ask("scontrol", "resume", number)
    printed(job, "waiting", lines + 1)
    until(lambda: job.state != "queued")
    cluster.ask("scancel", number)
    assert (job.wait(120).state, cluster.state(job)) == ("stopped", "CANCELLED")


def test_stop_ends_a_job_that_waits_for_its_next_allocation(cluster):
    job = nblaunch.launch(write("wait.sh", WAITING), slurm=True, requeue=True)
    printed(job, "waiting")
    cluster.ask("scontrol", "requeue", number_of(job))
    until(lambda: job.state == "queued")
    job.stop()
    assert (job.state, cluster.state(job)) == ("stopped", "CANCELLED")


def test_requeue_is_refused_inside_an_allocation():
    write("wait.sh", WAITING)
    command = ["salloc", sys.executable, "-m", "nblaunch", "run", "--slurm", "--requeue", "wait.sh"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "--requeue needs a Slurm job of its own" in done.stderr


SERVICE = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(200)
        self.end_headers()
server = HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.handle_request()
"""


def test_with_no_supervisor_a_node_sends_the_end_and_counts_the_wait(cluster, folder):
    pytest.importorskip("apprise")
    received = folder / "received"
    cluster.machines["cedar"].serve(sys.executable, "-c", SERVICE, log=received)
    url = f"json://127.0.0.1:{int(until(received.read_text))}"
    script = write("late.sh", '[ "$SLURM_RESTART_COUNT" ] && exit 3; echo waiting; sleep 999')
    job = nblaunch.launch(script, slurm=True, sbatch="-w cedar", requeue=True, notify=url)
    end_supervisor(job)
    until(lambda: job.run.nodes())
    cluster.ask("scontrol", "requeue", number_of(job))
    until(lambda: cluster.ask("squeue", "-h", "-o", "%T") == "PENDING")
    time.sleep(waited := 3)
    cluster.start_again(number_of(job))
    until(lambda: '"late failed"' in received.read_text())
    first, _ = allocations(job.run)
    assert job.wait().status().started >= first.started + waited
