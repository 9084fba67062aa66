import json
import signal
import subprocess
from functools import partial

import nblaunch
from tests import programs
from tests.support import printed, until, write


def cli(*words):
    return subprocess.run(["nblaunch", *words], capture_output=True, text=True)


def test_run_follows_the_logs_and_exits_with_the_jobs_code():
    write("sums.py", programs.SUMS)
    done = cli("run", "-n", "2", "sums.py", "2")
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == ["[rank 0] sum 4.0", "[rank 1] sum 4.0"]
    failed = cli("run", "sums.py", "two")
    assert failed.returncode == 1
    assert "Rank 0: ValueError: could not convert" in failed.stderr


def test_a_bar_and_an_unfinished_line_come_out_as_plain_lines():
    write("bar.py", r"print('\r1/2\r\x1b[32m2/2\x1b[0m\nno newline', end='')")
    assert cli("run", "bar.py").stdout == "[rank 0] 2/2\n[rank 0] no newline\n"


def test_a_detached_job_is_listed_followed_stopped_and_cleaned():
    write("waits.py", programs.WAITS)
    job_id = cli("run", "--detach", "--name", "bg", "waits.py").stdout.strip()
    with subprocess.Popen(
        ["nblaunch", "logs", "-f", "bg"], stdout=subprocess.PIPE, text=True
    ) as logs:
        assert logs.stdout.readline() == "[rank 0] ready\n"
        until(lambda: cli("ls").stdout.splitlines()[1].split()[:2] == [job_id, "running"])
        assert cli("clean").stdout == "Deleted 0 run folders, and kept 1.\n"
        assert cli("stop", job_id).stdout == f"bg ({job_id}) stopped\n"
        logs.stdout.read()
    assert logs.returncode == 0
    assert cli("logs", "--rank", "0", "--tail", "1").stdout == "ready\n"
    assert cli("clean").stdout == "Deleted 1 run folder, and kept 0.\n"
    assert json.loads(cli("ls", "--json").stdout) == []


def test_ctrl_c_stops_the_job():
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = ["nblaunch", "run", write("waits.py", programs.WAITS)]
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal) as process:
        (job,) = until(nblaunch.jobs)
        printed(job, "ready")
        process.send_signal(signal.SIGINT)
    assert (process.returncode, job.state) == (130, "stopped")


def test_a_dry_run_prints_one_object_and_exits_2_on_an_error():
    write("t.py", "import nblaunch; nblaunch.config()")
    line = "run --dry-run --json --nproc_per_node 4 --batch_size=2 --warmup 10% --steps 1e3"
    good = cli(*line.split(), "--global-batch-size", "32", "t.py")
    plan = json.loads(good.stdout)
    assert good.returncode == 0
    assert [plan[key] for key in ("world_size", "dp", "grad_accum", "warmup", "lr")] == [
        4,
        4,
        4,
        100,
        None,
    ]
    bad = cli(*line.split(), "--global-batch-size", "30", "t.py")
    assert bad.returncode == 2
    assert json.loads(bad.stdout)["problems"][0]["level"] == "error"
    assert nblaunch.jobs() == []


def test_an_error_is_one_line():
    done = cli("logs", "nothing")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "--stop-grace" in cli("run", "--help").stdout
