"""What cannot be followed is said, with the line, and nothing is left running."""

import signal
import threading

import psutil
import pytest

import nblaunch
from nblaunch import LaunchError
from nblaunch.client.estimating import EstimateCancelled
from nblaunch.compat.versions import ESTIMATE
from nblaunch.planning.installation import Installation
from tests.support import living, needs, until, write

START = "h = nn.Linear(4, 4)(torch.ones(4))\n"


@pytest.mark.parametrize(
    ("code", "cause", "line"),
    [
        ("h = h[h > 0]", "The shape of the result of index depends on the values", 2),
        ("n = int(h.sum())\nprint(n)\nh = h.repeat(n)", "The value is read at cell.py:2", 4),
        ("try:\n  if h.sum() > 0: h = h.repeat(9)\nexcept BaseException: pass", "or a branch", 3),
        ("raise KeyError(os.environ['HF_TOKEN'])", "The program has raised KeyError", 2),
    ],
)
def test_the_error_has_the_cause_and_the_users_line(estimate_cell, code, cause, line):
    with pytest.raises(LaunchError) as error:
        estimate_cell(START + code, env={"HF_TOKEN": "a-long-secret"})
    source = (START + code).splitlines()[line - 1].strip()
    assert cause in str(error.value) and str(error.value).endswith(f"at cell.py:{line}: {source}")
    assert "a-long-secret" not in str(error.value)


def test_a_program_that_makes_no_step_has_no_estimate(estimate_cell):
    with pytest.raises(LaunchError, match="ended with no optimizer step"):
        estimate_cell(START + "h.sum().backward()")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nproc": 2, "pp": 2}, "stages of a pipeline"),
        ({"group": "g"}, "--group"),
        ({"hosts": "a,b"}, "Give -n"),
        ({"nproc": 8, "batch_size": 1, "global_batch_size": 60}, "does not divide"),
        ({"time_limit": 0.1}, "time limit of 0.1 s"),
    ],
)
def test_options_that_leave_no_estimate_are_refused(estimate_cell, options, message):
    with pytest.raises(LaunchError, match=message):
        estimate_cell("nblaunch.config().mesh()", **options)


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(Installation, "version", lambda self, package: "2.4.1")
    with pytest.raises(LaunchError, match=r"An estimate needs torch 2\.\d+ or later"):
        nblaunch.estimate(write("train.py", ""))


@needs(ESTIMATE)
@pytest.mark.parametrize("error", [EstimateCancelled, KeyboardInterrupt])
def test_the_process_and_its_children_end_with_the_call(estimate_cell, folder, error, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    cancel, main, processes = threading.Event(), threading.get_ident(), []

    def end():
        pid = int(until(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))
        processes.extend([psutil.Process(pid), psutil.Process(pid).parent()])
        cancel.set() if error is EstimateCancelled else signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=end, daemon=True).start()
    with pytest.raises(error):
        estimate_cell("os.system('echo $$ > pid; exec sleep 600')", cancel)
    assert len(processes) == 2 and not living(processes)
