"""The sizes of jobs, and the warnings about the disk."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import nblaunch
from nblaunch.shipping.packing import pack_cell
from nblaunch.spec.sizes import format_size
from nblaunch.store import disk
from nblaunch.store.folder import home
from nblaunch.views.table import JobTable
from nblaunch.views.text import describe
from tests.disks import du
from tests.support import until
from tests.views.generated import Generated
from tests.views.pages import page

MIB, GB = 2**20, 10**9


def holding(*arrays):
    job = Generated().end()
    pack_cell("arrays", {"arrays": arrays}, job.run.code)
    return job.run


@pytest.fixture
def runs():
    """Two jobs share 8 MiB, and the first has 4 MiB of its own, twice."""
    shared = np.ones(MIB)
    return holding(shared, np.zeros(MIB // 2), np.zeros(MIB // 2)), holding(shared)


@pytest.fixture
def disk_of(monkeypatch):
    def set_size(total, free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, total - free, free))

    set_size(1000 * GB, 500 * GB)
    return set_size


def grow(path, size):
    path.touch()
    os.truncate(path, size)


def test_ls_gives_each_jobs_size_its_shared_part_and_the_true_total(runs):
    rows = json.loads(subprocess.check_output(["nblaunch", "ls", "--json"]))
    sizes = {row["dir"]: (row["size_bytes"], row["shared_bytes"]) for row in rows}
    assert sizes == {str(run.path): (du(run.path), 8 * MIB) for run in runs}
    done = subprocess.run(["nblaunch", "ls"], capture_output=True, text=True)
    header, _, first = done.stdout.splitlines()
    assert header.split()[-3:] == ["SIZE", "SHARED", "NAME"]
    assert first.split()[-5:-1] == f"{format_size(du(runs[0].path))} 8.00 MiB".split()
    total = du(runs[0].path) + du(runs[1].path) - 8 * MIB
    assert 12 * MIB < total < 13 * MIB
    assert done.stderr.startswith(f"nblaunch: {format_size(total)} on disk for 2 jobs")


def test_the_table_shows_sizes_and_follows_a_deletion(runs):
    table, size = JobTable(nblaunch.jobs()), format_size(du(runs[0].path))
    try:
        assert f"{size} 8.00 MiB shared" in page(table).text
        shutil.rmtree(runs[1].path)
        until(lambda: table.tick() or "shared" not in page(table).text)
        assert size in page(table).text
    finally:
        table.close()


def test_a_view_says_when_the_home_passes_10_gb_and_which_job_is_the_cause(disk_of):
    small, large = Generated().end(), Generated().end()
    grow(large.run.log("rank-1"), 11 * GB)
    warning = f"warning: {home()} holds 10.2 GiB or more."
    until(lambda: f"{warning} This job's run folder has 10.2 GiB." in describe(large.job))
    assert f"{warning} `nblaunch ls --all`" in describe(small.job)
    shutil.rmtree(large.run.path)
    until(lambda: "warning" not in describe(small.job))


def test_shared_data_counts_once_toward_the_10_gb(disk_of):
    first, second = Generated().end(), Generated().end()
    grow(first.run.path / "data", 6 * GB)
    os.link(first.run.path / "data", second.run.path / "data")
    assert disk.disk_warnings(first.run) == []


def test_a_large_home_is_measured_a_little_at_each_call(disk_of, monkeypatch):
    monkeypatch.setattr(disk, "_TIME_PER_CALL", -1)
    monkeypatch.setattr(disk, "_FILES_PER_CALL", 0)
    run = Generated().end().run
    for number in range(11):
        grow(run.path / str(number), GB)
    answers = [bool(disk.disk_warnings(run)) for _ in range(100)]
    assert not any(answers[:10]) and answers == sorted(answers) and answers[-1]


@pytest.mark.parametrize(
    ("total", "free", "is_low"),
    [
        (8, 0.5, True),
        (8, 2, False),
        (100, 4, True),
        (100, 6, False),
        (9000, 50, False),
        (0, 0, False),
    ],
)
def test_a_view_says_when_the_disk_runs_low(disk_of, total, free, is_low):
    disk_of(total * GB, int(free * GB))
    assert ("free. Once it is full" in describe(Generated().job)) == is_low
