"""A job runs the files of its launch, and can say later what those were."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import nblaunch
from nblaunch.backends.queue import cores
from nblaunch.client.provenance import code_digest
from nblaunch.client.submission import submission_of
from nblaunch.shipping.recorded_files import known_values
from nblaunch.shipping.source_files import MAX_FILE_BYTES
from tests.cells import run_cell, start_cell, submission, succeeded
from tests.client.test_export import TOKEN, all_bytes, results, run
from tests.support import TIMEOUT, printed, write

WAIT = """
import os, time
print("waiting")
while not os.path.exists("go"):
    time.sleep(0.02)
"""
TRAIN = """
import argparse, json, pathlib, random
from net import layers

parser = argparse.ArgumentParser()
parser.add_argument("--config")
parser.add_argument("--lr", type=float, default=0.5)
args = parser.parse_args()
config = json.load(open(args.config))
data = (pathlib.Path(__file__).parent / "data.txt").read_text().split()
random.seed(config["seed"])
print(f"<{[layers.loss(float(x), args.lr) + random.random() for x in data]}>")
"""


@pytest.fixture
def project():
    write("train.py", TRAIN)
    write("net/__init__.py", "")
    write("net/layers.py", "def loss(x, lr):\n    return x * lr")
    write("config.json", '{"seed": 1}')
    write("data.txt", "1 2 3")


def train(**options):
    return succeeded(nblaunch.launch("train.py", ["--config", "config.json"], **options))


def message(job, kind):
    (text,) = [notice.message for notice in job.notices if notice.kind == kind]
    return text


def git(*words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_the_record_has_the_programs_files_and_packages_but_no_data(project):
    write("unrelated.py", "")
    job = train()
    names = ["config.json", "net/__init__.py", "net/layers.py", "train.py"]
    hashes = {name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in names}
    assert job.provenance["files"] == hashes
    assert job.provenance["packages"]["torch"] == version("torch")
    assert job.provenance["packages"]["pyyaml"] == version("PyYAML")
    assert job.provenance["git"] is None
    assert job.notices == []


def test_the_record_has_the_commit_and_the_diff_without_secrets_or_notebooks(project):
    write("book.ipynb", "{}")
    git("init")
    git("add", ".")
    git("commit", "-m", "Start")
    assert train().provenance["git"] == {"commit": git("rev-parse", "HEAD"), "diff": ""}
    write("net/__init__.py", "api_key = 'opensesame'\nWIDTH = 7")
    write("book.ipynb", '{"outputs": []}')
    job = train()
    diff = job.provenance["git"]["diff"]
    assert "+WIDTH = 7" in diff and "book" not in diff
    assert "opensesame" not in diff + job.run.git_diff.read_text()
    git("commit", "-am", "Widen")
    assert job.rerun(exact=True).provenance["git"] == job.provenance["git"]


def test_what_is_too_large_is_left_out_with_a_notice():
    write("table.py", "X = 1\n" + "#" * MAX_FILE_BYTES)
    write("train.py", "import table")
    job = succeeded(nblaunch.launch("train.py"))
    assert list(job.provenance["files"]) == ["train.py"]
    assert "table.py" in message(job, "not-recorded")


def test_a_late_import_or_read_gets_the_file_of_the_launch_under_its_own_path(launch, folder):
    late = """
        import inspect, pathlib, pkg.late, gone.inner
        a, b = open("a.yaml").read(), pathlib.Path("b.toml").read_text()
        print(f"<{pkg.late.X} {gone.inner.X} {a} {b}>")
        print(pkg.late.__file__, gone.inner.__file__, inspect.getsource(pkg.late.fail))
        pkg.late.fail()
    """
    write("train.py", WAIT + late.replace("\n        ", "\n"))
    write("pkg/__init__.py", "")
    write("pkg/late.py", "X = 1\ndef fail():\n    raise ValueError('old' + ' line')")
    write("gone/inner.py", "X = 2")
    write("a.yaml", "3")
    write("b.toml", "4")
    job = launch("train.py")
    printed(job, "waiting")
    for name in ("pkg/late.py", "a.yaml", "b.toml"):
        write(name, "X = 0")
    shutil.rmtree("gone")
    write("go", "")
    logs = job.wait(TIMEOUT).logs()
    assert "<1 2 3 4>" in logs
    assert f"{folder}/pkg/late.py {folder}/gone/inner.py def fail():" in logs
    assert f'"{folder}/pkg/late.py", line 3' in job.failure.traceback
    assert "'old' + ' line'" in job.failure.traceback
    assert "overlay" not in job.failure.traceback
    assert any("pkg/late.py has changed" in note for note in job.status().notes)
    today = [sys.executable, "-c", "import pkg.late; print(pkg.late.X)"]
    assert subprocess.run(today, capture_output=True, text=True).stdout == "0\n"


def test_a_restart_and_a_spawned_worker_run_the_script_of_the_launch():
    script = """
        import multiprocessing, os
        def work():
            import helper
            print(f"<old {helper.X}>")
        if __name__ == "__main__":
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                for name in ("train", "helper"):
                    os.system(f"echo 'X = 2' > {name}.py")
                raise SystemExit(1)
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
    """
    write("train.py", script)
    write("helper.py", "X = 1")
    assert results(succeeded(nblaunch.launch("train.py", max_restarts=1)).logs()) == ["<old 1>"]


def test_the_queued_points_of_a_sweep_run_the_module_of_the_launch():
    write("train.py", f"import nblaunch\nnblaunch.config().lr\n{WAIT}import model\nprint(model.X)")
    write("model.py", "X = '<1>'")
    points = nblaunch.sweep("train.py", {"lr": [1, 2]}, nproc=min(cores(), 2))
    write("model.py", "X = '<2>'")
    write("train.py", "print('<3>')")
    write("go", "")
    assert {found for job in points.wait(TIMEOUT) for found in results(job.logs())} == {"<1>"}
    assert points.code_differences() == ""


def test_each_point_of_a_sweep_has_its_own_config_file():
    write("train.py", "import nblaunch\nprint(open(nblaunch.config().params['config']).read())")
    for name in "ab":
        write(f"{name}.yaml", f"<{name}>")
    points = nblaunch.sweep("train.py", {"config": ["a.yaml", "b.yaml"]}, params={"config": ""})
    os.unlink("b.yaml")
    assert [results(job.logs()) for job in points.wait(TIMEOUT)] == [["<a>"], ["<b>"]]


def test_a_file_that_the_job_writes_is_read_back_as_written_and_is_no_part_of_the_record():
    write("settings.yaml", "old")
    write("params.json", '{"old": 1}')
    cell = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            open("settings.yaml", "w").write("new")
            open("temporary", "w").write("too")
            os.replace("temporary", "params.json")
        dist.barrier()
        open("settings.yaml").read(), open("params.json").read()
    """
    job = run_cell(cell)
    assert job.results() == [("new", "too")] * 2
    assert job.provenance["files"] == {}


def test_a_module_that_only_the_rank_finds_is_added_or_if_changed_reported():
    write("train.py", f"{WAIT}for name in 'ab':\n    exec('imp' + 'ort mod_' + name)")
    write("mod_a.py", "print('<a>')")
    write("mod_b.py", "print('<b>')")
    job = nblaunch.launch("train.py")
    printed(job, "waiting")
    write("mod_b.py", "print('<edited>')")
    write("go", "")
    assert list(succeeded(job).provenance["files"]) == ["mod_a.py", "mod_b.py", "train.py"]
    assert message(job, "code-changed").startswith("mod_b.py")
    os.unlink("mod_a.py")
    assert results(succeeded(job.rerun(exact=True)).logs()) == ["<a>", "<edited>"]


def test_an_edit_that_keeps_the_size_and_the_second_is_not_hidden_by_bytecode(launch):
    module = write("model.py", "X = '<1>'")
    write("train.py", "import model\nprint(model.X)")
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([sys.executable, "-c", "import model"], check=True, env=env)
    before = module.stat()
    module.write_text("X = '<2>'")
    os.utime(module, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert results(succeeded(launch("train.py")).logs()) == ["<2>"]


def test_a_rerun_takes_todays_files_and_says_which_have_changed(project):
    first = train()
    assert succeeded(first.rerun()).notices == []
    write("net/layers.py", "def loss(x, lr):\n    return -x")
    second = succeeded(first.rerun())
    assert results(second.logs()) != results(first.logs())
    assert "run: net/layers.py." in message(second, "code-changed")
    diff = nblaunch.compare(first, second).code_differences().splitlines()
    assert diff[0].endswith("net/layers.py")
    assert diff[-2:] == ["-    return x * lr", "+    return -x"]


def test_edited_and_deleted_files_give_the_same_losses_in_an_exact_rerun_and_an_export(project):
    job = train(lr=0.25)
    expected = results(job.logs())
    write("train.py", "print('<edited>')")
    shutil.rmtree("net")
    os.unlink("config.json")
    for cold in (False, True):
        again = succeeded(job.rerun(exact=True, cold=cold))
        assert results(again.logs()) == expected
        assert again.provenance == job.provenance and again.notices == []
    assert results(succeeded(job.rerun(exact=True, lr=0.5)).logs()) != expected
    export = job.export("out")
    done = run(export)
    assert results(done.stdout) == expected, done.stderr
    assert f"torch=={version('torch')}" in (export / "requirements.txt").read_text().splitlines()
    assert (export / "sources/train.py").read_text() == TRAIN.lstrip()


def test_a_cells_deleted_module_is_there_for_an_exact_rerun_and_an_export(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    write("own_net.py", "def loss():\n    return open('run.yaml').read()")
    write("run.yaml", "<1>")
    job = run_cell("import own_net\nprint(own_net.loss())", nproc=1)
    os.unlink("own_net.py")
    write("run.yaml", "<2>")
    assert results(succeeded(job.rerun(exact=True)).logs()) == ["<1>"]
    assert results(run(job.export("out")).stdout) == ["<1>"]
    assert "own_net.py (deleted)" in message(job.rerun().wait(TIMEOUT), "code-changed")


def test_an_export_runs_where_the_jobs_folder_is_gone_and_holds_no_secret(folder):
    write("job/train.py", "import keys\nprint(f'<{keys.api_key} {open(\"c.yaml\").read()}>')")
    write("job/keys.py", f"api_key = 'opensesame'  # or {TOKEN}")
    write("job/c.yaml", "password: hunter")
    export = succeeded(nblaunch.launch("train.py", cwd="job")).export("out")
    shutil.rmtree("job")
    assert not any(word.encode() in all_bytes(export) for word in ("opensesame", "hunter", TOKEN))
    assert results(run(export, API_KEY="a", PASSWORD="b").stdout) == ["<a password: b>"]
    assert "PASSWORD: set this variable" in run(export).stderr


def test_the_secrets_of_a_file_reach_the_job_but_not_its_record():
    write("train.py", f"{WAIT}import keys\nprint(keys.api_key[::-1], open('c.yaml').read()[::-1])")
    keys = write("keys.py", "api_key = 'opensesame'")
    write("c.yaml", "password: hunter")
    job = nblaunch.launch("train.py")
    keys.unlink()
    write("c.yaml", "password: hunter\nmore: 1")
    write("go", "")
    assert "emasesnepo retnuh :drowssap" in succeeded(job).logs()
    assert b"opensesame" not in all_bytes(job.dir) and b"hunter" not in all_bytes(job.dir)
    assert succeeded(job.rerun(exact=True)).logs() == job.logs()
    known_values.clear()  # as in a new kernel
    with pytest.raises(nblaunch.LaunchError, match=r"keys\.py of job train had a secret"):
        job.rerun(exact=True)
    assert succeeded(job.rerun(exact=True, env={"SECRET": "opensesame"})).logs() == job.logs()


def test_an_estimate_of_an_exact_rerun_is_of_the_recorded_files():
    loop = """
        import torch
        model = torch.nn.Linear(WIDTH, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.ones(WIDTH)).backward()
            optimizer.step()
    """
    write("train.py", loop.replace("WIDTH", "100"))
    job = succeeded(nblaunch.launch("train.py"))
    write("train.py", loop.replace("WIDTH", "200"))
    assert job.rerun(exact=True, estimate=True).parts["weights"] == 400


def test_an_exact_rerun_of_a_hydra_program_is_planned_from_the_recorded_configs():
    pytest.importorskip("hydra")
    app = """
        import hydra
        @hydra.main(config_path="conf", config_name="main", version_base=None)
        def main(config):
            print(f"<{config.optim.lr}>")
        main()
    """
    write("train.py", app)
    write("conf/main.yaml", "defaults:\n  - optim: sgd\n")
    write("conf/optim/sgd.yaml", "lr: 0.5")
    job = succeeded(nblaunch.launch("train.py"))
    write("conf/optim/sgd.yaml", "lr: 0.1")
    again = succeeded(job.rerun(exact=True))
    assert (again.plan.lr, results(again.logs())) == (0.5, ["<0.5>"])
    assert job.rerun(dry_run=True).lr == 0.1


def test_a_bash_scripts_changed_file_is_a_notice_and_an_exact_rerun_has_the_recorded_ones():
    wait = "echo waiting\nuntil [ -e go ]; do sleep 0.05; done\n"
    write("run.sh", f"{wait}echo '{{}}' > made.json\ntorchrun train.py\necho '<old script>'")
    write("made.json", '{"from": "an earlier run"}')
    write("train.py", "import model\nprint(model.X)")
    write("model.py", "X = '<1>'")
    job = nblaunch.launch("run.sh")
    printed(job, "waiting")
    write("model.py", "X = '<2>'")
    write("go", "")
    assert "launch: model.py." in message(succeeded(job), "code-changed")
    assert job.provenance["packages"]["torch"] == version("torch")
    write("run.sh", "echo '<new script>'")
    assert results(succeeded(job.rerun(exact=True)).logs()) == ["<1>", "<old script>"]
    assert results(run(job.export("out")).stdout) == ["<1>", "<old script>"]


@pytest.mark.parametrize("changed", ["run.sh", "common.sh"])
def test_an_exact_rerun_is_refused_if_bash_would_read_a_changed_script(changed):
    write("run.sh", 'source "$(dirname "$0")/common.sh"')
    write("common.sh", "true")
    job = succeeded(nblaunch.launch("run.sh"))
    write(changed, "false")
    with pytest.raises(nblaunch.LaunchError, match=f"{changed} has changed"):
        job.rerun(exact=True)


def test_a_group_says_when_it_holds_an_older_module(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    write("own_held.py", "X = 1")
    first = run_cell("import own_held\nown_held.X", group="g", nproc=1)
    write("own_held.py", "X = 22")
    second = succeeded(start_cell("import own_held\nown_held.X", group="g", nproc=1))
    assert (first.notices, second.result()) == ([], 1)
    assert "own_held.py" in message(second, "code-changed")


def test_a_comparison_shows_other_packages_and_arguments():
    write("site/extra-1.0.dist-info/METADATA", "")
    first = nblaunch.launch(max, [1, 2], env={"PYTHONPATH": "site"})
    succeeded(first)
    os.rename("site/extra-1.0.dist-info", "site/extra-2.0.dist-info")
    second = succeeded(first.rerun(exact=True))
    assert "extra 1.0 → 2.0" in message(second, "code-changed")
    diff = nblaunch.compare(first, second).code_differences().splitlines()
    assert diff[-2:] == ["-extra==1.0", "+extra==2.0"]
    dumps = [nblaunch.launch(json.dumps, [{"width": width}]) for width in (1, 2)]
    assert "+obj = {'width': 2}" in nblaunch.compare(dumps).code_differences().splitlines()


def test_the_digest_follows_the_code_its_files_and_the_shapes_of_its_values():
    def digest(earlier):
        return code_digest(submission("x, n", f"import torch\n{earlier}"))

    same = digest("x, n = torch.zeros(4), 1")
    assert digest("x, n = torch.ones(4), 1") == same
    assert same not in (digest("x, n = torch.zeros(5), 1"), digest("x, n = torch.zeros(4), 2"))
    write("train.py", "import model")
    write("model.py", "X = 1")
    before = code_digest(script := submission_of("train.py", [], {}))
    write("model.py", "X = 2")
    assert code_digest(script) != before
