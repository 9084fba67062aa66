import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import nblaunch
from nblaunch.client.cleaning import clean
from nblaunch.store.folder import all_runs, home, new_run
from nblaunch.store.records import Status
from nblaunch.system import locks
from nblaunch.system.files import write_record
from nblaunch.system.processes import ProcessId
from tests import programs
from tests.cells import run_cell, succeeded
from tests.disks import du
from tests.support import until, write
from tests.views.generated import Generated

MB = 10**6
SLOW_TO_SHIP = """
    import pathlib, time
    import nblaunch

    class Slow:
        def __reduce__(self):
            pathlib.Path("shipping").touch()
            time.sleep(600)

    nblaunch.launch(print, (bytes(5_000_000), Slow()), **{options})
"""


def ended(*args):
    job = succeeded(nblaunch.launch(lambda *args: None, args, devices="cpu"))
    until(lambda: not locks.is_held(job.run.lock_file))
    return job


def age(run, seconds):
    for path in (run.path, *run.path.rglob("*")):
        os.utime(path, (time.time() - seconds,) * 2)


def test_only_ended_jobs_are_deleted():
    job, running = ended(), nblaunch.launch(write("waits.py", programs.WAITS))
    assert clean(older_than=3600).deleted == 0
    done = clean()
    assert (done.deleted, done.kept, nblaunch.jobs()) == (1, 1, [running])
    with pytest.raises(nblaunch.LaunchError, match="deleted"):
        job.result()


def test_shared_data_is_freed_with_its_last_job_and_the_amount_is_true():
    shared = np.arange(MB)
    first, second = ended(shared, np.ones(MB // 4)), ended(shared)
    for job, expected in ((first, 2 * MB), (second, 8 * MB)):
        before = du(home())
        assert clean([job.id]).freed == before - du(home()) == pytest.approx(expected, abs=MB / 2)
    assert du(home()) < MB / 10


def test_the_data_of_a_folder_that_was_deleted_by_hand_is_freed():
    shutil.rmtree(ended(np.arange(MB)).dir)
    assert clean().freed >= 8 * MB > 80 * du(home())


@pytest.mark.parametrize("options", [{}, {"group": "g"}])
def test_a_launch_is_kept_while_it_ships_and_deleted_once_it_is_killed(options):
    script = write("kernel.py", SLOW_TO_SHIP.format(options=options))
    with subprocess.Popen([sys.executable, script]) as kernel:
        try:
            until(lambda: os.path.exists("shipping"))
            (run,) = all_runs()
            age(run, 1000)
            assert "being launched" in clean().notes[0]
            assert clean([run.path.name]).deleted == 0
            run.lock_file.touch()
        finally:
            kernel.kill()
    assert (clean().deleted, all_runs()) == (1, [])


@pytest.mark.parametrize(
    "text",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\0", b'{"format": 1, "id', b'{"format": "x"}'],
)
def test_a_damaged_folder_is_deleted_once_its_job_has_ended(text):
    job = Generated()
    job.run.manifest_file.write_bytes(text)
    assert clean().deleted == 0
    job.end()
    assert clean(older_than=3600).deleted == 0
    assert (clean().deleted, all_runs()) == (1, [])


def test_a_damaged_folder_whose_rank_lives_is_deleted_only_by_name():
    job = Generated(nproc=1).end("running")  # its supervisor is gone
    job.run.manifest_file.write_text("{")
    with subprocess.Popen(["sleep", "600"]) as rank:
        try:
            place = {"host": socket.gethostname(), "node": 0, "local_rank": 0, "launch": 0}
            rest = {"attempt": 1, "log_offset": 0, "metrics_offset": 0}
            job.event(0, "started", pid=rank.pid, born=ProcessId.of(rank.pid)[1], **place, **rest)
            age(job.run, 1000)
            assert f"still running. `nblaunch clean {job.id}`" in clean().notes[0]
            assert (clean([job.id]).deleted, rank.poll()) == (1, -signal.SIGTERM)
        finally:
            rank.kill()


@pytest.mark.parametrize("lock", [None, "", "another-host"])
def test_a_folder_with_no_known_owner_is_deleted_after_two_quiet_minutes(lock):
    (run := new_run()).create()
    if lock is not None:
        run.lock_file.write_text(lock)
    age(run, 1000)
    (run.path / "logs" / "rank-0.log").touch()
    assert "last two minutes" in clean().notes[0]
    age(run, 130)
    assert clean().deleted == 1


@pytest.mark.parametrize("text", ['{"format": 99}', '{"format": 2, "id": "cut sh'])
def test_a_newer_format_and_the_users_own_files_are_never_deleted(text):
    (run := new_run()).create()
    run.manifest_file.write_text(text)
    age(run, 1000)
    write(home() / "runs/notes/todo.txt", "")
    write(home() / "runs/20260101-000000-abcdef", "")
    before = all_runs()
    assert (clean(all=True).deleted, all_runs()) == (0, before)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_job_that_slurm_may_still_hold_is_deleted_only_by_name(monkeypatch, damaged):
    monkeypatch.setenv("PATH", "")  # so that no new supervisor asks Slurm
    job = Generated().end()
    write_record(job.run.status_file, Status(state="queued", slurm_job="17"))
    age(job.run, 1000)
    if damaged:
        job.run.manifest_file.write_text("{")
    assert "Slurm job 17" in clean().notes[0]
    assert clean([job.run.path.name]).deleted == 1


def test_the_cells_of_a_running_group_stay_so_that_its_functions_get_new_values():
    first = run_cell("def scaled(): return scale", "scale = 1", group="g")
    assert "cell of group g" in clean().notes[0]
    assert run_cell("scaled()", "scale = 2", group="g").result() == 2
    nblaunch.attach("g").stop()
    assert clean().deleted == 3 and not first.dir.exists()


def test_several_at_once_delete_each_folder_once():
    for _ in range(60):
        Generated().end()
    command, pipe = ["nblaunch", "clean"], subprocess.PIPE
    cleans = [subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) for _ in range(3)]
    outputs = [process.communicate() for process in cleans]
    assert [process.returncode for process in cleans] == [0, 0, 0], outputs
    assert sum(int(stdout.split()[1]) for stdout, _ in outputs) == 60


def test_a_folder_that_another_process_deletes_meanwhile_is_no_error(monkeypatch):
    Generated().end()
    delete = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda path: [delete(path), delete(path)])
    done = clean()
    assert (done.deleted, done.errors, all_runs()) == (0, [], [])


def test_a_folder_that_cannot_be_deleted_is_named_and_the_others_go(monkeypatch):
    stuck, _ = Generated().end(), Generated().end()
    delete = shutil.rmtree

    def refuse(path):
        if path == stuck.run.path:
            raise OSError(errno.EACCES, "")
        delete(path)

    monkeypatch.setattr(shutil, "rmtree", refuse)
    (error,) = clean().errors
    assert f"{stuck.run.path}: Permission denied" in error and all_runs() == [stuck.run]
