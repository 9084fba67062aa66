"""Jobs on real sshd hosts that share no run folder with us, nor with each other."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path

import pytest

import nblaunch
from tests.backends.clusters.machines import require
from tests.backends.clusters.sshd import ALIASES, BARE_PYTHON, HOME, Hosts
from tests.backends.clusters.training import (
    COUNTING,
    FAILING,
    SECRET,
    WAITING,
    assert_options_reach_a_plain_script,
    supervisor_of,
    train,
)
from tests.kernels import Kernel
from tests.speed import assert_a_slow_loader_is_found_and_profiled
from tests.support import printed, until, write

SUMMING = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    print("waiting")
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(0.1)
"""


@pytest.fixture(scope="module", autouse=True)
def hosts(tmp_path_factory):
    require("ssh", "sshd", "ssh-keygen", "nft")
    hosts = Hosts(tmp_path_factory.mktemp("hosts"), hidden=tmp_path_factory.getbasetemp())
    with contextlib.closing(hosts), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(hosts.folder / "bin"), prepend=os.pathsep)
        yield hosts


@pytest.fixture(scope="class", autouse=True)
def wiped(hosts):
    """For a test outside a class, this is once a test."""
    yield
    hosts.wipe()


def assert_no_trace(hosts, aliases="ab", patience=10):
    for alias in aliases:
        with contextlib.suppress(AssertionError):  # sshd takes a moment to end a session
            until(lambda alias=alias: not hosts.traces(alias), patience)
        assert hosts.traces(alias) == []


@contextlib.contextmanager
def dropping(machine, rule):
    chain = "chain in { type filter hook input priority 0; " + rule + "; }"
    machine.run(f"nft 'table inet fault {{ {chain}; }}'")
    try:
        yield
    finally:
        machine.run("nft delete table inet fault")


class TestACell:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, hosts, module_folder):
        with Kernel(module_folder) as kernel:
            kernel.run(f"%env HF_TOKEN={SECRET}\n%env HF_HOME=/here\n%env UNRELATED=1")
            train(kernel, f"--hosts a,b --python {BARE_PYTHON} --env OWN=rank-$NODE_RANK")
            assert kernel.value("job.state") == "starting"
            kernel.restart(now=True)
        return nblaunch.attach("cell").check()

    def test_has_the_losses_of_one_machine(self, job, losses):
        assert list(job.metrics()["loss"].dropna()) == pytest.approx(losses, rel=1e-6)

    def test_brings_back_logs_and_large_results(self, job):
        assert [result["host"] for result in job.results()] == list(ALIASES.values())
        assert job.result(1)["ballast"].sum() == 3_000_000
        assert "trained on birch" in job.logs(rank=1)
        first, second = (max(job.run.result(n).iterdir(), key=os.path.getsize) for n in (0, 1))
        assert first.samefile(second)

    def test_brings_back_tensorboard_scalars(self, job):
        assert job.metrics()["boarded"].dropna().to_dict() == {3: 0.5}

    def test_brings_back_what_ranks_displayed(self, job):
        texts = sorted((output.rank, output.data["text/plain"]) for output in job.outputs())
        assert texts == list(enumerate(ALIASES.values()))

    def test_takes_along_the_files_that_it_names(self, job):
        assert job.result(1)["note"] == "carried along"

    def test_takes_the_hosts_word_for_its_size(self, job):
        assert job.manifest.plan.world_size is None
        assert (job.plan.world_size, job.plan.batch_size, job.plan.device) == (2, 4, "cpu")

    def test_gets_training_variables_but_not_this_machines(self, job):
        environ = job.result(1)["environ"]
        assert (environ["HF_TOKEN"], environ["OWN"], environ["HOME"]) == (SECRET, "rank-1", HOME)
        assert not {"HF_HOME", "UNRELATED", "NBLAUNCH_HOME"} & environ.keys()

    def test_puts_no_secret_on_a_command_line_or_in_a_record(self, job, hosts):
        records = [file.read_text() for file in job.dir.rglob("*.json")]
        assert not any(SECRET in text for text in (*hosts.calls(), *records))

    def test_leaves_only_what_it_wrote_and_says_where(self, job, hosts):
        assert_no_trace(hosts, "a")
        kept = f"{HOME}/nblaunch-{job.id}-node-1"
        assert f"What the job wrote on b is in {kept} there." in job.status().notes
        files = [file for file in hosts["b"].file(HOME).rglob("*") if file.is_file()]
        assert sorted(file.parent.name for file in files) == ["board", "home"]


def test_a_slow_loader_on_another_node_is_found_and_profiled():
    assert_a_slow_loader_is_found_and_profiled(hosts="a,b", python=BARE_PYTHON)


def test_options_reach_a_plain_script_and_its_ranks_are_observed():
    assert_options_reach_a_plain_script(hosts="a,b", python=BARE_PYTHON)


def test_a_broken_connection_loses_no_line_and_stop_leaves_nothing(hosts):
    job = nblaunch.launch(write("count.py", COUNTING), hosts="a,b")
    printed(job, "line 5\n", times=2)
    with dropping(hosts["b"], "tcp dport 22 reject with tcp reset"):
        until(lambda: "b is out of reach. Trying again." in job.status().notes)
        reached = job.logs(rank=0).count("\n")
        printed(job, f"line {reached + 60}\n")
    until(lambda: job.ended or job.logs(rank=1).count("\n") > reached + 100)
    assert all("count.py" in stack for stack in (job.stacks()[0], job.stacks()[1]))
    job.stop()
    lines = job.logs(rank=1).splitlines()[:-1]
    assert lines == [f"line {number}" for number in range(len(lines))]
    assert (job.state, job.status().notes) == ("stopped", ())
    assert_no_trace(hosts)


def test_a_kernel_restarted_in_mid_run_stops_the_job_and_nothing_is_left(hosts, kernel):
    write("count.py", COUNTING)
    kernel.run("%launch --hosts a,b count.py")
    job = nblaunch.attach("count")
    printed(job, "line 5\n", times=2)
    kernel.restart(now=True)
    printed(job, f"line {len(job.logs(rank=1).splitlines()) + 5}\n", times=2)
    kernel.run("nblaunch.attach('count').stop()")
    assert job.state == "stopped"
    assert_no_trace(hosts)


def test_stop_ends_a_job_whose_supervisor_is_suspended(hosts):
    job = nblaunch.launch(write("count.py", COUNTING), hosts="a,b")
    printed(job, "line 5\n", times=2)
    supervisor_of(job).suspend()
    job.stop()
    assert job.state == "stopped"
    assert_no_trace(hosts)


def test_a_rank_that_fails_is_named_and_ends_the_other_host(hosts):
    job = nblaunch.launch(write("fail.py", FAILING), hosts="a,b").wait(300)
    assert (job.failure.rank, job.failure.host) == (1, "birch")
    assert "bad shard" in job.failure.message
    assert_no_trace(hosts)


@pytest.mark.parametrize(
    ("name", "text", "patience"),
    [("wait.sh", WAITING, "8"), ("sum.py", SUMMING, "3600")],
    ids=["idle", "summing"],
)
def test_a_killed_host_is_named_and_the_other_is_cleared(hosts, name, text, patience):
    """Ranks that notice the loss end the job, however patient we are."""
    job = nblaunch.launch(write(name, text), hosts="a,b", env={"NBLAUNCH_HOST_PATIENCE": patience})
    printed(job, "waiting", times=2)
    hosts["b"].kill()
    try:
        assert (job.wait(120).failure.kind, job.failure.host) == ("host-lost", "b")
        assert_no_trace(hosts, "a")
    finally:
        hosts.start("b")


def test_a_host_whose_keeper_is_killed_is_lost_and_cleared(hosts):
    job = nblaunch.launch(write("wait.sh", WAITING), hosts="a,b")
    until(lambda: len(job.run.nodes()) == 2)
    next(p for p in hosts["a"].processes() if "wait.sh" in p.cmdline()[-1]).parent().kill()
    assert (job.wait(120).failure.kind, job.failure.host) == ("host-lost", "a")
    assert_no_trace(hosts)


def test_hosts_clear_up_when_the_supervisor_stays_away(hosts):
    job = nblaunch.launch(write("wait.sh", WAITING), hosts="a,b", env="NBLAUNCH_HOST_PATIENCE=8")
    printed(job, "waiting", times=2)
    supervisor_of(job).kill()
    assert job.wait(60).state == "lost"
    assert_no_trace(hosts, patience=60)


def test_a_shell_script_runs_on_every_host_with_its_place(hosts):
    write("lib/greeting.py", "WORD = 'hello'")
    write("lib/__init__.py", "")
    write(
        "sum.py",
        """
        import sys, torch, torch.distributed as dist
        from lib.greeting import WORD
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        print(WORD, sys.argv[1:], int(total))
        """,
    )
    write(
        "run.sh",
        """
        torchrun --nnodes $NNODES --node_rank $1 --master_addr $MASTER_ADDR --nproc_per_node 1 \\
            "$(dirname "$0")/sum.py" "$2"
        """,
    )
    write("hostfile", "# two hosts\na slots=1\nb slots=1\n")
    arguments = ["$NODE_RANK", "${NODE_RANK} of $NNODES; $HOME"]
    job = nblaunch.launch("run.sh", arguments, hosts="hostfile", python=BARE_PYTHON).check()
    for rank in (0, 1):
        assert f"hello ['{rank} of 2; $HOME'] 3" in job.logs(rank=rank)
    assert_no_trace(hosts)


@pytest.mark.parametrize(
    "launcher", ["accelerate launch --num_processes 1", "deepspeed --num_gpus 1"]
)
def test_other_launchers_start_one_node_on_each_host(hosts, launcher):
    write("where.py", "import os\nprint(os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])")
    job = nblaunch.launch(f"{launcher} where.py", hosts="a,b").check()
    assert [job.logs(rank=rank).strip() for rank in (0, 1)] == ["0 of 2", "1 of 2"]


def test_the_hosts_gpus_are_counted_compared_and_queued_for(hosts):
    program = "import os, time\nprint('on', os.environ['CUDA_VISIBLE_DEVICES'])\ntime.sleep(999)"
    launch = partial(nblaunch.launch, write("gpu.py", program), hosts="a,b", python=BARE_PYTHON)
    with hosts.pretending(a=1, b=2):
        assert "It would run 2 cuda ranks, and a 1 cuda rank" in launch().wait(120).failure.message
        first = launch(nproc=1)
        printed(first, "on 0", times=2)
        second = launch(nproc=1)
        until(lambda: second.ended or second.state == "queued")
        assert second.status().detail.startswith("a: Waiting for 1 GPU")
        first.stop()
        until(lambda: second.ended or "on 0" in second.logs(rank=0))
        second.stop()
    assert (second.state, second.plan.device) == ("stopped", "cuda")


def test_a_host_runs_our_code_beside_its_own_data(hosts, folder):
    hosts["a"].write(f"{folder}/read.sh", "echo stale")
    hosts["a"].write(f"{folder}/data/part", "its own")
    job = nblaunch.launch(write("read.sh", "cat data/*"), hosts="a").check()
    assert "its own" in job.logs()
    assert hosts["a"].file(f"{folder}/data/part").exists()
    assert_no_trace(hosts, "a")


def test_an_exact_rerun_gives_the_hosts_the_recorded_files(hosts):
    write("train.py", "import model\nprint(model.TEXT)")
    model = write("model.py", "TEXT = 'as recorded'")
    job = nblaunch.launch("train.py", hosts="a,b", python=BARE_PYTHON).wait()
    model.unlink()
    write("train.py", "print('edited')")
    again = job.rerun(exact=True).wait()
    assert [again.logs(rank) for rank in (0, 1)] == ["as recorded\n"] * 2
    assert "torch" in again.provenance["packages"] and again.notices == []


def test_a_script_may_be_on_the_hosts_only(hosts):
    hosts["a"].write("/run/project/there.sh", "echo in $PWD")
    job = nblaunch.launch("there.sh", hosts="a", cwd="/run/project").check()
    assert "in /run/project" in job.logs()
    assert any("called no launcher" in note for note in job.status().notes)


@pytest.mark.parametrize(
    ("options", "host", "words"),
    [
        ({"hosts": "b,nowhere"}, "nowhere", "Check the spelling"),
        ({"hosts": "b,stranger"}, "stranger", "Host key verification failed"),
        ({"hosts": "b,keyless"}, "keyless", "ssh-copy-id keyless"),
        ({"hosts": "b", "python": "/no/python"}, "b", "There is no /no/python"),
        ({"hosts": "b", "cwd": "/no/folder"}, "b", "There is no folder /no/folder"),
        ({"hosts": "b", "devices": "0"}, "b", "There is no GPU 0"),
        ({"hosts": "a,b", "master_port": 22}, "a", "Cannot take port 22"),
        ({"hosts": "a,b", "global_batch_size": 7}, "a", "Global batch 7"),
    ],
)
def test_a_check_names_the_host_that_fails(hosts, options, host, words):
    job = nblaunch.launch(write("never.py", ""), **options).wait(120)
    assert (job.failure.kind, job.failure.host) == ("host-check", host)
    assert words in str(job.failure)
    assert_no_trace(hosts)


@pytest.mark.parametrize(("torch", "words"), [(None, "has no torch"), ("1.13.1", "torch 1.13.1")])
def test_a_host_with_no_torch_or_another_is_named(hosts, torch, words):
    python = "/run/other/bin/python"
    hosts["a"].run(f"ln -sfn {Path(BARE_PYTHON).parents[1]} /run/other")
    hosts["b"].run(f"{sys.executable} -m venv --clear --without-pip /run/other")
    [packages] = hosts["b"].file("/run/other").glob("lib/*/site-packages")
    if torch:
        write(packages / f"torch-{torch}.dist-info/METADATA", f"Name: torch\nVersion: {torch}\n")
    job = nblaunch.launch(write("never.py", ""), hosts="a,b", python=python).wait(120)
    assert job.failure.host == "b"
    assert words in job.failure.message


def test_a_host_with_no_route_to_the_master_is_named(hosts):
    with dropping(hosts["a"], f"ip saddr {hosts['b'].address} reject"):
        job = nblaunch.launch(write("never.py", ""), hosts="a,b").wait(120)
    assert job.failure.message.startswith(f"Host b: Cannot reach a at {hosts['a'].address}")
    assert_no_trace(hosts)


def test_stop_does_not_wait_for_a_host_that_does_not_answer(hosts):
    with dropping(hosts["b"], "tcp dport 22 drop"):
        job = nblaunch.launch(write("never.py", ""), hosts="a,b")
        until(lambda: hosts.traces("a"))
        job.stop()
    assert job.state == "stopped"
    assert_no_trace(hosts)


def test_a_program_on_the_hosts_path_is_taken_over_at_its_launcher_call(hosts):
    code = "import sys\nfrom torch.distributed.run import main\nmain(sys.argv[1:])\n"
    write("where.py", "import os\nprint(os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])")
    program = "/run/tools/front"
    for name in "ab":
        hosts[name].write(program, f"#!{sys.executable}\n{code}", 0o755)
    options = {"hosts": "a,b", "env": {"PATH": "/run/tools:/usr/bin:/bin"}}
    assert "not on this machine" in nblaunch.plan("front where.py", **options).problems[0].message
    job = nblaunch.launch("front where.py", **options).check()
    assert [job.logs(rank=rank).strip() for rank in (0, 1)] == ["0 of 2", "1 of 2"]
