"""Most tests share one group of two ranks, which each must leave usable."""

import os
import textwrap
from pathlib import Path

import pytest

import nblaunch
from nblaunch import JobFailed, OptionError
from nblaunch.client.job import launch_job
from nblaunch.client.submission import cell_submission, options_of
from tests.support import living, printed, rank_processes, until

JOIN = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""
SUM = "total = torch.tensor(rank + 1); dist.all_reduce(total); total.item()"


def cell(source, names=None, group="g", **options):
    """Launch a cell from this process, with `names` for the kernel's."""
    options = options_of({"group": group, **options})
    return launch_job(cell_submission(textwrap.dedent(source), (), options, names or {}), options)


@pytest.fixture(scope="module")
def first_cell(module_folder):
    return cell(JOIN, nproc=2, env={"API_TOKEN": "a-long-secret-value"}).check()


@pytest.fixture
def shared(first_cell, module_folder, folder, monkeypatch):
    """The group that lives through the module."""
    monkeypatch.chdir(module_folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBLAUNCH_HOME", str(first_cell.dir.parent.parent))
        group = nblaunch.attach("g")
        yield group
        for left in nblaunch.jobs():
            if left != group:
                left.stop()
        assert cell(SUM).results() == [3, 3]
        assert nblaunch.attach("g") == group


def test_each_cell_is_a_job_of_its_own_on_the_same_ranks(shared, first_cell):
    source = "import nblaunch\nprint(word, rank)\nnblaunch.log(**{word: rank})\nos.getpid()"
    one, two = (cell(source, {"word": word}) for word in ("one", "two"))
    pids = [process.pid for process in rank_processes(shared)]
    assert one.results() == two.results() == pids
    assert (one.logs(rank=1), two.logs(rank=0)) == ("one 1\n", "two 0\n")
    assert two.metrics().to_dict() == {"two": {0: 0.5}}
    assert {shared, one, two} <= set(nblaunch.jobs())
    assert (shared.state, first_cell.name) == ("running", "g-1")


def test_each_cells_options_reach_an_optimizer_of_an_earlier_cell(shared):
    cell("net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))")
    cell("sgd = torch.optim.SGD(net.parameters(), lr=0.5)")
    source = """
        num_steps = 2
        for _ in range(num_steps):
            net(torch.ones(2)).sum().backward()
            sgd.step()
    """
    jobs = [cell(source, lr=0.01, steps=5).check(), cell(source, lr=0.02).check()]
    assert [(job.observed.lr, job.observed.steps) for job in jobs] == [(0.01, 5), (0.02, 5)]
    assert [job.notices for job in jobs] == [[], []]


def test_cells_that_are_sent_at_once_run_in_order(shared):
    cell("order = []\nwhile not os.path.exists('go'): time.sleep(0.02)")
    later = [cell(f"order.append({n}); order") for n in range(3)]
    until(lambda: later[1].state == "queued")
    later[1].stop()
    Path("go").touch()
    assert (later[2].result(), later[1].state) == ([0, 2], "stopped")


def test_the_kernels_names_are_sent_afresh_until_a_cell_assigns_them(shared):
    names = {"size": 1, "items": [], "kept": []}
    cell("items.append(1)\nkept = kept\nkept.append(1)\nif False: size = 9", names).check()
    names["size"] = 2
    assert cell("size, items, kept", names).result() == (2, [], [1])
    cell("if rank: size = 5", names)
    assert cell("size", names | {"size": 3}).results() == [3, 5]
    cell("del kept", names).check()
    assert cell("kept", names).result() == []


def test_a_function_of_an_earlier_cell_sees_the_kernels_present_values(shared):
    cell("def scaled(x): return x * SCALE", {"SCALE": 2})
    assert cell("scaled(1)", {"SCALE": 3}).result() == 3


def test_what_the_group_has_assigned_need_not_be_sendable_in_the_kernel(shared):
    names = {"stream": (i for i in [])}
    cell("stream = iter([7])", names)
    assert cell("next(stream)", names).result() == 7


def test_a_large_value_is_sent_again_only_once_it_has_changed(shared):
    import torch

    def written(job):
        """A file that no other job has is linked from this folder and the blob store at most."""
        return sum(f.stat().st_size for f in job.run.code.iterdir() if f.stat().st_nlink < 3)

    names = {"data": torch.zeros(1 << 20), "text": [str(n) * 9 for n in range(50_000)]}
    source = "data.add_(1)[-1].item(), text.pop()"
    cell(source, names).check()
    again = cell(source, names)
    assert again.result() == (1, "49999" * 9) and written(again) < 100_000
    names["data"].numpy()[-1] = 5
    changed = cell(source, names)
    assert changed.result()[0] == 6 and written(changed) > 4_000_000


def test_a_cell_keeps_the_numbers_of_the_one_before_but_for_its_own(shared):
    source = "cfg.lr, cfg.global_batch_size, cfg.steps, dict(cfg.params)"
    numbers = {"lr": 0.1, "batch_size": 4, "steps": 9, "params": {"a": 1}}
    assert not cell("import nblaunch; cfg = nblaunch.config()", **numbers).wait().status().notes
    assert cell(source, lr=0.2, params={"b": 2}).result() == (0.2, 8, 9, {"a": 1, "b": 2})
    assert cell(source, epochs=2).result()[:3] == (0.2, 8, None)


def test_a_function_runs_on_the_groups_ranks(shared):
    job = nblaunch.launch(lambda n: n + int(os.environ["RANK"]), [1], group="g")
    assert job.results() == job.rerun().results() == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [("raise ValueError('bad')", "ValueError: bad"), ("raise SystemExit(2)", "SystemExit: 2")],
)
def test_an_error_on_every_rank_leaves_the_group_usable(shared, line, message):
    job = cell(f"before = 1\ndist.barrier()\n{line}").wait()
    assert (job.state, job.failure.message) == ("failed", message)
    assert line in job.failure.traceback and "nblaunch/" not in job.failure.traceback
    assert cell("before").results() == [1, 1]


def test_an_error_on_one_rank_interrupts_another_that_is_busy_alone(shared):
    job = cell("assert rank == 0, 'only one'\ntime.sleep(600)").wait()
    assert (job.failure.rank, job.failure.message) == (1, "AssertionError: only one")


def test_stopping_a_cell_keeps_the_ranks_and_their_weights_in_step(shared):
    cell("model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))")
    train = """
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(10**9):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            if step == 5: print("training")
    """
    for _ in range(3):
        job = cell(train)
        printed(job, "training", 2)
        job.stop()
        assert job.state == "stopped"
        one, other = cell("step, model.module.weight.tolist()").results()
        assert one == other


def test_a_cell_has_stacks_and_a_time_limit_of_its_own(shared):
    job = cell("def rest():\n    print('resting'); time.sleep(600)\nrest()")
    printed(job, "resting", 2)
    assert ["in rest" in stack for stack in job.stacks().values()] == [True, True]
    job.stop()
    job = cell("import asyncio\nawait asyncio.sleep(600)", time_limit=1).wait()
    assert job.failure.kind == "time-limit"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"nproc": 3}, "-n cannot change. It has -n 2"),
        ({"env": {"API_TOKEN": "another"}}, "--env cannot change"),
        ({"strategy": "fsdp"}, "--strategy cannot change"),
        ({"max_restarts": 1}, "lost its variables"),
        ({"hosts": "a,b"}, "on this machine"),
        ({"name": "g"}, "the group's own"),
    ],
)
def test_options_that_conflict_with_the_group_are_refused(shared, options, said):
    before = len(nblaunch.jobs())
    with pytest.raises(OptionError, match=said):
        cell("1", **options)
    assert len(nblaunch.jobs()) == before


def test_options_that_agree_with_the_group_may_be_repeated(shared):
    job = cell("1", nproc=2, devices="cpu", env={"API_TOKEN": "a-long-secret-value"})
    assert job.result() == 1
    saved = [f for f in job.dir.parent.rglob("*") if f.is_file() and f.suffix != ".bin"]
    assert not [file for file in saved if b"a-long-secret-value" in file.read_bytes()]


def test_a_script_cannot_join_a_group():
    Path("train.py").touch()
    with pytest.raises(OptionError, match="for cells and functions"):
        nblaunch.launch("train.py", group="g")


def test_a_first_cell_that_cannot_be_sent_starts_no_group():
    with pytest.raises(nblaunch.LaunchError, match="generator"):
        cell("items", {"items": (i for i in [])})
    assert not nblaunch.jobs()


@pytest.mark.parametrize(
    ("line", "message"),
    [("raise ValueError('bad')", "ValueError: bad"), ("os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_a_rank_that_leaves_another_in_a_collective_ends_the_group(line, message):
    cell(JOIN, nproc=2)
    job, queued = cell(f"if rank == 1: {line}\ndist.barrier()"), cell("1")
    group = nblaunch.attach("g")
    failure = job.wait().failure
    assert failure.rank == 1 and message in failure.message
    assert "g has ended" in failure.advice and group.ended
    with pytest.raises(JobFailed, match=r"[Gg]roup g"):
        queued.result()
    assert cell("'rank' in globals()").results() == [False]


@pytest.mark.parametrize(
    ("begun", "ending"),
    [
        ("dist.all_reduce(stale, async_op=True)", "raise ValueError('bad')"),
        ("dist.all_reduce(stale, async_op=True)", "pass"),
        ("dist.isend(stale, 1)", "raise ValueError('bad')"),
    ],
)
def test_an_operation_that_only_one_rank_has_begun_ends_the_group(begun, ending):
    cell(JOIN, nproc=2, stop_grace=0.5)
    job = cell(f"stale = torch.tensor(1000)\nif rank == 0: work = {begun}\n{ending}").wait()
    assert job.state == "failed" and nblaunch.attach("g").ended
    assert "Rank 0 had begun a collective that others never did" in str(vars(job.failure))


@pytest.mark.parametrize("ending", ["pass", "raise ValueError('bad')"])
def test_ranks_that_differ_only_in_matched_transfers_stay_a_group(ending):
    cell(JOIN, nproc=3)
    lines = "if rank == 0: dist.send(torch.ones(1), 1)", "if rank == 1: dist.recv(torch.ones(1), 0)"
    job = cell("\n".join([*lines, "dist.monitored_barrier()", ending])).wait()
    assert job.state == ("succeeded" if ending == "pass" else "failed")
    assert cell(SUM).results() == [6, 6, 6]


def test_a_rank_that_exits_quietly_ends_the_group():
    source = "import os\nif os.environ['RANK'] == '1': os._exit(0)"
    failure = cell(source, nproc=2, stop_grace=0).wait().failure
    assert failure.kind == "group-ended" and "Rank 1 had ended its own process" in failure.message


def test_a_cell_that_cannot_be_interrupted_ends_the_group_on_stop():
    source = """
        import time
        while True:
            try: print("ready"); time.sleep(600)
            except KeyboardInterrupt: pass
    """
    job = cell(source, stop_grace=0.5)
    printed(job, "ready")
    ranks = rank_processes(job)
    job.stop()
    assert not living(ranks) and "could not be interrupted" in job.status().notes[-1]


def test_a_group_survives_a_kernel_restart_until_it_is_stopped(kernel):
    kernel.run("class Counter:\n    def add(self): self.n += STEP\nSTEP = 2")
    kernel.run("%%launch --group live -n 2\ncounter = Counter(); counter.n = 0")
    kernel.run("%%launch --group live --as job\ncounter.add(); counter")
    assert kernel.value("[(type(c) is Counter, c.n) for c in job.results()]") == [(True, 2)] * 2
    kernel.restart()
    kernel.run("%%launch --group live --as job\ncounter.add(); counter.n")
    assert kernel.value("job.results()") == [4, 4]
    kernel.run("%%launch --group live --as job\nimport time; print('ready'); time.sleep(600)")
    printed(busy := nblaunch.attach("live-4"), "ready", 2)
    ranks = rank_processes(busy)
    kernel.run("nblaunch.attach('live').stop()")
    assert not living(ranks) and busy.wait().state == "stopped"
