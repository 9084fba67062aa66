"""What the record of the code adds to a relaunch."""

from __future__ import annotations

import itertools
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import nblaunch
from benchmarks.rows import bound, in_turn
from nblaunch.backends.recording import recording
from nblaunch.store.folder import new_run

MODULE = "import os\n\nimport torch\n\n" + "\ndef forward(x):\n    return torch.relu(x) + 1\n" * 100


def relaunch(folder: Path, repeats: int) -> Iterator[str]:
    """Each relaunch follows an edit, so that no earlier record can be used again."""
    for number in range(2000):
        package = folder / "repo" / f"package{number // 50}"
        package.mkdir(parents=True, exist_ok=True)
        (package / (f"m{number}.py" if number % 50 else "__init__.py")).write_text(MODULE)
    os.chdir(folder / "repo")
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(f"git init -q && git add . && {git} commit -qm Start", shell=True, check=True)
    edits = itertools.count()
    for packages, what in ((2, "100 are the job's"), (40, "all are the job's")):
        Path("train.py").write_text("".join(f"import package{n}\n" for n in range(packages)))
        job = nblaunch.launch("train.py").wait()

        def measure(job: nblaunch.Job = job) -> float:
            Path("package0/m1.py").write_text(f"{MODULE}# {next(edits)}\n")
            (run := new_run()).create()
            time.sleep(1)
            began = time.perf_counter()
            with recording(job.spec, job.plan, run, os.environ, None):
                pass
            return time.perf_counter() - began

        times = in_turn({"ours": measure}, repeats)["ours"]
        yield bound(f"The record of the code, in 2,000 files of which {what}", times, "ms", 20)
