"""Stop and the time limit end a job, whatever its supervisor is doing."""

import subprocess
import sys

import psutil
import pytest

import nblaunch
from nblaunch.store import stopping
from tests import programs
from tests.support import living, printed, rank_processes, until, write

SENTENCE = "the quick brown fox jumps over the lazy dog and runs on through the forest"
BACKTRACKS = r"(\w+ ?)+: (?P<acc>[\d.]+)"
PTRACE_ATTACH = 16


def supervisor_of(job):
    return psutil.Process(until(lambda: job.status().supervisor)[0])


def suspend(process):
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


def start(kind, **options):
    """A running job of two ranks."""
    script = write("waits.py", programs.WAITS)
    if kind == "shell":
        job = nblaunch.launch(write("run.sh", f"torchrun --nproc_per_node 2 {script}"), **options)
    elif kind == "group":
        job = nblaunch.launch(wait_in_group, nproc=2, group="g", **options)
    else:
        job = nblaunch.launch(script, nproc=2, cold=kind == "cold", **options)
    printed(job, "ready", 2)
    return job


def wait_in_group():
    import time

    print("ready")
    time.sleep(600)


def by_button(job):
    job.request_stop()


def by_command(job):
    subprocess.run([sys.executable, "-m", "nblaunch", "stop", job.id], check=True)


def from_another_host(job):
    """It can send no signal."""
    (job.dir / "requests" / "stop").touch()


@pytest.mark.parametrize(
    ("kind", "stop"),
    [
        ("warm", nblaunch.Job.stop),
        ("warm", from_another_host),
        ("cold", by_button),
        ("shell", by_command),
    ],
)
def test_stop_ends_a_job_whose_supervisor_is_suspended(kind, stop):
    job = start(kind)
    ranks = rank_processes(job)
    suspend(supervisor_of(job))
    stop(job)
    assert (job.wait(60).state, job.status().detail) == ("stopped", "Stopped on request.")
    assert not living(ranks)


def test_stop_ends_a_cell_and_a_group_whose_supervisors_are_suspended():
    cell, group = start("group"), nblaunch.attach("g")
    ranks = rank_processes(cell)
    for job in (cell, group):
        suspend(supervisor_of(job))
        job.stop()
        assert job.state == "stopped"
    assert not living(ranks)


def test_the_time_limit_ends_a_job_whose_supervisor_is_suspended():
    job = nblaunch.launch(write("waits.py", programs.WAITS), time_limit="4s")
    supervisor_of(job).suspend()
    assert job.wait(60).failure.kind == "time-limit"


def test_stop_ends_a_job_whose_supervisor_cannot_be_resumed(monkeypatch):
    monkeypatch.setattr(stopping, "_SILENCE", 1)
    job = start("warm")
    ranks, supervisor = rank_processes(job), supervisor_of(job)
    attach = f"ctypes.CDLL(None).ptrace({PTRACE_ATTACH}, {supervisor.pid}, 0, 0)"
    holds = f"import ctypes; print({attach}); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", holds], **pipes) as debugger:
        if int(debugger.stdout.readline()):
            pytest.skip("needs permission to attach a debugger")
        job.stop()
        assert (job.state, job.status().exit_code) == ("stopped", 143)
        assert "did not respond" in job.status().detail
        assert not living(ranks)
        until(lambda: not living([supervisor]))
    assert job.summary().complete


def test_stop_works_when_its_request_cannot_be_written():
    job = start("warm")
    supervisor_of(job)
    (job.dir / "requests").rmdir()
    job.stop()
    assert job.state == "stopped"


@pytest.mark.parametrize("time_limit", [None, "3s"])
def test_a_pattern_that_backtracks_costs_only_its_own_lines(time_limit):
    program = f"""
        import time
        print("acc: 0.25")
        for _ in range(3):
            print({SENTENCE!r})
            print({SENTENCE!r} * 50 + ": none")
        print("acc: 0.5")
        print("ready")
        time.sleep(600)
        """
    job = nblaunch.launch(write("talks.py", program), metric=BACKTRACKS, time_limit=time_limit)
    if time_limit:
        assert job.wait(60).failure.kind == "time-limit"
    else:
        printed(job, "ready")
        job.stop()
        assert job.state == "stopped"
    assert job.metrics()["acc"].tolist() == [0.25, 0.5]
    (notice,) = (notice for notice in job.notices if notice.kind != "cannot-save")
    assert notice.kind == "data-lost"
    assert f"--metric '{BACKTRACKS}' took too long" in notice.message


@pytest.mark.parametrize("line", ["step 1 loss 0.5", f"{SENTENCE * 20}: none"], ids=len)
def test_stop_does_not_wait_until_a_flood_is_read(line):
    program = f"""
        import time
        print({line + chr(10)!r} * {30_000_000 // len(line)} + "ready")
        time.sleep(600)
        """
    job = nblaunch.launch(write("floods.py", program), metric=BACKTRACKS)
    until(lambda: job.logs(tail=1).endswith("ready\n"))
    supervisor = supervisor_of(job)
    job.stop()
    assert (job.state, job.summary().complete) == ("stopped", False)
    supervisor.kill()
