"""How a script's job ends, and what is said about it."""

from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.backends.queue import cores
from nblaunch.system import processes
from tests.support import TIMEOUT, living, printed, rank_processes, until, write

RUN = "torchrun --nproc_per_node 2 train.py --lr 0.1"


def processes_of(job):
    """A warm launcher and its ranks did not start with the job's variables."""
    found = processes.all_processes()
    ours = (p for p in found if processes.started_with(p, "NBLAUNCH_RUN", str(job.dir)))
    ranks = rank_processes(job)
    return [*(psutil.Process(process.pid) for process in ours), ranks[0].parent(), *ranks]


def test_the_script_sees_the_exit_code_and_the_job_fails_anyway(run):
    job = run(f"{RUN} --exit 7\necho code $?\nexit 0")
    assert "[script] code 7\n" in job.logs()
    assert (job.state, job.status().exit_code) == ("failed", 7)


def test_a_failed_launch_is_explained_though_a_later_one_succeeds(run):
    failure = run(f"{RUN} --tag first --exit 1\n{RUN} --tag second").failure
    assert (failure.kind, failure.message) == ("exception", "ValueError: first broke")
    assert failure.line.startswith("train.py:")


def test_stdout_and_stderr_go_where_each_was_sent(run):
    job = run(f"{RUN} --tag a >out 2>err\n{RUN} --tag b | head -1 >first")
    assert Path("err").read_text() == "a complains\n" * 2
    assert len(Path("out").read_text().splitlines()) == 8
    assert Path("first").read_text() == "b has lr 0.1 in light\n"
    assert job.state == "succeeded"
    assert job.logs(rank=1).count("step 3") == 2


def test_launches_side_by_side_each_fill_their_own_file(run):
    job = run(f"for tag in a b; do {RUN} --tag $tag >$tag.log 2>&1 & done\nwait")
    assert job.state == "succeeded"
    for tag, other in ("ab", "ba"):
        text = Path(f"{tag}.log").read_text()
        assert (text.count(f"{tag} complains"), text.count(f"{other} complains")) == (2, 0)


def test_a_flood_through_tee_is_kept_once(run):
    write("flood.py", "import os\nfor n in range(150_000): print(os.environ['RANK'], n)")
    job = run("exec > >(tee all.log) 2>&1\ntorchrun --nproc_per_node 2 flood.py\necho over")
    assert job.run.log("script-0").read_text() == "over\n"
    assert len(set(Path("all.log").read_text().splitlines())) == 300_001


def test_a_background_job_is_followed_to_its_end_and_daemons_are_not(script):
    text = f"""
        sleep 900 &
        (sleep 1; {RUN} --until go >train.log 2>&1; sleep 4; touch copied) &
        echo started
    """
    job = nblaunch.launch(**script(text))
    printed(job, "has lr", 2)
    until(lambda: job.state == "running")
    assert set(job.stacks()) == {0, 1}
    assert all("train.py" in stack for stack in job.stacks().values())
    known = processes_of(job)
    Path("go").touch()
    assert job.wait(TIMEOUT).state == "succeeded"
    assert Path("copied").exists()
    assert list(job.metrics()["loss"]) == [1, 0.5, 0.3333]
    assert job.status().notes == ("The script left this running, and it was ended: sleep 900",)
    assert not living(known)


@pytest.mark.parametrize("line", ["{}", "nohup {} >train.log 2>&1 &", "exec {}"])
def test_stop_reaches_the_ranks_and_leaves_nothing(script, line):
    job = nblaunch.launch(**script(line.format(f"{RUN} --until go --tag it")), stop_grace=60)
    printed(job, "has lr", 2)
    known, runtime = processes_of(job), job.run.runtime_link(0).readlink()
    job.stop()
    assert job.state == "stopped"
    assert job.logs().count("it got SIGTERM") == 2
    assert not living(known)
    assert not runtime.exists()


@pytest.mark.parametrize("prefix", ["", "PYTHONPATH=. "])
def test_the_scripts_own_kill_reaches_the_ranks(run, prefix):
    job = run(f"""
        {prefix}{RUN} --until go --tag it >log &
        until [ "$(grep -sc 'has lr' log)" = 2 ]; do sleep 0.1; done
        kill $!
        wait
    """)
    assert job.logs().count("it got SIGTERM") == 2
    assert job.failure.message == "The launcher was ended by SIGTERM."


def test_the_ranks_end_if_the_supervisor_is_killed(script):
    job = nblaunch.launch(**script(f"nohup {RUN} --until go >log 2>&1 &"))
    printed(job, "has lr", 2)
    known, runtime = processes_of(job), job.run.runtime_link(0).readlink()
    supervisor = psutil.Process(job.status().supervisor[0])
    until(lambda: any("launcher" in child.cmdline() for child in living(supervisor.children())))
    supervisor.kill()
    until(lambda: not living(known))
    assert job.state == "lost"
    job.stop()
    assert not runtime.exists()


@pytest.mark.parametrize("redirect", [">log", "2>log", ">log 2>other", ">log 2>&1", "| cat >log"])
def test_a_ranks_log_keeps_the_order_of_stdout_and_stderr(run, redirect):
    program = """
    import sys
    for line in range(400):
        print(line, file=sys.stderr if line % 3 else sys.stdout)
    """
    write("alternate.py", program)
    job = run(f"torchrun --nproc_per_node 1 alternate.py {redirect}")
    assert job.logs(rank=0).split() == list(map(str, range(400)))
    wanted = {"2>log": lambda n: n % 3, ">log 2>&1": lambda n: True}.get(
        redirect, lambda n: not n % 3
    )
    assert Path("log").read_text().split() == [str(n) for n in range(400) if wanted(n)]


FAILURES = {
    "errexit": ("set -ex\necho hi\nls no-such\necho on", "run.sh:3: ls no-such", "No such file"),
    "trap": (
        "set -e\nclean() { true; }\ntrap 'clean; :' EXIT\ncd nowhere",
        "run.sh:4: cd nowhere",
        "cd: nowhere",
    ),
    "zero": ("set -e\nn=0\nk=$((9 / n))\n" + RUN, "run.sh:3: k=$((9 / n))", "division by 0"),
    "unset": ("set -u\n\necho $RATE", "run.sh:3: echo $RATE", "RATE: unbound variable"),
    "syntax": ("echo hi\nif then\n", "run.sh:2: if then", "syntax error"),
    "usage": (
        '[ $# = 1 ] || {\necho "Usage: x"\nexit 3\n}',
        "run.sh:3: exit 3",
        "output:\nUsage: x",
    ),
    "die": ('die() { echo "$1"; exit 1; }\n\ndie "no data"', 'run.sh:3: die "no data"', "no data"),
    "nested": ("cd sub\nbash in.sh", "in.sh:2: cat gone", "cat: gone"),
    "crlf": ("set -e\r\n\r\ncat gone\r\n", "run.sh:3: cat gone", "cat: gone: No such"),
    "absent": ("PATH=/nowhere\ndeepspeed a.py", "run.sh:2: deepspeed a.py", "command not found"),
    "after": (f"{RUN}\ncp gone there", "run.sh:2: cp gone there", "cp: "),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_scripts_own_failure_names_its_line_and_message(run, case):
    text, line, message = FAILURES[case]
    write("sub/in.sh", "set -e\ncat gone\necho on")
    failure = run(text).failure
    assert (failure.kind, failure.line) == ("script-error", line)
    assert message in failure.message


def test_a_failed_line_that_bash_goes_past_is_shown_and_stops_nothing(run):
    job = run(f"conda-of-theirs activate\nk=$((9 / 0))\n{RUN}")
    assert job.state == "succeeded"
    first, second = (problem.message for problem in job.plan.problems)
    assert "command not found\n  at run.sh:1: conda-of-theirs activate" in first
    assert "division by 0" in second


def test_a_script_with_no_launcher_is_a_job_that_says_so(run):
    write("alone.py", "import time; time.sleep(5); print('step 1 loss 2.5')")
    job = run("python alone.py &", lr=0.5)
    assert job.state == "succeeded"
    assert list(job.metrics()["loss"]) == [2.5]
    [note] = job.status().notes
    assert "called no launcher" in note and "--lr had no effect" in note


MEGATRON = f"{RUN} --tensor-model-parallel-size 4 --micro-batch-size 1 --global-batch-size 60"


def test_a_plan_with_an_error_starts_no_rank(run):
    job = run(MEGATRON)
    assert (job.failure.kind, job.run.ranks()) == ("bad-plan", [])
    assert job.failure.message == job.plan.errors[0].message
    assert job.failure.retry == job.plan.errors[0].fixes[0].changes
    assert job.rerun(no_check=True).wait(TIMEOUT).run.ranks() == [0, 1]


def test_an_option_that_the_call_cannot_carry_is_refused(run):
    failure = run(RUN, tp=2).failure
    assert failure.kind == "bad-plan"
    assert "--tp cannot be passed" in failure.message


def test_a_later_call_need_not_carry_what_an_earlier_one_did(run):
    write("score.py", "print('scored')")
    job = run(f"{RUN}\ntorchrun score.py --batch-size 4", lr=0.5)
    assert job.state == "succeeded"
    assert "--lr went to an earlier launcher call" in job.plan.problems[-1].message


def test_devices_are_taken_at_the_call(script):
    made = script(f"echo before\n{RUN} --until go")
    first, second = nblaunch.sweep(
        made["target"], {"lr": [1, 2]}, env=made["env"], nproc=cores()
    ).jobs
    (waiting,) = until(lambda: [job for job in (first, second) if "core" in job.status().detail])
    assert (waiting.state, waiting.logs()) == ("queued", "[script] before\n")
    Path("go").touch()
    assert [job.wait(TIMEOUT).state for job in (first, second)] == ["succeeded"] * 2
    assert "has lr 2" in second.logs(rank=0)


def test_secrets_that_the_script_comes_up_with_are_masked(script):
    write("keys", "first1secret second2secret third3secret")
    text = f"""
        read -r a b c <keys
        set -x
        export WANDB_API_KEY=$b
        MY_TOKEN=$c
        echo "$MY_TOKEN"
        {RUN} --hf_token "$a"
    """
    job = nblaunch.launch(**script(text))
    mask = job.mask  # as a view takes it, before the call
    other = nblaunch.attach(job.wait(TIMEOUT).id)
    assert "logging in with ******** ********" in other.logs()
    saved = "".join(path.read_text() for path in job.dir.rglob("*.json*"))
    for text in (other.logs(), saved, mask(Path("keys").read_text())):
        assert "1secret" not in text and "2secret" not in text and "3secret" not in text
