import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import nblaunch
from nblaunch.backends.warm import pool
from nblaunch.forkserver.client import start_forkserver
from tests import programs
from tests.forkserver.starts import forkserver, linux_only, other_environment, warm
from tests.support import living, printed, until, write

pytestmark = linux_only

LOOKS_AROUND = """
import __main__, atexit, json, os, resource, signal, sys, tempfile, threading, time
is_fork = "torch" in sys.modules
if "crash" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(1)
import numpy, threadpoolctl, torch

own = ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "NBLAUNCH_RUN", "NBLAUNCH_CONFIG")
own += ("NBLAUNCH_SOURCES", "NBLAUNCH_SOURCES_ADDED", "NBLAUNCH_RELAY", "_")
print(json.dumps({
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "cwd": os.getcwd(),
    "flags": repr(sys.flags), "main": sorted(vars(__main__)), "file": __file__,
    "env": {k: v for k, v in os.environ.items() if k not in own},
    "threads": [torch.get_num_threads(), torch.get_num_interop_threads()],
    "pools": sorted({(p["user_api"], p["num_threads"]) for p in threadpoolctl.threadpool_info()}),
    "signals": [str(signal.getsignal(s)) for s in (2, 1, 10, 13, 15, 17)],
    "is_fork": is_fork, "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    "leader": os.getsid(0) == os.getpid(), "umask": os.umask(0), "stdin": sys.stdin.read(),
    "tmp": tempfile.gettempdir(), "files": len(os.listdir("/proc/self/fd")),
}))
unclosed = open(f"unclosed-{os.environ.get('RANK', 0)}", "w")
unclosed.write("flushed")
atexit.register(print, "at exit")
threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
"""

SETS_THINGS_UP = """
cd lib; umask 027; ulimit -n 999; trap '' USR1
export TOPIC=y PYTHONPATH=extra
echo typed | torchrun --master-port 29873 --nproc-per-node 1 looks.py c 2> errors
mv unclosed-0 ..
"""

TRAINS = """
import os, random, sys, numpy, torch, nblaunch

fresh = random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()
print("fresh", *fresh)
if sys.argv[1:] and os.environ["TORCHELASTIC_RESTART_COUNT"] < "2":
    torch.mark = os.environ["MARK"] = "1"
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    os._exit(1)
assert not hasattr(torch, "mark") and "MARK" not in os.environ
torch.manual_seed(0)
model = nblaunch.config().wrap(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout()))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    loss = model(torch.randn(128, 256)).square().mean()
    loss.backward()
    optimizer.step()
    print("bits", loss.item().hex())
"""


@pytest.fixture(scope="module")
def fresh_tmp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tmp")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def server(fresh_tmp, monkeypatch):
    """A forkserver with no child forkserver, whose last job had two ranks."""
    monkeypatch.setenv("TMPDIR", str(fresh_tmp))
    warm(print, nproc=2).wait()
    return forkserver()


def lines(job, word):
    return [line for rank in (0, 1) for line in job.logs(rank=rank).splitlines() if word in line]


def cold_because(*args, **options):
    warm(print).wait()
    job = nblaunch.launch(*args, **options).wait()
    assert (job.state, job.status().start) == ("succeeded", "cold")
    return job, job.status().cold_because


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("lib/looks.py a", {"nproc": 2, "env": {"PYTHONPATH": "extra", "TOPIC": "x"}}),
        ("-m lib.looks", {"nproc": 1, "env": {"OMP_NUM_THREADS": "2"}}),
        ("accelerate launch --num_processes 1 lib/looks.py b", {}),
        ("run.sh", {}),
        ("lib/looks.py crash", {"nproc": 1, "max_restarts": 1}),
    ],
)
def test_a_warm_rank_finds_what_a_cold_one_does(target, options, folder):
    write("lib/looks.py", LOOKS_AROUND)
    write("run.sh", SETS_THINGS_UP)
    warm(print).wait()
    start_forkserver(os.environ, ["transformers"])  # whether or not an earlier test has used it
    seen = []
    for job in (warm(target, **options), None):
        job = (job or nblaunch.launch(target, cold=True, **options)).wait()
        assert not [note for note in job.status().notes if "cold" in note]
        facts, *ending = job.logs(rank=0).splitlines()[-3:]
        assert ending == ["thread", "at exit"]
        assert (folder / "unclosed-0").read_text() == "flushed"
        seen.append(json.loads(facts))
        for set_by_an_import in ("TORCHINDUCTOR_CACHE_DIR", "KMP_INIT_AT_FORK"):
            seen[-1]["env"].pop(set_by_an_import, None)
    assert [each.pop("is_fork") for each in seen] == [True, False]
    if target.startswith("accelerate"):  # which leaves its one process in its own session
        seen[1]["leader"] = True
    assert seen[0]["env"] == seen[1]["env"]
    assert seen[0] == seen[1]


def test_each_route_gives_the_bits_of_a_cold_start_and_fresh_seeds():
    write("train.py", TRAINS)
    write("run.sh", "torchrun --standalone --nproc-per-node 2 train.py")
    cold = nblaunch.launch("train.py", nproc=2, cold=True).wait()
    jobs = [
        warm("train.py", nproc=2).wait(),
        warm("run.sh").wait(),
        warm("accelerate launch --num_processes 2 train.py").wait(),
        warm("train.py", nproc=2, engine="accelerate").wait(),
        warm("train.py crash", nproc=2, max_restarts=2).wait(),
    ]
    assert len(lines(cold, "bits")) == 10
    assert [lines(job, "bits") for job in jobs] == [lines(cold, "bits")] * len(jobs)
    assert not [note for job in jobs for note in job.status().notes if "cold" in note]
    draws = [word for job in jobs for line in lines(job, "fresh") for word in line.split()[1:]]
    assert len(set(draws)) == 3 * 2 * (len(jobs) + 2)


def test_a_restart_is_cold_and_says_why_once_a_fork_would_differ():
    program = """
        import os, sys
        print("fork" if "torch" in sys.modules else "new")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            open("sympy.py", "w").close()
            sys.exit(1)
        """
    job = warm(write("t.py", program), nproc=1, max_restarts=1).wait()
    assert job.logs(rank=0).split() == ["fork", "new"]
    assert any("started cold" in note and "sympy" in note for note in job.status().notes)


def test_a_job_takes_the_spares_and_new_ones_are_made(server):
    def spare_ranks():
        supervisors = living(server.children())
        launchers = [launcher for each in supervisors for launcher in each.children()]
        return {rank.pid for launcher in launchers for rank in launcher.children()}

    for last, nproc in ((2, 3), (3, 1)):
        ready = until(lambda last=last: len(found := spare_ranks()) == last and found)
        used = set(warm(os.getpid, nproc=nproc).results())
        assert len(used) == nproc and used & ready


def test_a_job_does_without_spares_that_were_killed(server):
    for depth in (1, 2):
        spares = until(lambda: len(found := living(server.children(recursive=True))) >= 4 and found)
        parents = {server.pid} if depth == 1 else {child.pid for child in server.children()}
        doomed = [spare for spare in living(spares) if spare.ppid() in parents]
        for spare in doomed:
            spare.kill()
        until(lambda doomed=doomed: not living(doomed))
        assert nblaunch.launch(lambda: "torch" in sys.modules, nproc=2).results() == [True, True]


def test_nothing_of_one_job_reaches_the_next():
    def meddle():
        import torch

        found = hasattr(torch, "mark"), os.environ.get("MARK"), str(torch.get_default_dtype())
        torch.mark = os.environ["MARK"] = "1"
        torch.set_default_dtype(torch.float64)
        return found

    assert warm(meddle, env={"MARK": "0"}).result() == (False, "0", "torch.float32")
    assert warm(meddle).result() == (False, None, "torch.float32")


def test_an_edit_to_the_users_module_takes_effect():
    write("train.py", "import model; print(model.WIDTH)")
    for width in (1, 200):
        write("model.py", f"WIDTH = {width}")
        assert warm("train.py").wait().logs(rank=0) == f"{width}\n"


def test_importing_scikit_learn_in_the_kernel_costs_no_cold_start(monkeypatch):
    warm(print).wait()
    monkeypatch.setenv(
        "KMP_INIT_AT_FORK", "false"
    )  # it writes FALSE, which the forkserver may have
    assert nblaunch.launch(print).wait().status().start == "warm"


def test_a_variable_that_is_read_at_import_starts_cold_once():
    write("t.py", "import torch; print(torch.backends.cpu.get_cpu_capability())")
    job, reason = cold_because("t.py", env={"ATEN_CPU_CAPABILITY": "default"})
    assert "ATEN_CPU_CAPABILITY" in reason
    second = nblaunch.launch("t.py", env={"ATEN_CPU_CAPABILITY": "default"}).wait()
    assert second.logs(rank=0) == job.logs(rank=0) in ("DEFAULT\n", "NO AVX\n")
    assert second.status().start == nblaunch.launch("t.py").wait().status().start == "warm"


def test_a_module_that_sets_such_a_variable_starts_cold():
    write("setup_env.py", "import os\nos.environ[{!r}] = 'recompiles'".format("TORCH_LOGS"))
    _, reason = cold_because(write("t.py", "import setup_env"))
    assert reason == "the program sets TORCH_LOGS, which is read at import"


def test_a_module_with_the_name_of_a_loaded_one_starts_cold():
    write("lib/sympy.py", "print('mine')")
    job, reason = cold_because(write("lib/t.py", "import sympy"))
    assert "lib/sympy" in reason
    assert job.logs(rank=0) == "mine\n"


def test_another_python_starts_cold_and_needs_no_nblaunch(folder):
    other_environment(folder)
    job, reason = cold_because(lambda: sys.prefix, python=folder / "other/bin/python")
    assert "not this Python" in reason
    assert job.result() == str(folder / "other")


def test_a_changed_package_retires_the_forkserver(folder):
    site = other_environment(folder, Path(nblaunch.__file__).parents[1])
    program = f"""
        import os, nblaunch
        def start():
            status = nblaunch.launch(print).wait().status()
            print(status.start, status.cold_because)
        start()
        os.mkdir({str(site / "peft-1.0.dist-info")!r})
        start()
        start()
        """
    env = {**os.environ, "NBLAUNCH_WARM_IDLE": "20"}
    said = subprocess.check_output(["other/bin/python", write("t.py", program)], env=env, text=True)
    assert [line.split()[:2] for line in said.splitlines()] == [
        ["warm"],
        ["cold", "peft-1.0.dist-info"],
        ["warm"],
    ]


def test_the_forkserver_is_private_ends_when_idle_and_no_job_needs_it(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("NBLAUNCH_WARM_IDLE", "3")
    job = warm(write("waits.py", programs.WAITS), nproc=2)
    first = forkserver()
    assert stat.S_IMODE(pool.folder(os.environ).stat().st_mode) == 0o700
    assert first.num_threads() == 1
    until(lambda: not living([first]))
    printed(job, "ready", 2)
    second_job = warm("waits.py")
    forkserver().kill()
    write("go", "")
    assert (job.wait().state, second_job.wait().state) == ("succeeded", "succeeded")


def test_a_folder_that_others_can_enter_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / f"nblaunch-{os.getuid()}").mkdir()
    (tmp_path / f"nblaunch-{os.getuid()}").chmod(0o755)
    assert "is not private" in nblaunch.launch(print).wait().status().cold_because
