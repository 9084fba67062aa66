"""Every notebook of the tour passes under Run All."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nblaunch

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda n: n.stem)
def test_a_notebook_runs_and_leaves_no_job_running(notebook, folder):
    command = [sys.executable, ROOT / "scripts/run_notebook.py", shutil.copy(notebook, folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [job for job in nblaunch.jobs(all=True) if not job.ended] == []
    if notebook.stem == "quickstart":
        assert float(re.search(r"held-out digits: ([\d.]+)%", done.stdout)[1]) > 95
    if notebook.stem == "06-sweep":
        found = re.findall(r"^\w+: (\d+) steps in .* eval_loss ([\d.]+)\.$", done.stdout, re.M)
        (grid_steps, grid_loss), (steps, loss) = ((int(n), float(x)) for n, x in found)
        assert steps < grid_steps / 2
        assert loss < 1.15 * grid_loss < 0.45


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_colab_notebook_learns_in_fp16_with_a_scaled_loss(ranks, folder):
    """The planner refuses fp16 on CPUs, but autocast and the scaler do work there."""
    text = (ROOT / "notebooks/09-colab-and-kaggle.ipynb").read_text()
    path = folder / "fp16.ipynb"
    path.write_text(
        text.replace("-n {ranks}", f"-n {ranks}").replace("precision == ", "precision != ")
    )
    subprocess.run([sys.executable, ROOT / "scripts/run_notebook.py", path], check=True)
    job = nblaunch.attach("t4")
    assert job.plan.world_size == ranks
    assert job.metrics()["loss_scale"].min() > 1000
    assert job.metrics()["loss"].max() < 3
