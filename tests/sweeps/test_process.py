"""A sweep's one process, and its points while they are only run folders."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.backends.queue import cores
from nblaunch.system import locks
from tests.support import TIMEOUT, living, printed, until, write

HOLDS = """
    import os, time, nblaunch
    lr = nblaunch.config().lr
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.05)
    nblaunch.log(step=1, loss=lr)
    print("ran with", int(lr))
"""


def cli(*words):
    return subprocess.run(["nblaunch", *words], capture_output=True, text=True)


def held_sweep(points, **options):
    """Its first point has all cores until the file `go` exists, and its second is in the queue."""
    grid = {"lr": range(1, points + 1)}
    runs = nblaunch.sweep(write("hold.py", HOLDS), grid, nproc=cores(), name="held", **options)
    printed(runs[0], "waiting")
    until(lambda: "core" in runs[1].status().detail)
    return runs


def process_of(sweep):
    return psutil.Process(sweep.status().supervisor[0])


def test_a_waiting_point_is_a_job_but_no_process_and_no_open_file():
    runs = held_sweep(30)
    assert [job.state for job in runs[1:]] == ["queued"] * 29
    assert [bool(job.status().supervisor) for job in runs] == [True] * 2 + [False] * 28
    assert process_of(runs).num_fds() < 20
    assert (runs[5].logs(), list(runs[5].provenance["files"])) == ("", ["hold.py"])
    with pytest.raises(TimeoutError, match="held lr=1 is still running"):
        runs.wait(0.1)

    for job in runs[3:-1]:
        job.stop()
    assert (runs[3].state, runs[3].pruned, runs[3].settled) == ("stopped", False, True)
    assert cli("clean", runs[4].id).stdout == "Deleted 1 run folder, and kept 0.\n"
    assert cli("clean", runs[-1].id).stdout == "Deleted 0 run folders, and kept 1.\n"
    again = runs[-1].rerun(nproc=1)

    write("hold.py", "print('edited')")
    Path("go").touch()
    ran = [job for job in runs.wait(TIMEOUT) if job.state == "succeeded"]
    rates = [job.logs(0).split()[-1] for job in (*ran, again.wait())]
    assert rates == ["1", "2", "3", "30", "30"]
    starts = [job.status().started for job in ran]
    assert starts == sorted(starts)
    assert (runs.state, runs.best) == ("succeeded", runs[0])
    assert not list(runs.dir.glob("template-*"))


def test_waiting_points_are_lost_with_the_process_and_only_then(monkeypatch):
    runs = held_sweep(3)
    with monkeypatch.context() as elsewhere:  # a host that does not see the locks
        elsewhere.setattr(socket, "gethostname", lambda: "another")
        elsewhere.setattr(locks, "query", lambda path: False)
        os.utime(runs.dir / "lock", (0, 0))
        until(lambda: (runs.state, runs[2].state) == ("running", "queued"))  # by its heartbeat
    process_of(runs).kill()
    until(lambda: runs.state == "lost")  # its lock lasts until its last thread has ended
    assert [each.state for each in (runs, *runs)] == ["lost", "running", "queued", "lost"]
    assert "its sweep" in runs[2].status().detail
    assert not runs.ended
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another")
        os.utime(runs.dir / "lock", (0, time.time() - 121))
        assert runs[2].state == "lost"
    runs.stop()
    assert [job.state for job in runs] == ["stopped", "stopped", "lost"]


def test_at_a_signal_no_more_points_start_and_the_started_ones_go_on():
    runs = held_sweep(3)
    process_of(runs).send_signal(signal.SIGTERM)
    until(lambda: runs.state == "stopped")
    Path("go").touch()
    assert [job.state for job in runs.wait(TIMEOUT)] == ["succeeded", "succeeded", "stopped"]
    assert "SIGTERM" in runs[2].status().detail


def test_the_command_lists_reads_stops_and_cleans_a_sweep():
    runs = held_sweep(3)
    rows = [line.split() for line in cli("ls").stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [[each.id, each.state] for each in (runs, *runs)]
    assert [job["sweep"] for job in json.loads(cli("ls", "--json").stdout)] == [runs.id] * 3
    logs = cli("logs", "held", "--rank", "0").stdout
    assert logs == f"==> held lr=1 ({runs[0].id}) <==\nwaiting\n"
    assert "Export one of its points" in cli("export", runs.id[-6:], "out").stderr
    assert cli("clean", "held").stdout == "Deleted 0 run folders, and kept 3.\n"

    process = process_of(runs)
    assert cli("stop", "held").stdout == f"held ({runs.id}) stopped\n"
    assert [job.state for job in runs] == ["stopped"] * 3
    until(lambda: not living([process]))
    assert cli("clean", "held").stdout == "Deleted 3 run folders, and kept 0.\n"
    assert not runs.dir.exists()


def test_a_list_of_points_may_repeat_one_and_differ_in_its_keys():
    points = [{"lr": 1}, {"lr": 1}, {"lr": 2, "steps": 5}]
    runs = nblaunch.sweep(write("hold.py", HOLDS), points, output_dir="out", max_parallel=1)
    titles = [job.name.removeprefix("hold.py ") for job in runs]
    assert titles == ["lr=1 #1", "lr=1 #2", "lr=2 steps=5"]
    assert len({job.output_dir for job in runs}) == 3
    printed(runs[0], "waiting")
    assert not runs[1].status().supervisor
    found = nblaunch.attach("hold.py")
    assert (found.id, list(found)) == (runs.id, list(runs))
    assert [found.values_of(job) for job in found] == points
    assert [sweep.id for sweep in nblaunch.jobs().sweeps] == [runs.id]
    assert nblaunch.compare("hold.py").jobs == runs.jobs


def test_a_waiting_point_runs_the_bash_script_of_the_call():
    text = """
        while [ -e probed ] && [ ! -e go ]; do sleep 0.05; done
        touch probed
        echo as it was
    """
    runs = nblaunch.sweep(write("run.sh", text), [{}, {}], max_parallel=1)
    until(lambda: runs[0].status().started)
    os.replace(write("new.sh", "echo edited"), "run.sh")
    Path("go").touch()
    assert runs.wait(TIMEOUT)[1].logs() == "[script] as it was\n"


def test_the_cells_of_a_group_may_be_a_sweep():
    runs = nblaunch.sweep(lambda: nblaunch.config().lr, {"lr": [1, 2]}, group="ranks", wait=True)
    assert (runs.state, [job.result() for job in runs]) == ("succeeded", [1, 2])
    assert [job.manifest.sweep for job in runs] == [runs.id] * 2
