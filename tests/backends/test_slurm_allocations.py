"""When a requeued job has made progress, by its run folder alone."""

import pytest

import nblaunch
from nblaunch.backends.slurm.allocations import allocations, begin_allocation, makes_no_progress
from nblaunch.spec.options import Options
from nblaunch.store.events import RankEvents
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import append_line, size_of
from tests.support import write


@pytest.fixture
def run(folder):
    (run := RunFolder(folder / "run")).create()
    return run


def start_rank(run, attempt, launch=0, rank=0):
    place = {"pid": 1, "born": 1, "host": "a", "node": 0, "local_rank": 0, "launch": launch}
    offsets = {"log_offset": 0, "metrics_offset": size_of(run.metrics(rank))}
    append_line(run.events(rank), {"event": "started", "attempt": attempt, **place, **offsets})


def allocate(run, logged=(), saved=()):
    begin_allocation(run, Options(), len(allocations(run)), ("a", 1))
    start_rank(run, allocations(run)[-1].first_attempt)
    for step in logged:
        append_line(run.metrics(0), {"step": step, "time": 1.0, "values": {"loss": 1.0}})
    for step in saved:
        append_line(run.events(0), {"event": "saved", "step": step})


@pytest.mark.parametrize(
    ("history", "gives_up"),
    [
        ([{}, {}], False),
        ([{}, {}, {}], True),
        ([{"saved": [5]}, {}, {}], False),
        ([{"saved": [5]}, {"saved": [5]}, {"saved": [3]}, {}], True),
        ([{"saved": [5]}, {}, {"saved": [6]}, {}, {}], False),
        ([{"logged": [0, 9]}, {"logged": [0, 10]}, {"logged": [0, 11]}], True),
        ([{"logged": [0, 9]}, {"logged": [0, 9]}, {"logged": [8, 20]}], False),
        ([{"logged": [0, 9]}, *[{"logged": [8, 9]}] * 4], True),
    ],
)
def test_progress_is_a_later_checkpoint_or_a_later_first_step(run, history, gives_up):
    for allocation in history:
        allocate(run, **allocation)
    assert makes_no_progress(run, Options()) == gives_up


def test_attempts_go_on_counting_across_restarts_and_allocations(run):
    allocate(run)
    start_rank(run, attempt=1)
    allocate(run)
    assert [each.first_attempt for each in allocations(run)] == [0, 2]


def test_the_latest_ranks_of_a_requeued_script_are_those_of_its_first_call(run):
    start_rank(run, attempt=0)
    for rank in (0, 1):
        start_rank(run, attempt=0, launch=1, rank=rank)
    start_rank(run, attempt=1)
    assert [(p.rank, p.launch, p.attempt) for p in RankEvents(run).refresh().latest()] == [
        (0, 0, 1)
    ]


@pytest.mark.parametrize("where", [{}, {"hosts": "a,b"}])
def test_requeue_is_refused_without_slurm(where):
    with pytest.raises(nblaunch.OptionError, match="--requeue needs --slurm"):
        nblaunch.launch(write("never.py", ""), requeue=True, **where)
