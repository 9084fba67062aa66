"""`--estimate` in each front end, with the real estimate, and the bar that it draws."""

import json
import re
import subprocess
import sys

import pytest

import nblaunch
from nblaunch.spec.estimate import Estimate
from nblaunch.views.memory import estimate_card
from tests.client.test_batch_search import READS, SAMPLE
from tests.support import write
from tests.views.pages import Page

GIB = 2**30


def card(**fields):
    parts = {"weights": 10 * GIB, "gradients": 0, "activations": 30 * GIB}
    return Page(estimate_card(Estimate(parts=parts, allowance_bytes=10 * GIB, **fields)))


def widths(page):
    styled = (div for div in page.all("div") if "style" in div)
    return {d["class"][4:]: float(re.search(r"[\d.]+", d["style"])[0]) for d in styled}


def test_the_bar_is_as_long_as_the_devices_memory_and_has_the_allowance_apart():
    page = card(device_memory=100 * GIB, flops_per_step=1.5e14)
    assert widths(page) == {"weights": 10, "activations": 30, "allowance": 10}
    for expected in ("fits 40.0 GiB of tensors", "free 50.0 GiB", "150 TFLOPs", "really happens"):
        assert expected in page.text
    assert "formula" not in page.text


def test_what_is_too_much_is_marked():
    page = card(device_memory=40 * GIB, by_formula=True, notes=("<i>ZeRO</i> is a formula",))
    assert widths(page) == {"weights": 20, "activations": 60, "allowance": 20, "over": 20}
    for expected in ("does not fit", "too much 10.0 GiB", "sharded by formula", "<i>ZeRO</i>"):
        assert expected in page.text


def test_with_no_devices_memory_there_is_no_verdict():
    assert card().text.startswith("estimate 40.0 GiB")
    assert "--device-memory 80GB" in card().text
    assert "74.5 GiB (80GB)" in card(device_memory=80 * 10**9).text


def test_the_magic_shows_the_estimate_and_starts_no_job(kernel):
    line = "%%launch --batch-size 8 --device-memory 5MB --as result"
    shown = kernel.run(f"{line} --estimate{READS}")
    assert not shown.error
    assert re.search(r"peak +8\.\d+ MiB(.|\n)*fits +no(.|\n)*has really run", shown.text)
    assert kernel.value("(result.fits, len(nblaunch.jobs()))") == (False, 0)
    for messages in (shown.messages, kernel.run("result").messages):
        (data,) = (m["content"]["data"] for m in messages if "data" in m["content"])
        assert "does not fit" in data["text/html"]

    assert not kernel.run(f"{line} --wait{READS}").error
    printed = kernel.run("print(nblaunch.views.text.describe(result))").text
    assert re.search(r"estimated peak of tensors 8\.\d+ MiB · measured peak of the whole", printed)


def test_the_command_prints_json_and_starts_no_job():
    words = ["run", "--estimate", "--json", "-n", "64", "--batch-size", "4", write("t.py", READS)]
    done = subprocess.run(
        [sys.executable, "-m", "nblaunch", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["peak_bytes"] == pytest.approx(4 * SAMPLE, rel=0.02)
    assert (found["fits"], found["world_size"]) == (None, 64)
    assert not nblaunch.jobs()


def test_a_dry_run_and_a_sweep_refuse_an_estimate():
    with pytest.raises(nblaunch.OptionError, match="Give one"):
        nblaunch.launch(print, estimate=True, dry_run=True)
    with pytest.raises(nblaunch.OptionError, match="A sweep has no estimate"):
        nblaunch.sweep(print, {"lr": [1]}, estimate=True)
