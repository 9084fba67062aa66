"""The machine's GPUs are made up here: the ranks only report which ones they were given."""

import os

import pytest

import nblaunch
from nblaunch.planning import machine
from tests.support import job_processes, printed, until, write


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    gpus = [machine.Gpu(index=i, id=id, name="card", total_bytes=1) for i, id in enumerate("457")]
    monkeypatch.setattr(machine, "visible_gpus", lambda *_: tuple(gpus))
    write(
        "holds.py",
        """
        import os, sys, time
        print(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("HIP_VISIBLE_DEVICES"), "held")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.02)
        """,
    )


def hold(release, **options):
    return nblaunch.launch("holds.py", [release], **options)


def given(job):
    printed(job, "held")
    return next(filter(None, (job.logs(rank) for rank in job.run.ranks()))).split()[:2]


def queued(job):
    until(lambda: job.state == "queued")
    return job.status().detail


def test_jobs_get_gpus_that_no_other_holds_and_wait_their_turn():
    first = hold("a", nproc=2)
    assert given(first) == ["4,5", "None"]
    big = hold("b", nproc=3, time_limit=600)
    assert queued(big) == f"Waiting for 3 GPUs: GPU 4, 5 in use by job {first.id}."
    small = hold("c", nproc=1)
    assert queued(small).endswith("behind 1 other job.")
    assert big.status().started is None
    write("a", "")
    assert given(big)[0] == "4,5,7"
    assert small.state == "queued"
    write("b", "")
    assert given(small)[0] == "4"


def test_chosen_devices_are_waited_for_unless_shared():
    first = hold("a", devices="1")
    assert given(first)[0] == "5"
    waiting = hold("b", devices="1")
    queued(waiting)
    assert given(hold("c", devices="1", share_devices=True))[0] == "5"
    assert given(hold("d", devices="2"))[0] == "7"
    waiting.stop()
    assert (waiting.state, waiting.run.ranks()) == ("stopped", [])


def test_a_dead_holder_frees_its_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(os.environ, "HIP_VISIBLE_DEVICES", "4,5,7")
    first = hold("a", devices="0")
    assert given(first) == ["None", "4"]
    second = hold("b", devices="0")
    queued(second)
    job_processes(first)[0].kill()
    assert given(second) == ["None", "4"]
