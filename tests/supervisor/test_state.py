"""The job's state machine, and the supervisor's log."""

import itertools
import re
import typing
from pathlib import Path

import pytest

import nblaunch
from nblaunch.errors import Failure
from nblaunch.spec.secrets import MASK, Masker
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import ENDED, State
from nblaunch.supervisor.state import TRANSITIONS, StateMachine
from tests.support import TIMEOUT, printed, until, write

WRITTEN = [state for state in typing.get_args(State) if state != "lost"]


@pytest.fixture
def run(folder):
    run = RunFolder(folder / "run")
    run.create()
    return run


def test_the_table_has_every_state_that_is_written():
    assert set(TRANSITIONS) == set(WRITTEN)
    assert {state for state, later in TRANSITIONS.items() if not later} == {*ENDED} - {"lost"}


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(WRITTEN, 2)))
def test_only_an_allowed_transition_is_written(run, old, new):
    machine = StateMachine(run)
    machine.set_state(old)
    if old in ENDED or (old, new) == ("running", "starting"):
        with pytest.raises(ValueError, match=f"from {old} to {new}"):
            machine.set_state(new)
        assert run.status().state == old
    else:
        machine.set_state(new, detail="because")
        assert (run.status().state, run.status().detail) == (new, "because")


def test_a_write_that_failed_is_tried_again(run):
    machine = StateMachine(run)
    run.status_file.mkdir()
    machine.set_state("running")
    run.status_file.rmdir()
    machine.set_state("running")
    assert run.status().state == "running"


def test_only_the_state_machine_and_a_forced_stop_write_the_status():
    package = Path(nblaunch.__file__).parent
    writes = re.compile(r"write_\w+\([^)]*status_file")
    writers = [file for file in package.rglob("*.py") if writes.search(file.read_text())]
    assert sorted(writers) == [package / "store/stopping.py", package / "supervisor/state.py"]


def test_a_swallowed_error_leaves_one_line_in_the_log(launch):
    program = """
    import os, time, nblaunch
    print("ready")
    while not os.path.exists("go"):
        nblaunch.log(loss=1.0)
        time.sleep(0.05)
    """
    job = launch(write("train.py", program))
    printed(job, "ready")

    def block_the_summary():
        job.run.summary_file.unlink(missing_ok=True)
        job.run.summary_file.mkdir()

    until(job.run.summary_file.exists)
    until(lambda: _succeeds(block_the_summary))
    until(lambda: "Could not write the summary" in job.run.supervisor_log.read_text())
    Path("go").touch()
    assert job.wait(TIMEOUT).state == "succeeded"
    log = job.run.supervisor_log.read_text()
    assert log.count("WARNING Could not write the summary: Is a directory") == 1
    assert re.findall(r"went from \w+ to (\w+)", log) == ["running", "succeeded"]


def _succeeds(action):
    """The supervisor may write the file again between two of our steps."""
    try:
        action()
    except FileExistsError:
        return False
    return True


def test_every_text_of_the_status_is_masked(run):
    secret = "correct-horse"
    failure = Failure("exception", secret, secret, traceback=secret, line=secret)
    texts = {"detail": secret, "hang": secret, "cold_because": secret, "notes": (secret,)}
    StateMachine(run, Masker([secret])).set_state("failed", failure=failure, **texts)
    assert run.status_file.read_text().count(MASK) == 8


def test_the_status_has_no_secret_that_a_rank_raised(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-kernel")
    program = "import os; raise ValueError(os.environ['MY_API_KEY'] + ' ' + os.environ['HF_TOKEN'])"
    job = nblaunch.launch(write("raises.py", program), env={"HF_TOKEN": "from-the-line"}).wait()
    assert job.run.status().failure.message == f"ValueError: {MASK} {MASK}"
    assert "from-the" not in job.run.status_file.read_text()
