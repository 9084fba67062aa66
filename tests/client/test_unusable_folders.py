"""A working folder that has been deleted, and a home that cannot be written."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import nblaunch
from nblaunch.store.folder import home
from tests import programs
from tests.cells import succeeded
from tests.disks import read_only
from tests.support import printed, write

DELETED = "working folder has been deleted"


@pytest.fixture
def job():
    return succeeded(nblaunch.launch(lambda: print("hello") or 7, name="first", devices="cpu"))


@pytest.fixture
def leave(folder):
    def into_a_deleted_folder():
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir(folder / "gone")

    yield into_a_deleted_folder
    os.chdir(folder)


def test_without_a_working_folder_jobs_are_found_and_read(job, folder, leave):
    leave()
    assert nblaunch.jobs(all=True) == [nblaunch.attach("first")] == [job]
    assert (job.result(), job.logs(rank=0)) == (7, "hello\n")
    assert (job.export(folder / "out") / "run.sh").exists()


def test_what_needs_a_working_folder_says_that_it_is_gone(job, leave, monkeypatch):
    script = write("train.py", "")
    leave()
    for call in (
        nblaunch.jobs,
        job.rerun,
        lambda: nblaunch.launch(print),
        lambda: nblaunch.launch(script, cwd="/"),
        lambda: nblaunch.plan("train.py"),
        lambda: nblaunch.sweep(print, {"lr": [1]}),
        lambda: nblaunch.estimate(print),
        lambda: nblaunch.notebook_launcher(print),
        lambda: job.export("out"),
        lambda: monkeypatch.setenv("NBLAUNCH_HOME", "home") or nblaunch.attach("first"),
    ):
        with pytest.raises(nblaunch.LaunchError, match=DELETED):
            call()


def test_the_command_without_a_working_folder(job, leave):
    leave()
    works = ["ls --all", "logs first", "stop first", "clean --all"]
    for line in ["ls", "logs", "run train.py", "export first out", "clean", *works]:
        done = subprocess.run(["nblaunch", *line.split()], capture_output=True, text=True)
        expected = (0, False) if line in works else (2, True)
        assert (done.returncode, DELETED in done.stderr) == expected, done.stderr


def test_the_magics_without_a_working_folder(kernel, folder):
    kernel.run("import os\nos.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    for cell in ("%%launch\n1", "%%launch --panel\n1", "%%launch --shell\nls", "%launch a.py"):
        error = kernel.attempt(cell).error
        assert error.startswith("LaunchError: ") and DELETED in error
    kernel.run(f"%cd {folder}")
    kernel.run("%%launch --as job\n1 + 1")
    assert kernel.value("job.result()") == 2


def test_a_read_only_home_is_read_and_each_change_is_refused_with_the_cause(job):
    printed(nblaunch.launch(write("waits.py", programs.WAITS)), "ready")
    for line in ("ls", "logs first", "export first out", "run --dry-run waits.py"):
        done = read_only(home(), "nblaunch", *line.split())
        assert done.returncode == 0, done.stderr
    for line in ("run waits.py", "clean"):
        done = read_only(home(), "nblaunch", *line.split())
        assert done.returncode == 2 and "Read-only file system. Set NBLAUNCH_HOME" in done.stderr
    program = """
        import nblaunch, pytest
        ended, running = nblaunch.attach("first"), nblaunch.attach("waits")
        assert ended.result() == 7 and ended.metrics().empty
        in_group = lambda: nblaunch.launch(print, group="g")
        for call in (ended.rerun, running.stacks, in_group):
            with pytest.raises(nblaunch.LaunchError, match="Read-only file system"):
                call()
        running.stop()  # by a signal, which needs no file
        assert running.state == "stopped"
    """
    done = read_only(home(), sys.executable, write("reader.py", program))
    assert done.returncode == 0, done.stderr


def test_a_home_that_cannot_be_listed_is_named(monkeypatch):
    def refuse(path):
        raise PermissionError(13, "")

    (home() / "runs").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", refuse)
        with pytest.raises(nblaunch.LaunchError, match=r"list the jobs in .*Permission denied"):
            nblaunch.jobs()
