"""`make soak`: launches with a random fault each must leave no process, port or wrong state."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import nblaunch
from tests.backends.clusters.slurmd import running_cluster
from tests.support import job_processes, living, printed, rank_processes, until, write

PROGRAM = """
import os, signal, subprocess, sys, time
import torch, torch.distributed as dist

rank = int(os.environ["RANK"])
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
dist.init_process_group("gloo")
print("ready on port", os.environ["MASTER_PORT"])
while True:
    order = open("order").read() if os.path.exists("order") else ""
    if rank == 1 and order not in ("", "finish"):
        exec(order)
    finish = torch.tensor(int(order == "finish"))
    dist.all_reduce(finish)
    if finish:
        break
    time.sleep(0.01)
"""


def order(text):
    return lambda job: write("next", text).rename("order")


def kill_supervisor(job):
    job_processes(job)[0].kill()
    job.wait().stop()


def delete_folder(job):
    shutil.rmtree(job.dir.rename("deleted"))


def stop_from_two_processes(job):
    with subprocess.Popen(
        [sys.executable, "-m", "nblaunch", "stop", job.id], stdout=subprocess.PIPE
    ):
        job.stop()


def hang_once(job):
    order("os.rename('order', 'done'); time.sleep(600)")(job)
    printed(job, "ready", 4)
    order("finish")(job)


def requeue(cause):
    def fault(job):
        cause(number := until(lambda: job.status().slurm_job))
        CLUSTER.start_again(number)
        printed(job, "ready", 4)
        order("finish")(job)

    return fault


def fail_a_node(number):
    for change in ("state=down", "state=resume"):
        CLUSTER.ask("scontrol", "update", "node=elm", change, "reason=soak")


CLUSTER = None
REQUEUED = {"nproc": 1, "slurm": True, "nnodes": 2, "requeue": True}

# What is done to a running job, and the state and kind of failure that must follow.
FAULTS = {
    "none": (order("finish"), "succeeded", None),
    "raise": (order("raise ValueError"), "failed", "exception"),
    "exit": (order("os._exit(3)"), "failed", "exit-code"),
    "segfault": (order("import ctypes; ctypes.string_at(0)"), "failed", "segfault"),
    "kill a rank": (lambda job: rank_processes(job)[1].kill(), "failed", "host-oom-kill"),
    "kill the launcher": (
        lambda job: rank_processes(job)[0].parent().kill(),
        "failed",
        "launcher-killed",
    ),
    "kill the supervisor": (kill_supervisor, "lost", None),
    "freeze a rank, then stop": (
        lambda job: (rank_processes(job)[0].send_signal(signal.SIGSTOP), job.stop()),
        "stopped",
        None,
    ),
    "freeze the supervisor, then stop": (
        lambda job: (job_processes(job)[0].send_signal(signal.SIGSTOP), job.stop()),
        "stopped",
        None,
    ),
    "stop twice at once": (stop_from_two_processes, "stopped", None),
    "delete the run folder": (delete_folder, "lost", None),
    "stop during start-up": (nblaunch.Job.stop, "stopped", None),
    "hang": (order("time.sleep(600)"), "failed", "hang"),
    "hang, restart": (hang_once, "succeeded", None),
    "preempt, requeue": (requeue(lambda _: CLUSTER.preempt()), "succeeded", None),
    "fail a node, requeue": (requeue(fail_a_node), "succeeded", None),
}
OPTIONS = {
    "hang": {"hang_timeout": 10},
    "hang, restart": {"hang_timeout": 10, "max_restarts": 1},
    "preempt, requeue": REQUEUED,
    "fail a node, requeue": REQUEUED,
}


def processes_in(folder):
    """A job's processes are those that work in its folder, however they were detached."""
    found = (p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(folder))
    return living(p for p in found if p.pid != os.getpid())


def listening():
    return {s.laddr.port for s in psutil.net_connections() if s.status == psutil.CONN_LISTEN}


def trial(chance, name, folder):
    fault, state, kind = FAULTS[name]
    os.chdir(folder)
    os.environ["NBLAUNCH_HOME"] = f"{folder}/home"
    args = chance.choice([[], ["stubborn"]])
    options = {"nproc": 2, "stop_grace": 1, "cold": chance.random() < 0.25} | OPTIONS.get(name, {})
    job = nblaunch.launch(write("t.py", PROGRAM), args, **options)
    processes, port = [], 0
    if name == "stop during start-up":
        time.sleep(chance.uniform(0, 0.3))
    elif "slurm" in options:
        printed(job, "ready", 2)
    else:
        printed(job, "ready", 2)
        processes, port = job_processes(job), int(job.logs(rank=0).split()[3])
        time.sleep(chance.uniform(0, 0.5))
    fault(job)
    job.wait(60)
    assert (job.state, job.failure and job.failure.kind) == (state, kind), job.status()
    until(lambda: not living(processes) and not processes_in(folder), 30)
    until(lambda: port not in listening(), 30)
    until(lambda: not CLUSTER or not CLUSTER.processes(), 60)


def start_cluster(stack):
    """Returns the faults that can be run here."""
    global CLUSTER
    try:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        CLUSTER = stack.enter_context(running_cluster(folder))
    except pytest.skip.Exception as reason:
        print(f"No job is requeued: {reason}.")
    return [name for name in FAULTS if CLUSTER or OPTIONS.get(name) is not REQUEUED]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the faults with this text in their names")
    args = parser.parse_args()
    chance, tally = random.Random(args.seed), Counter()
    with contextlib.ExitStack() as stack:
        faults = [name for name in start_cluster(stack) if args.only in name]
        for number in range(1, args.launches + 1):
            name, folder = chance.choice(faults), os.path.realpath(tempfile.mkdtemp())
            print(f"{number:>3} {name} (in {folder})", flush=True)
            trial(chance, name, folder)
            os.chdir("/")
            shutil.rmtree(folder)
            tally[name] += 1
    print(f"{args.launches} launches left no process, port or wrong state: {dict(tally)}")


if __name__ == "__main__":
    main()
