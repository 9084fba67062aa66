"""What --hosts and --sbatch ask for, and the plan that is forecast from it. No rank starts."""

import pytest

import nblaunch
from nblaunch.launchers import slurm
from nblaunch.launchers.hostfile import read_hosts
from tests.support import write

HOSTFILE = "# the rack\ngpu-1 slots=4\n\nme@10.0.0.2  slots=4 max_slots=8  # new\n"


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    write("hostfile", HOSTFILE)
    write("uneven", "a slots=8\nb slots=4")
    return lambda **options: nblaunch.plan(write("train.py", "import nblaunch"), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("old", "new"), [("", ""), ("\n", "\r\n"), (" ", "\t"), (" ", "\xa0")])
def test_a_hostfile_is_read_however_it_was_saved(folder, encoding, old, new):
    (folder / "hostfile").write_bytes(HOSTFILE.replace(old, new).encode(encoding))
    assert read_hosts(["hostfile"], folder) == {"gpu-1": 4, "me@10.0.0.2": 4}


def test_slots_may_have_spaces_around_the_sign(folder):
    write("hostfile", "a slots=2\nb slots = 2\n")
    assert read_hosts(["hostfile"], folder) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a slots=0", "line 1"),
        ("a\nb slots=two", "line 2"),
        ("a\na", "listed twice"),
        ("a:8", "A port belongs"),
        ("-oProxyCommand=x", "cannot read"),
        ("# nothing", "lists no host"),
    ],
)
def test_a_bad_hostfile_is_refused_with_its_line(folder, text, words):
    write("hostfile", text)
    with pytest.raises(nblaunch.OptionError, match=words):
        read_hosts(["hostfile"], folder)


@pytest.mark.parametrize(
    ("options", "nnodes", "nproc"),
    [
        ({"hosts": "hostfile"}, 2, 4),
        ({"hosts": "hostfile", "nnodes": 1, "nproc": 2}, 1, 2),
        ({"hosts": "uneven", "nproc": 4}, 2, 4),
        ({"hosts": "a,ssh://b:2222,fe80::1", "num_processes": 6}, 3, 2),
        ({"hosts": "a,b", "tp": 8, "precision": "fp16"}, 2, None),
        ({"hosts": "a,b", "devices": "2,3", "python": "/their/python"}, 2, 2),
        ({"slurm": True, "sbatch": "-N4 --gres=gpu:a100:8,nvme:1"}, 4, 8),
        ({"slurm": True, "sbatch": "--nodes 2 -G 8 -p x"}, 2, 4),
        ({"slurm": True, "sbatch": "--gpus-per-node=h100:4", "nnodes": 3, "nproc": 2}, 3, 2),
        ({"slurm": True, "sbatch": "-w a,gpu[01-03,09] --gres gpu"}, 5, 1),
        ({"slurm": True, "sbatch": "-N 2 --ntasks-per-node=1 --exclusive"}, 2, None),
    ],
)
def test_the_plan_has_the_size_that_was_asked_for(plan, options, nnodes, nproc):
    made = plan(**options)
    assert (made.nnodes, made.nproc, made.errors) == (nnodes, nproc, [])


def test_the_batch_is_checked_at_once_where_the_ranks_are_known(plan):
    assert plan(hosts="hostfile", global_batch_size=64).batch_size == 8
    assert plan(hosts="hostfile", global_batch_size=60).errors


def test_a_typed_command_keeps_its_ranks_on_each_host(plan):
    write("train.py", "")
    made = nblaunch.plan("torchrun --nproc_per_node 8 train.py", hosts="a,b")
    assert (made.world_size, made.problems) == (16, ())


def test_an_allocation_gives_the_nodes(plan, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    assert (plan(slurm=True).nnodes, plan(slurm=True, sbatch="-N 5").nnodes) == (3, 5)
    with pytest.raises(nblaunch.OptionError, match="Slurm job 7, which has 3"):
        plan(slurm=True, nnodes=4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hosts": "./absent"}, "neither a host's name nor a file"),
        ({"hosts": "uneven"}, "b has only 4 slots. Use -n 4"),
        ({"hosts": "a,b", "nnodes": 3}, "has only 2"),
        ({"hosts": "a,b", "nnodes": "1:2"}, "by hand"),
        ({"hosts": "a,b", "node_rank": 1}, "Leave out --node-rank"),
        ({"hosts": "a,b", "slurm": True}, "--hosts or --slurm"),
        ({"sbatch": "-p gpu"}, "without --slurm"),
        ({"slurm": True, "sbatch": "-N 2", "nnodes": 3}, "Keep one"),
        ({"slurm": True, "sbatch": "-N 2-4"}, "one number"),
        ({"slurm": True, "sbatch": "-N 2 --gpus 3"}, "do not divide"),
        ({"slurm": True, "sbatch": "--gres gpu:2", "nproc": 4}, "Use -n 2"),
        ({"slurm": True, "sbatch": "--ntasks-per-node 8"}, "give the ranks with -n"),
        ({"slurm": True, "sbatch": "-o out.log"}, "job.logs"),
        ({"slurm": True, "sbatch": "--export=NONE"}, "--env"),
        ({"slurm": True, "sbatch": "-p gpu job.sh"}, "only flags"),
        ({"slurm": True, "sbatch": "--comment 'open"}, "no closing quotation"),
    ],
)
def test_what_cannot_be_meant_is_refused(plan, options, words):
    with pytest.raises(nblaunch.OptionError, match=words):
        plan(**options)


def test_a_line_break_cannot_end_a_directive():
    text = slurm.batch_file(["--comment", "a\nrm -r ~", "-N2"], "true")
    assert text.splitlines()[1:3] == ['#SBATCH --comment "a rm -r ~"', "#SBATCH -N2"]


def test_a_job_that_slurm_has_forgotten_is_judged_by_its_output():
    output = "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***"
    assert slurm.failure("12", slurm.state_in_output(output, "JOB")).kind == "time-limit"


@pytest.mark.parametrize(
    ("options", "program"), [({"hosts": "a"}, "ssh"), ({"slurm": 1}, "sbatch")]
)
def test_a_missing_program_is_named(plan, monkeypatch, folder, options, program):
    monkeypatch.setenv("PATH", str(folder))
    job = nblaunch.launch(write("train.py", ""), **options).wait(120)
    assert f"There is no {program} on this machine" in job.failure.message
