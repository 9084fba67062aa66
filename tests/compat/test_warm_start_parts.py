"""A warm start's private parts. tests/forkserver shows them at work in real jobs."""

import multiprocessing.process
import os
import runpy
import subprocess
import sys

import pytest

import nblaunch
from nblaunch.backends import environment
from nblaunch.backends.warm import pool
from nblaunch.compat import stdlib, torchrun
from nblaunch.compat.private import Unsupported
from tests.support import TIMEOUT, write

FORKSERVER_WITH_ANOTHER_TORCH = """
import runpy
import torch

del torch.cuda._is_in_bad_fork
runpy.run_module("nblaunch.supervisor.warm", run_name="__main__")
"""


@pytest.fixture
def popen(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "_execute_child", subprocess.Popen._execute_child)


def test_popen_takes_a_child_of_ours_in_place_of_its_own(popen):
    def start(command, env, streams):
        actions = [(os.POSIX_SPAWN_DUP2, streams[1], 1)]
        return os.posix_spawn("/bin/sh", ["sh", "-c", "echo $A; exit 3"], env, file_actions=actions)

    stdlib.replace_popen(start)
    result = subprocess.run(["no-such-program"], env={"A": "ours"}, capture_output=True)
    assert (result.returncode, result.stdout) == (3, b"ours\n")


def test_popen_runs_what_we_leave_to_it_and_all_that_is_not_plain(popen):
    stdlib.replace_popen(lambda command, env, streams: env.update(A="changed"))
    command = ["/bin/sh", "-c", "echo $A"]
    assert subprocess.check_output(command, env={"A": "own"}) == b"changed\n"
    assert subprocess.check_output(command, env={"A": "own"}, cwd="/") == b"own\n"


def test_another_way_to_start_processes_is_noticed(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "_execute_child", lambda self, args, env: None)
    with pytest.raises(Unsupported, match="Popen"):
        stdlib.check_fork_parts()


def test_timed_imports_leave_no_frame_in_a_traceback():
    write("broken.py", "import json.tool\n1 / 0")
    program = "from nblaunch.compat import stdlib; stdlib.time_imports(print); import broken"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith("json.tool ")
    assert result.stderr.count("File ") == 2


def test_the_first_steps_of_torchrun_can_be_rehearsed():
    environ = dict(os.environ)
    torchrun.rehearse()
    assert dict(os.environ).keys() - environ.keys() <= {"TORCHINDUCTOR_CACHE_DIR"}


def test_a_shortened_rendezvous_names_its_events_as_before(monkeypatch):
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous as module

    def name():
        return module.get_method_name()

    pauses, before = [], name()
    monkeypatch.setattr(module, "get_method_name", module.get_method_name)
    monkeypatch.setattr(module, "_delay", pauses.append)
    torchrun.shorten_rendezvous(one_node=True)
    module._delay(seconds=(0, 0.3)), module._delay(seconds=1)
    assert (name(), pauses) == (before, [1])


def test_the_check_for_cuda_is_there_or_missed_loudly(monkeypatch):
    assert torchrun.bad_fork_check()() is False
    monkeypatch.delattr("torch.cuda._is_in_bad_fork")
    with pytest.raises(Unsupported, match="_is_in_bad_fork"):
        torchrun.bad_fork_check()


@pytest.mark.parametrize(
    ("module", "name"), [(runpy, "_run_module_as_main"), (multiprocessing.process, "ORIGINAL_DIR")]
)
def test_a_python_without_a_private_part_is_noticed(monkeypatch, module, name):
    stdlib.check_fork_parts()
    monkeypatch.delattr(module, name)
    with pytest.raises(Unsupported, match=name):
        stdlib.check_fork_parts()


def test_variables_that_are_read_by_name_are_recorded():
    with stdlib.recording_variables() as readers:
        os.environ.get("ONE"), os.getenv("TWO"), os.environ.copy(), list(os.environ.items())
        dict(os.environ), {**os.environ}
    os.getenv("THREE")
    assert readers == {"ONE": {__name__}, "TWO": {__name__}}


@pytest.mark.skipif(sys.platform != "linux", reason="jobs start warm on Linux only")
def test_a_job_starts_cold_and_says_why_if_torch_has_changed(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))  # a forkserver of its own
    home = pool.folder(os.environ)
    write(home / "changed.py", FORKSERVER_WITH_ANOTHER_TORCH)
    path = pool.start(home, sys.executable, environment.for_forkserver(os.environ), "changed")
    try:
        status = nblaunch.launch(print).wait(TIMEOUT).status()
    finally:
        path.unlink()
    assert (status.state, status.start) == ("succeeded", "cold")
    assert "_is_in_bad_fork" in status.cold_because
