"""A script's warm launcher is no descendant of the script, and must behave as if it were one."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.system import locks
from tests import programs
from tests.forkserver.starts import linux_only, other_environment, warm
from tests.support import TIMEOUT, living, printed, rank_processes, until, write

pytestmark = linux_only

TORCHRUN = "torchrun --standalone --nproc-per-node 2"
COUNTS_SIGNALS = """
import signal, sys, time

got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(time.monotonic()))
print("ready")
while not got or time.monotonic() < got[0] + 1:
    time.sleep(0.02)
print("SIGTERM came", len(got))
"""


def start(text, program, **options):
    write("t.py", program)
    return warm(write("run.sh", text), **options)


def test_the_script_gets_the_output_and_the_exit_code():
    program = "import os, sys; print('rank', os.environ['RANK']); sys.exit(int(sys.argv[1]))"
    text = f"""
        {TORCHRUN} t.py 0 | sort > out
        echo first ${{PIPESTATUS[0]}}
        torchrun --standalone t.py 3 > /dev/null 2>&1
        echo second $?
        """
    job = start(text, program).wait(TIMEOUT)
    assert Path("out").read_text() == "rank 0\nrank 1\n"
    assert "first 0" in job.logs() and "second 1" in job.logs()
    assert (job.state, job.failure.rank) == ("failed", 0)


@pytest.mark.parametrize("by", ["stop", "script"])
def test_each_rank_gets_sigterm_once(by):
    text = f"{TORCHRUN} t.py &\nuntil [ -e go ]; do sleep 0.05; done\nkill $!; wait"
    job = start(text, COUNTS_SIGNALS)
    printed(job, "ready", 2)
    job.stop() if by == "stop" else write("go", "")
    assert job.wait(TIMEOUT).logs().count("SIGTERM came 1") == 2


def test_stop_ends_the_orphans_of_ranks_and_the_launchers_parent():
    job = start(f"{TORCHRUN} t.py", programs.CLINGS, stop_grace=0.5)
    printed(job, "ready", 2)
    parent = rank_processes(job)[0].parent().parent()
    until(lambda: len(living(parent.children())) == 3)  # the launcher, and two orphans
    processes = [parent, *parent.children(recursive=True)]
    assert len(until(lambda: job.run.nodes()[0].usage)) == 2
    job.stop()
    assert job.state == "stopped"
    assert not living(processes)
    assert not locks.is_held(Path("lock-0")) and not locks.is_held(Path("lock-1"))


@pytest.mark.parametrize("victim", ["supervisor", "call", "parent", "launcher"])
def test_no_rank_outlives_a_process_above_it(victim):
    job = start(f"{TORCHRUN} t.py", programs.WAITS)
    printed(job, "ready", 2)
    ranks, supervisor = rank_processes(job), psutil.Process(job.status().supervisor[0])
    (call,) = [p for p in supervisor.children(recursive=True) if "launcher" in p.cmdline()]
    launcher = ranks[0].parent()
    found = {"supervisor": supervisor, "call": call, "launcher": launcher}
    found.get(victim, launcher.parent()).send_signal(signal.SIGKILL)
    until(lambda: not living([*ranks, launcher]))
    assert job.wait(TIMEOUT).state == ("lost" if victim == "supervisor" else "failed")


def test_a_script_with_its_own_environment_is_warm_and_finds_only_its_packages(folder):
    write(other_environment(folder) / "only_there.py", "")
    program = """
        import os, sys
        was_loaded = "torch" in sys.modules
        import only_there, torch
        is_default = torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")
        print(was_loaded, sys.prefix, is_default)
        """
    text = """
        source other/bin/activate
        export ATEN_CPU_CAPABILITY=default
        python -m torch.distributed.run --standalone t.py
        """
    write("t.py", program)
    jobs = [nblaunch.launch(write("run.sh", text)).wait(TIMEOUT) for _ in range(2)]
    assert [job.logs(rank=0) for job in jobs] == [f"True {folder / 'other'} True\n"] * 2
    assert [job.status().start for job in jobs] == ["warm"] * 2


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("nice", "another priority"),
        ("./watch", "watch runs the launcher"),
        ("TORCH_COMPILE_DEBUG=1", "TORCH_COMPILE_DEBUG takes effect only"),
        ("LD_LIBRARY_PATH=/usr/lib:./lib", "relative path"),
    ],
)
def test_a_call_that_a_fork_would_not_serve_is_cold_and_says_why(before, reason):
    shutil.copy(shutil.which("timeout"), "watch")
    write("t.py", "")
    call = f"{before} {'100' * (before == './watch')} {TORCHRUN} t.py"
    job = nblaunch.launch(write("run.sh", call))
    assert until(lambda: job.status().start) == "cold"
    assert reason in job.status().cold_because


def test_a_script_with_no_launcher_is_not_said_to_be_warm():
    status = nblaunch.launch(write("run.sh", "true")).wait(TIMEOUT).status()
    assert (status.start, status.cold_because) == ("cold", "no launcher was started")


def test_cold_is_cold_for_a_script_too():
    write("t.py", "import sys; print('torch' in sys.modules)")
    job = nblaunch.launch(write("run.sh", "torchrun --standalone t.py"), cold=True).wait(TIMEOUT)
    assert (job.logs(rank=0), job.status().cold_because) == ("False\n", "--cold was given")
