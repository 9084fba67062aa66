"""Views in a real kernel, under nbconvert, and in terminal IPython."""

import json
import subprocess
import sys
import time

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from nblaunch.views.ticker import MOST_MESSAGES
from tests.support import PATIENCE, until, write
from tests.views.generated import falling

OUTPUTS = ("stream", "display_data", "execute_result", "error")
TRAIN = """\
import nblaunch
for step in range(20):
    nblaunch.log(step=step, loss=1 / (step + 1))
print("last", "words")
"""


def carrying(kernel, text, *kinds):
    messages = (m for m in kernel.drain() if m["msg_type"] in kinds)
    return [m for m in messages if text in json.dumps(m["content"])]


def test_loading_the_extension_imports_no_widget(kernel):
    kernel.run("import sys")
    assert not kernel.value("{'ipywidgets', 'anywidget'} & set(sys.modules) or None")


def test_a_view_is_one_comm_and_its_text_stays_in_its_own_cell(kernel, generate):
    runs = {name: generate(name) for name in ("first", "second")}
    comms = {}
    for name in runs:
        messages = kernel.run(f"nblaunch.attach({name!r})").messages
        (comms[name],) = (m["content"]["comm_id"] for m in messages if m["msg_type"] == "comm_open")
    for number in range(10):
        for name, run in runs.items():
            run.print(0, f"{name}-marker {number}")
        assert kernel.run("import time; time.sleep(0.05); print('mine')").text.endswith("mine\n")
    for name, run in runs.items():
        run.end()
        until(lambda name=name: carrying(kernel, f"{name}-marker 9", "update_display_data"))
        updates = carrying(kernel, f"{name}-marker", "comm_msg")
        assert {m["content"]["comm_id"] for m in updates} == {comms[name]}
    assert not carrying(kernel, "-marker", *OUTPUTS)
    kernel.run("import threading")
    until(lambda: "nblaunch-views" not in kernel.value("[t.name for t in threading.enumerate()]"))


def test_floods_in_several_views_make_few_and_small_messages(kernel, generate):
    runs = [generate(f"job{n}") for n in range(4)]
    for run in runs:
        kernel.run(f"nblaunch.attach({run.id!r})")
    began, before = time.monotonic(), len(kernel.drain())
    for batch in range(100):
        for run in runs:
            run.print(batch % 2, "\n".join(f"line {batch} {n}" for n in range(2000)))
            run.summary(falling(steps=1000, seed=batch))
        time.sleep(0.02)
    for run in runs:
        run.print(0, f"{run.id} is done")
    until(lambda: all(carrying(kernel, f"{run.id} is done", "comm_msg") for run in runs))
    messages = kernel.drain()[before:]
    assert len(messages) <= (time.monotonic() - began) * MOST_MESSAGES + 3
    assert max(len(json.dumps(m["content"])) for m in messages) < 100_000


@pytest.fixture(scope="module")
def executed(module_folder):
    cells = [
        "%load_ext nblaunch\nimport nblaunch",
        f"%%launch --wait --name waited --devices cpu\n{TRAIN}",
        f"%%launch --as job --name background --devices cpu\n{TRAIN}",
        "job.wait();",
        "nblaunch.jobs()",
        "nblaunch.compare('waited', 'background')",
        "%%launch --panel --lr 0.5 --devices cpu\npass",
        "%%launch --dry-run -n 2 --tp 4\npass",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    return NotebookClient(notebook, timeout=PATIENCE).execute(cwd=module_folder)


def test_papermill_keeps_the_end_of_a_job():
    cells = ["%load_ext nblaunch", f"%%launch --wait --devices cpu\n{TRAIN}"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, "in.ipynb")
    command = [sys.executable, "-m", "papermill", "-k", "python3", "-l", "python"]
    subprocess.run([*command, "in.ipynb", "out.ipynb"], check=True)
    text = nbformat.read("out.ipynb", as_version=4).cells[1].outputs[-1].data["text/plain"]
    assert "succeeded" in text
    assert "last words" in text


@pytest.mark.parametrize("cell", [1, 2])
def test_an_executed_notebook_has_the_end_of_each_job(executed, cell):
    data = executed.cells[cell].outputs[-1].data
    assert "data:image/svg+xml" in data["text/html"]
    for form in data.values():
        assert "succeeded" in form
        assert "last words" in form


@pytest.mark.parametrize(
    ("cell", "text"), [(4, "background"), (5, "best"), (6, "--lr 0.5"), (7, "tp 4 cannot run")]
)
def test_an_executed_notebook_has_every_other_view(executed, cell, text):
    data = executed.cells[cell].outputs[-1].data
    assert text in data["text/html"]
    assert text in data["text/plain"]


def test_an_executed_notebook_converts_to_html(executed):
    page, _ = HTMLExporter().from_notebook_node(executed)
    assert page.count('alt="Chart of loss"') >= 3


def test_terminal_ipython_gets_plain_text():
    write("train.py", TRAIN)
    lines = [
        "%load_ext nblaunch",
        "%launch --wait --devices cpu --as job train.py",
        "display(job)",
        "%launch --panel --devices cpu --lr 0.5 train.py",
    ]
    command = [sys.executable, "-m", "IPython", "--no-banner", "-c", "\n".join(lines)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert text.index("[rank 0] last words") < text.index("train: succeeded")
    assert "loss 0.05" in text
    assert "[0] last words" in text
    assert "--lr 0.5 train.py" in text
