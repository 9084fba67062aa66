"""`make soak`: launches with a random fault each must leave no process, port or wrong state."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter

import psutil

import nblaunch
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
    job = nblaunch.launch(
        write("t.py", PROGRAM), args, nproc=2, stop_grace=1, cold=chance.random() < 0.25
    )
    processes, port = [], 0
    if name == "stop during start-up":
        time.sleep(chance.uniform(0, 0.3))
    else:
        printed(job, "ready", 2)
        processes, port = job_processes(job), int(job.logs(rank=0).split()[3])
        time.sleep(chance.uniform(0, 0.5))
    fault(job)
    job.wait(60)
    assert (job.state, job.failure and job.failure.kind) == (state, kind), job.status()
    until(lambda: not living(processes) and not processes_in(folder), 30)
    until(lambda: port not in listening(), 30)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, tally = random.Random(args.seed), Counter()
    for number in range(1, args.launches + 1):
        name, folder = chance.choice(list(FAULTS)), os.path.realpath(tempfile.mkdtemp())
        print(f"{number:>3} {name} (in {folder})", flush=True)
        trial(chance, name, folder)
        os.chdir("/")
        shutil.rmtree(folder)
        tally[name] += 1
    print(f"{args.launches} launches left no process, port or wrong state: {dict(tally)}")


if __name__ == "__main__":
    main()
