"""`--hang-timeout`, on real ranks."""

import os
import signal
import time

import nblaunch
from nblaunch.store.announcing import announce_end
from nblaunch.store.hangs import recorded_hangs
from nblaunch.store.requests import KILL
from nblaunch.supervisor import hang_timeout
from nblaunch.system.processes import ProcessId
from tests.support import living, printed, rank_processes, until, write

# Its argument is the number of attempts that hang. Rank 1 then never joins the barrier.
HANGS = """
    import os, signal, sys, time
    import torch.distributed as dist
    import nblaunch

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    dist.init_process_group("gloo")
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.barrier()
    nblaunch.log(loss=1.0, step=attempt + 1)
    if dist.get_rank() == 1 and attempt < int(sys.argv[1]):
        time.sleep(600)  # a slow read
    dist.barrier()
    os._exit(0)
"""
# A slow start, and then each kind of progress for longer than the timeout.
BUSY = """
    import time, torch, nblaunch
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    time.sleep(5)
    for progress in (optimizer.step, lambda: nblaunch.log(x=1), print):
        for _ in range(24):
            progress()
            time.sleep(0.25)
"""
SLEEPS = "import time\nprint('ready')\ntime.sleep(600)"


def test_a_hang_fails_the_job_with_the_stacks_and_the_diagnosis(launch):
    program = write("train.py", HANGS.replace("# a slow read", "# a-long-secret-value"))
    env = {"API_TOKEN": "a-long-secret-value"}
    job = launch(program, [1], nproc=2, hang_timeout=2, stop_grace=1, env=env).wait()
    failure = job.failure
    assert (job.state, failure.kind, job.status().exit_code) == ("failed", "hang", 1)
    assert failure.message.startswith("The job made no progress for 2 s after step 1.\n")
    assert "Rank 0 waits in barrier" in failure.message
    assert "Rank 1 differs: it is at train.py:11: time.sleep(600)" in failure.message
    assert "Rank 0:" in failure.traceback and "time.sleep(600)" in failure.traceback
    [hang] = recorded_hangs(job.run)
    assert list(hang.stacks) == [0, 1]
    assert "a-long-secret-value" not in repr(hang)


def test_ranks_are_restarted_after_a_hang_and_the_job_says_so():
    job = nblaunch.launch(
        write("train.py", HANGS), [1], nproc=2, hang_timeout=2, max_restarts=1, engine="accelerate"
    ).check()
    assert job.status().attempt == 1
    [note] = (note for note in job.status().notes if "hung" in note)
    assert note.startswith("Attempt 1 hung: it made no progress for 2 s after step 1, so the ranks")
    assert "Rank 1 differs" in note


def test_a_script_restarts_a_suspended_rank_by_its_own_flag_and_then_fails_as_a_hang():
    write("sleeps.py", SLEEPS)
    script = write("run.sh", "torchrun --standalone --max-restarts 1 sleeps.py\necho uploaded")
    job = nblaunch.launch(script, hang_timeout=3)
    printed(job, "ready")
    [rank] = rank_processes(job)
    rank.suspend()
    assert job.wait().failure.kind == "hang"
    first, second = recorded_hangs(job.run)
    assert (first.diagnosis, second.attempt) == ("Rank 0 gave no stack.", 1)
    assert "time.sleep(600)" in job.failure.traceback
    assert "uploaded" not in job.logs()
    assert not living([rank])


def test_ranks_that_the_launcher_does_not_restart_fail_as_a_hang_and_not_as_killed():
    job = nblaunch.launch(write("sleeps.py", SLEEPS), hang_timeout=3, max_restarts=1)
    printed(job, "ready")
    launcher = rank_processes(job)[0].parent()
    launcher.suspend()
    until(lambda: KILL.is_made(job.run))
    launcher.kill()
    assert job.wait().failure.kind == "hang"
    assert not any("restarted" in note for note in job.status().notes)


def test_a_rank_that_hangs_before_any_progress_is_found_and_progress_and_waits_are_no_hang():
    """The jobs run side by side, since each shows something only after a time."""
    silent = nblaunch.launch(write("silent.py", "import time\ntime.sleep(600)"), hang_timeout=1)
    busy = nblaunch.launch(write("busy.py", BUSY), hang_timeout=4)
    program = write("sleeps.py", SLEEPS)
    unwatched = nblaunch.launch(program, env={"NBLAUNCH_SILENCE": "1"})
    debugged = nblaunch.launch(program, hang_timeout=1, debug_rank=0)
    saving = nblaunch.launch(program, hang_timeout=1)
    announce_end(saving.run)
    write("waits.sh", "torchrun --standalone sleeps.py")
    held = nblaunch.launch("waits.sh", hang_timeout=1, panel=True)

    assert f"no progress for {hang_timeout._START_UP:g} s" in silent.wait().failure.message
    assert "time.sleep(600)" in silent.failure.message
    assert [job.state for job in (unwatched, debugged, saving)] == ["running"] * 3
    assert "time.sleep(600)" in unwatched.status().hang
    assert any("--hang-timeout is off" in note for note in debugged.status().notes)
    assert [job.state for job in nblaunch.jobs() if job.name == "waits"] == ["queued"]
    held.close()
    assert recorded_hangs(busy.check().run) == []


def test_a_job_that_was_suspended_with_its_supervisor_goes_on():
    program = "import time\nwhile True:\n    print('ready')\n    time.sleep(0.1)"
    job = nblaunch.launch(write("talks.py", program), hang_timeout=4)
    printed(job, "ready")
    [rank], supervisor = rank_processes(job), ProcessId(*job.status().supervisor)
    rank.suspend()
    until_then = time.monotonic() + 6
    while time.monotonic() < until_then:  # its own timer resumes it every two seconds
        os.kill(supervisor.pid, signal.SIGSTOP)
        time.sleep(0.001)
    rank.resume()
    supervisor.send(signal.SIGCONT)
    printed(job, "ready", job.logs().count("ready") + 20)
    assert (job.state, recorded_hangs(job.run)) == ("running", [])


def test_a_cell_of_a_group_that_hangs_is_interrupted():
    def hangs():
        import time

        print("ready")
        time.sleep(600)

    job = nblaunch.launch(hangs, group="g", hang_timeout=2).wait()
    assert (job.failure.kind, "time.sleep(600)" in job.failure.message) == ("hang", True)
    assert nblaunch.launch(lambda: 7, group="g").result() == 7
