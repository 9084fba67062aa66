"""However a secret reaches a job, nothing that is saved to be shown or passed on holds it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import nblaunch
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import job_text
from tests.cells import start_cell
from tests.client.test_export import all_bytes
from tests.support import TIMEOUT, write

SECRET = "opensesame"


def show_params():
    raise ValueError(nblaunch.config().params)


def in_a_script(*args):
    write("train.py", "import sys\nraise ValueError(sys.argv)")
    return nblaunch.launch("train.py", args)


LAUNCHES = {
    "sweep key": lambda: nblaunch.sweep(
        show_params, {"api_key": [SECRET]}, params={"api_key": ""}, output_dir="runs"
    )[0],
    "nested": lambda: nblaunch.launch(show_params, params={"db": [{"password": SECRET}]}),
    "json": lambda: in_a_script("--extra", json.dumps({"api_key": SECRET}, separators=",:")),
    "cell": lambda: start_cell(f"api_key = '{SECRET}'\nraise ValueError(api_key)", nproc=1),
    "earlier": lambda: start_cell("raise ValueError(api_key)", f"api_key = '{SECRET}'", nproc=1),
    "argument": lambda: nblaunch.launch(lambda password: int(password), [SECRET]),
}


@pytest.mark.parametrize("way", LAUNCHES)
def test_a_secret_is_in_no_record_listing_view_or_export(way):
    job = LAUNCHES[way]().wait(TIMEOUT)
    assert "ValueError" in job.failure.message
    command = [sys.executable, "-m", "nblaunch"]
    shown = [
        *(path.read_text() for path in job.dir.glob("*.json")),
        *(subprocess.check_output([*command, word], text=True) for word in ("ls", "logs")),
        job_text(JobSnapshot(job)),
        job.output_dir,
    ]
    assert [text for text in shown if SECRET in text] == []
    export = nblaunch.attach(job.id).export("out")
    Path(export, "modules/tests/client/test_secrets.py").unlink(missing_ok=True)  # this file
    assert SECRET.encode() not in all_bytes(export)
