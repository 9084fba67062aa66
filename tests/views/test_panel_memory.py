"""A cell's choices and its waiting script, in a real kernel."""

import socket

import pytest

import nblaunch
from nblaunch.launchers.flags import launcher_arity
from nblaunch.notebook import words
from nblaunch.notebook.magics import _typed_line
from nblaunch.spec.line import read_line
from nblaunch.spec.options import MAGICS
from tests.support import until, write
from tests.views.pages import Page

BODY = "dropout = {}\nprint(dropout)"
FIRST = BODY.format(0.1)
CHOOSE = """
for each in p._controls:
    if each.name in {0}:
        each.widgets[0].value = {0}[each.name]
"""


def run_cell(kernel, line, body=FIRST, cell="one"):
    content = {"code": f"%%launch --panel --as p {line}\n{body}", "silent": False}
    message = kernel.client.session.msg("execute_request", content, metadata={"cellId": cell})
    kernel.client.shell_channel.send(message)
    assert not kernel.collect(message["header"]["msg_id"]).error
    return kernel.value("p.line").removeprefix("%%launch ")


def test_choices_return_until_the_cell_changes_that_value(kernel, folder):
    line = "--batch-size 2 --lr 0.1 --steps 5 --seq-len 4 --set api_key=a-secret-value"
    run_cell(kernel, line)
    kernel.run(CHOOSE.format({"lr": "0.5", "tokens": "80", "params.dropout": "0.3"}))
    kernel.restart(now=True)
    chosen = "--batch-size 2 --lr 0.5 --tokens 80 --seq-len 4 --set 'api_key=********'"
    assert run_cell(kernel, line) == f"{chosen} --set dropout=0.3"
    assert "restored" in kernel.value("p._line.controls")
    assert "--lr 0.1 --steps 5" in run_cell(kernel, line, cell="other")

    assert run_cell(kernel, line, BODY.format(0.2)) == chosen
    assert "--lr 0.5 --steps 9 --seq" in run_cell(kernel, line.replace("5", "9"), BODY.format(0.2))
    assert "--lr 0.2 --steps 5 --seq" in run_cell(kernel, line.replace("0.1", "0.2"))
    saved = [file.read_text() for file in folder.parent.glob("home/panels/*.json")]
    assert saved
    assert "a-secret-value" not in str(saved)


def test_no_script_waits_for_a_panel_that_is_gone(kernel):
    write("train.py", "")
    for _ in range(3):
        run_cell(kernel, "--shell", "torchrun --nproc-per-node 1 train.py")
    (waiting,) = nblaunch.jobs()
    until(lambda: waiting.state == "queued")
    kernel.restart(now=True)
    assert waiting.wait(60).state == "stopped"


@pytest.mark.parametrize(
    ("typed", "choices", "written"),
    [
        ("--panel", {"lr": "0.5"}, "--panel --lr 0.5"),
        ("--lr={x}  --panel --steps 5", {"lr": "0.5", "steps": None}, "--lr 0.5  --panel"),
        ("-n2 --panel --name '{x} y' # why", {"nproc": "1"}, "-n 1 --panel --name '{x} y' # why"),
        (
            "--panel --env A=$HOME t.py --lr 1",
            {"lr": "2"},
            "--panel --env A=$HOME --lr 2.0 t.py --lr 1",
        ),
        (
            "--set a=1 --set b={x + 1} --panel",
            {"params.a": "$b c"},
            "--set 'a=$b c' --set b={x + 1} --panel",
        ),
        ("--lr 1 \\\n  --lr 2 --panel -- -v", {"lr": "3"}, "\\\n  --lr 3.0 --panel -- -v"),
    ],
)
def test_choices_are_written_into_the_line_as_it_was_typed(typed, choices, written):
    line = read_line(words.split(typed, {"x": 1}), MAGICS, launcher_arity)
    assert _typed_line(typed, line).with_choices(choices) == written


def test_the_job_options_reach_a_launch_and_the_notify_url_reaches_no_output(kernel, folder):
    pytest.importorskip("apprise")
    with socket.socket() as unused:  # bound, and not listening
        unused.bind(("127.0.0.1", 0))
        url = f"json://127.0.0.1:{unused.getsockname()[1]}/hush-hush"
        kernel.run(f"url = {url!r}")
        for given, can_write in (("{url}", True), (f" {url}", False)):
            line = f"--devices cpu --hang-timeout 10m --notify {given}"
            run_cell(kernel, line)
            kernel.run(CHOOSE.format({"lr": "0.5"}))
            shown = run_cell(kernel, line)
            assert "--lr 0.5" in shown and "--hang-timeout" in shown and "--notify" in shown
            controls = Page(kernel.value("p._line.controls")).all("button")
            written = [button["data-new"] for button in controls if "data-new" in button]
            assert [f"{line} --lr 0.5" in text for text in written] == [True] * can_write
        sent = kernel.run("p.launch(); p.job.wait(); display(p)").messages
        options = kernel.value("((o := p.job.spec.options).hang_timeout, o.notify)")
        assert options == (600, (url,))
    states = kernel.value("repr(__import__('ipywidgets').Widget.get_manager_state())")
    outputs = [each["content"] for each in sent]
    files = [f.read_bytes() for f in folder.parent.glob("home/**/*") if f.is_file()]
    assert files and "hush-hush" not in f"{states}{outputs}{files}"


def test_requeue_stays_on_the_line_of_a_panel(kernel):
    run_cell(kernel, "--slurm --requeue")
    kernel.run(CHOOSE.format({"lr": "0.5"}))
    assert {"--requeue", "--lr"} <= set(run_cell(kernel, "--slurm --requeue").split())
    assert kernel.value("p._form.options.requeue")
