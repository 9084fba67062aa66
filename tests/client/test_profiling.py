"""`job.profile()` on real ranks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nblaunch import LaunchError
from nblaunch.client import profiling
from nblaunch.store.requests import PROFILE
from tests.cells import run_cell, start_cell, succeeded
from tests.speed import ENDLESS, assert_slept, loop
from tests.support import printed, until, write


def stepping(**parts):
    job = start_cell(loop(**{"epochs": ENDLESS, "batches": 10_000, **parts}))
    until(lambda: job.ended or job.observed.steps)
    return job


def test_a_profile_shows_who_waits_for_data_and_who_for_the_other_rank():
    job = start_cell(loop(data="0.2 * rank", forward=0.05, batches=10_000))
    profile = job.profile(steps=3)  # it waits for the training to begin
    summary = profile.summary
    assert (summary.index.name, list(summary.index)) == ("rank", [0, 1])
    assert list(summary.columns) == ["data", "compute", "communication"]
    assert_slept([summary["data"][1]], 0.2)
    assert summary["data"][0] < 0.05 and summary["communication"][0] > 0.12
    assert summary["communication"][1] < 0.08
    assert all(0.04 < seconds < 0.15 for seconds in summary["compute"])
    assert profile.operations.loc["aten::addmm", "calls"] == 2
    assert profile.operations["seconds"].is_monotonic_decreasing
    for trace in profile.traces:
        names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
        assert {"gloo:all_reduce", "aten::addmm"} <= names
    assert "communication" in repr(profile)

    again = job.profile(steps=1)
    assert len({*profile.traces, *again.traces}) == 4 and profile.traces[0].exists()
    assert (job.state, job.status().attempt, job.metrics().empty) == ("running", 0, True)
    assert "hook-failed" not in [notice.kind for notice in job.notices]


def test_a_profile_changes_no_bit_of_the_result():
    cell = loop(batches=40, forward=0.05) + "net.state_dict(), torch.rand(1)"
    job = start_cell(cell)
    job.profile(steps=2)
    assert str(succeeded(job).result()) == str(run_cell(cell, no_hooks=True).result())


def test_a_job_that_ends_meanwhile_or_has_ended_says_so():
    job = stepping(forward=0.1, each_step="assert not os.path.exists('end')")
    threading.Thread(
        target=lambda: until(lambda: PROFILE.is_made(job.run)) and write("end", "")
    ).start()
    with pytest.raises(LaunchError, match="ended before those steps"):
        job.profile(steps=100)
    with pytest.raises(LaunchError, match="its state is failed"):
        job.wait().profile()


def test_what_cannot_be_profiled_is_refused(monkeypatch):
    monkeypatch.setattr(profiling, "_NO_OPTIMIZER_TIMEOUT", 0.5)
    monkeypatch.setattr(profiling, "_ANSWER_TIMEOUT", 0.5)
    sleeps = "import time; print('asleep'); time.sleep(600)"
    job = start_cell(sleeps, nproc=1)
    with pytest.raises(LaunchError, match="no rank has made a torch optimizer"):
        job.profile()
    for steps in (0, 1.5, "some", 101):
        with pytest.raises(LaunchError, match="steps"):
            job.profile(steps)
    with pytest.raises(LaunchError, match="--no-hooks"):
        start_cell(sleeps, nproc=1, no_hooks=True).profile()
    job = start_cell(loop(batches=1) + sleeps, nproc=1)
    printed(job, "asleep")
    with pytest.raises(LaunchError, match="rank 0 made too few optimizer steps"):
        job.profile()


def test_the_programs_own_profiler_is_left_unharmed():
    own = """
def own_profiler(until):
    with torch.profiler.profile() as own:
        print("own profiler runs")
        while not os.path.exists(until):
            model(batch["x"]).sum().backward()
            optimizer.step()
            time.sleep(0.05)
    assert own.key_averages()
    os.remove("own")
"""
    cell = loop(
        batches=10_000, forward=0.1, each_step="os.path.exists('own') and own_profiler('done')"
    )
    job = start_cell(own + cell, nproc=1)

    def start_own():
        until(lambda: PROFILE.is_made(job.run))
        first = job.observed.steps or 0
        until(lambda: (job.observed.steps or 0) > first + 10)
        write("own", "")

    threading.Thread(target=start_own).start()
    for _ in ("it starts during ours", "it runs already"):
        with pytest.raises(LaunchError, match="on rank 0, the program runs a profiler of its own"):
            job.profile(steps=100)
        printed(job, "own profiler runs")
    write("done", "")
    until(lambda: not Path("own").exists())
    assert len(job.profile(steps=1).traces) == 1


def test_a_cell_of_a_group_is_profiled_and_so_is_the_next():
    first = start_cell(loop(batches=10_000, forward=0.02), group="g")
    assert len(first.profile(steps=1).traces) == 2
    first.stop()  # which must not break off DDP's backward pass
    again = """
        while True:
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """
    assert start_cell(again, group="g").profile(steps=1).summary["data"].isna().all()


def test_one_profile_runs_at_a_time_and_a_restart_ends_it():
    first_attempt = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'"
    dies = f"{first_attempt} and os.path.exists('die') and os._exit(1)"
    job = start_cell(loop(batches=10_000, forward=0.2, each_step=dies), nproc=1, max_restarts=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(job.profile, 100)
        until(lambda: PROFILE.is_made(job.run))
        with pytest.raises(LaunchError, match="another profile is under way"):
            job.profile()
        write("die", "")
        with pytest.raises(LaunchError, match="started again"):
            first.result()
    assert len(job.profile(steps=1).traces) == 1
