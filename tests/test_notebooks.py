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
