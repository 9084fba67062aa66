"""`--time-limit` announces the end. The ranks here answer by hand, so a test can hold them."""

import time
from dataclasses import replace

import nblaunch
from nblaunch.store.records import Progress
from nblaunch.store.requests import END
from nblaunch.supervisor.time_limit import JobClock
from tests.support import printed, until, write

# Its argument is a statement that it runs once the end is announced.
ANSWERS = """
    import sys, time
    from nblaunch.store.events import CanSave, SavedBeforeEnd, report, run_folder
    from nblaunch.store.requests import END

    report(CanSave())
    while not END.is_made(run_folder()):
        time.sleep(0.05)
    print("announced")
    exec(sys.argv[1])
    time.sleep(600)
"""
SAVES = "time.sleep(1); report(SavedBeforeEnd(7))"


def launch(statement, **options):
    return nblaunch.launch("answers.py", [statement], time_limit=6, **options)


def test_the_ranks_save_first_and_the_wait_ends_in_each_way():
    write("answers.py", ANSWERS)
    saves = launch(SAVES, nproc=2)
    lines = f"torchrun --standalone answers.py '{SAVES}'\necho uploaded"
    script = nblaunch.launch(write("run.sh", lines), time_limit=20)  # it starts cold
    fails_to = launch("report(SavedBeforeEnd(7, 'the disk is full'))")
    late = launch("pass", env={"NBLAUNCH_SAVE_TIMEOUT": "1"})
    finishes, stopped = launch("sys.exit()"), launch("pass")
    cannot = nblaunch.launch(write("sleeps.py", "import time\ntime.sleep(600)"), time_limit=6)

    limit = "The job reached its time limit of 6 s."
    for job, sentence in (
        (saves, " It saved a checkpoint at step 7."),
        (fails_to, " Its checkpoint of step 7 failed: the disk is full"),
        (late, " It could not save a last checkpoint in time."),
        (cannot, ""),
    ):
        assert (job.wait().failure.kind, job.status().exit_code) == ("time-limit", 124)
        assert job.failure.message == limit + sentence
    assert not END.is_made(cannot.run)
    assert (finishes.wait().state, finishes.status().detail) == ("succeeded", "")
    printed(stopped, "announced")
    until(lambda: stopped.status().detail == f"{limit} It has up to 600 s to save a checkpoint.")
    stopped.stop()
    assert (stopped.state, stopped.failure) == ("stopped", None)
    assert script.wait().failure.message.endswith("It saved a checkpoint at step 7.")
    assert "uploaded" not in script.logs()


def test_time_in_a_queue_in_mid_run_does_not_count(monkeypatch):
    clock, running = JobClock(), Progress(state="running", started=100.0)
    queued = replace(running, state="queued")

    def started_at(now, progress):
        monkeypatch.setattr(time, "time", lambda: now)
        return clock.started(progress)

    assert started_at(10, Progress(state="queued")) is None
    steps = (100, running), (110, queued), (150, queued), (160, running), (170, queued)
    assert [started_at(*step) for step in steps] == [100, 100, 100, 150, 150]
    assert started_at(175, running) == 155
    assert started_at(180, queued) == 155
    assert started_at(200, replace(running, started=175.0)) == 175
