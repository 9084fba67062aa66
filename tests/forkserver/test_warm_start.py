import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.backends.warm import pool
from nblaunch.forkserver.client import start_forkserver
from tests import programs
from tests.support import living, printed, until, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs start warm on Linux only")

LOOKS_AROUND = """
import __main__, atexit, json, os, signal, sys, tempfile, threading, time
import numpy, threadpoolctl, torch

own = ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "NBLAUNCH_RUN", "NBLAUNCH_CONFIG")
own += ("NBLAUNCH_SOURCES", "NBLAUNCH_SOURCES_ADDED")
print(json.dumps({
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "cwd": os.getcwd(),
    "flags": repr(sys.flags), "main": sorted(vars(__main__)), "file": __file__,
    "env": {k: v for k, v in os.environ.items() if k not in own},
    "threads": [torch.get_num_threads(), torch.get_num_interop_threads()],
    "pools": sorted({(p["user_api"], p["num_threads"]) for p in threadpoolctl.threadpool_info()}),
    "signals": [str(signal.getsignal(s)) for s in (2, 1, 13, 15, 17)],
    "leader": os.getsid(0) == os.getpid(), "umask": os.umask(0), "stdin": sys.stdin.read(),
    "tmp": tempfile.gettempdir(), "files": len(os.listdir("/proc/self/fd")),
}))
unclosed = open(f"unclosed-{os.environ['RANK']}", "w")
unclosed.write("flushed")
atexit.register(print, "at exit")
threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
"""


def warm(*args, **options):
    """A forkserver that another test has outdated costs one cold start."""
    for _ in range(2):
        job = nblaunch.launch(*args, **options)
        if until(lambda job=job: job.status().start) == "warm":
            return job
        job.stop()
    pytest.fail(job.status().cold_because)


def cold_because(*args, **options):
    warm(print).wait()
    job = nblaunch.launch(*args, **options).wait()
    assert (job.state, job.status().start) == ("succeeded", "cold")
    return job, job.status().cold_because


def other_environment(folder, *also):
    """A virtual environment that borrows our packages, but not an editable nblaunch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "other"], check=True)
    site = next(folder.glob("other/lib/*/site-packages"))
    borrowed = [Path(psutil.__file__).parents[1], *also]
    (site / "borrowed.pth").write_text("\n".join(map(str, borrowed)))
    return site


def forkserver():
    """The one process that listens on this test's socket."""
    path = str(pool.sockets(pool.folder(os.environ), sys.executable)[0])
    (found,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [""])[-1] == path
        and any(s.laddr.endswith(os.path.basename(path)) for s in process.net_connections("unix"))
    ]
    return found


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("lib/looks.py a", {"nproc": 2, "env": {"PYTHONPATH": "extra", "TOPIC": "x"}}),
        ("-m lib.looks", {"nproc": 1}),
    ],
)
def test_a_warm_rank_finds_what_a_cold_one_does(target, options, folder):
    write("lib/looks.py", LOOKS_AROUND)
    warm(print).wait()
    start_forkserver(os.environ, ["transformers"])  # whether or not an earlier test has used it
    seen = []
    for job in (warm(target, **options), None):
        job = (job or nblaunch.launch(target, cold=True, **options)).wait()
        facts, *ending = job.logs(rank=0).splitlines()
        assert ending == ["thread", "at exit"]
        assert (folder / "unclosed-0").read_text() == "flushed"
        seen.append(json.loads(facts))
        for set_by_an_import in ("TORCHINDUCTOR_CACHE_DIR", "KMP_INIT_AT_FORK"):
            seen[-1]["env"].pop(set_by_an_import, None)
    assert seen[0] == seen[1]


def test_a_seeded_job_gives_the_same_bits_warm_and_cold():
    def train():
        import torch

        torch.manual_seed(0)
        model = nblaunch.config().wrap(
            torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout())
        )
        optimizer = torch.optim.AdamW(model.parameters())
        losses = []
        for _ in range(5):
            loss = model(torch.randn(128, 256)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    assert warm(train, nproc=2).results() == nblaunch.launch(train, nproc=2, cold=True).results()


def test_unseeded_ranks_of_every_job_draw_their_own_numbers():
    def draw():
        import random

        import numpy
        import torch

        return random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()

    draws = [x for _ in range(2) for rank in warm(draw, nproc=2).results() for x in rank]
    assert len(set(draws)) == 12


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


def test_a_variable_that_is_read_at_import_starts_cold():
    write("t.py", "import torch; print(torch.backends.cpu.get_cpu_capability())")
    job, reason = cold_because("t.py", env={"ATEN_CPU_CAPABILITY": "default"})
    assert "ATEN_CPU_CAPABILITY" in reason
    assert job.logs(rank=0) in ("DEFAULT\n", "NO AVX\n")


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
