import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import nblaunch
from nblaunch.compat.versions import ESTIMATE, FSDP2_ON_CPU
from nblaunch.selftest import doctor, programs, setup_checks
from nblaunch.selftest.job_checks import JobChecks
from nblaunch.selftest.report import Failed, Skipped
from nblaunch.system.nvml import list_gpus
from tests.gpus import card
from tests.support import printed, write


def command(*words, **env):
    words = [sys.executable, "-m", "nblaunch", "doctor", *words]
    return subprocess.run(words, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.fixture
def no_slow_checks(monkeypatch):
    monkeypatch.setattr(doctor, "JOB_CHECKS", {})
    monkeypatch.setattr(setup_checks, "_import_all", lambda modules: None)


def check(name):
    return next(check for check in nblaunch.doctor().checks if check.name == name)


def test_every_check_passes_on_cpus_and_leaves_nothing(folder):
    done = command("--json")
    report = json.loads(done.stdout)
    outcomes = {check["name"]: check["status"] for check in report["checks"]}
    skipped = {"GPUs", "launch after CUDA", *["FSDP"] * bool(FSDP2_ON_CPU.why_unavailable())}
    skipped |= {"estimate"} if ESTIMATE.why_unavailable() else set()
    assert (done.returncode, report["ok"]) == (0, True), done.stdout
    assert {name for name, status in outcomes.items() if status != "passed"} == skipped
    assert outcomes.keys() >= doctor.JOB_CHECKS.keys() and "torch" in report["versions"]
    assert (list(nblaunch.jobs(all=True)), list(folder.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("module", "source", "cause"),
    [
        ("torch", "raise ImportError('libcudnn.so.9: no such file')", "libcudnn.so.9"),
        ("torch", "import os; os.abort()", "Python ended with code -6"),
        ("cloudpickle", "raise SyntaxError('half a file')", "half a file"),
    ],
)
def test_a_broken_library_is_named_with_its_fix(folder, module, source, cause):
    write(f"broken/{module}.py", source)
    write("broken/transformers.py", "raise ImportError")  # so that the test need not wait for it
    done = command(PYTHONPATH=str(folder / "broken"))
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("failed   libraries"))
    assert f"{module} cannot be imported" in line and cause in line and "pip install" in line
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stdout.count("The check `libraries` failed.") == len(doctor.JOB_CHECKS)


def test_the_report_holds_no_secret_and_no_user_name(no_slow_checks, monkeypatch, capsys, folder):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setenv("HF_TOKEN", "a-long-secret")
    monkeypatch.setenv("NCCL_API_KEY", "tiny")
    monkeypatch.setenv("NCCL_DEBUG_FILE", "https://me:hunter22@logs/a-long-secret")
    monkeypatch.setattr(setup_checks, "widgets", lambda: int("a-long-secret"))
    report = nblaunch.doctor()
    assert capsys.readouterr().out == f"{report}\n" and not report.ok
    for text in (str(report), json.dumps(report.to_json())):
        assert "~/home" in text and "NCCL_API_KEY" in text
        assert not any(s in text for s in ("a-long-secret", "tiny", "hunter22", str(folder.parent)))


@pytest.mark.parametrize(
    ("traits", "cause", "fix"),
    [
        ({"cuda": None}, "built without CUDA", "Install a CUDA build of torch."),
        ({"error": "DRIVER_NOT_LOADED", "torch_sees": False}, "Not Loaded", "nvidia-smi"),
        ({"cuda": "13.0", "torch_sees": False}, "needs CUDA 13.0", "a newer driver"),
    ],
)
def test_gpus_that_cannot_be_used_are_a_failure(no_slow_checks, gpus, traits, cause, fix):
    gpus.are(card(), **traits)
    found = check("GPUs")
    assert found.status == "failed" and cause in found.detail and fix in found.fix


def test_the_devices_are_listed(no_slow_checks, gpus):
    gpus.are(card("T4"), card("T4", used=3))
    report = nblaunch.doctor()
    assert report.devices[-1] == "GPU 1: T4, 16 GiB, 3.0 in use"
    assert report.versions["NVIDIA driver"] == "570.1"


def test_dockers_default_shared_memory_is_too_small(no_slow_checks, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    found = check("shared memory")
    assert found.status == "failed" and "64 MiB" in found.detail and "--shm-size" in found.fix


@pytest.mark.parametrize(("code", "cause"), [(errno.ENOLCK, "flock"), (None, "keep others out")])
def test_a_home_without_working_locks_is_a_failure(no_slow_checks, monkeypatch, code, cause):
    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    found = check("locks")
    assert found.status == "failed" and cause in str(found) and "NBLAUNCH_HOME" in found.fix


def test_a_job_that_fails_gives_its_cause_and_its_advice(folder, monkeypatch):
    monkeypatch.setattr(programs, "where", programs.runs_out_of_memory)
    with pytest.raises(Failed, match="can't allocate memory") as caught:
        JobChecks((), str(folder)).warm_launch()
    assert "too little RAM" in caught.value.fix


def test_it_does_not_wait_for_gpus_that_other_jobs_hold(gpus, folder):
    gpus.are(card())
    other = nblaunch.launch(write("waits.py", "import time; print('on'); time.sleep(600)"))
    printed(other, "on")
    with pytest.raises(Skipped, match=f"in use by job {other.id}"):
        JobChecks(list_gpus(), str(folder)).cold_launch()
    assert list(nblaunch.jobs()) == [other]
