"""The file calls of a supervisor whose job runs and writes nothing."""

from __future__ import annotations

import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import nblaunch
from benchmarks.rows import bound

SETTLE, WINDOW = 3, 16  # seconds
SILENT = """
import time
import nblaunch

nblaunch.log(loss=1.0)
print("ready")
time.sleep(3600)
"""


def file_calls(folder: Path, repeats: int) -> Iterator[str]:
    """Every system call that takes a path, /proc included, and every read of a folder."""
    if not shutil.which("strace"):
        raise SystemExit("The group `idle` needs strace.")
    (folder / "silent.py").write_text(SILENT)
    (folder / "silent.sh").write_text("torchrun --standalone --nproc-per-node 2 silent.py\n")
    for what, target, ranks in (
        ("2 ranks", "silent.py", 2),
        ("8 ranks", "silent.py", 8),
        ("a bash script with 2 ranks", "silent.sh", 2),
    ):
        job = nblaunch.launch(target, nproc=ranks, devices="cpu", hang_timeout="1h")
        try:
            while job.logs().count("ready") < ranks and not job.ended:
                time.sleep(0.2)
            time.sleep(SETTLE)
            assert job.state == "running", job.failure
            pid = job.status().supervisor[0]
            rates = [_count(pid, folder / "calls") / WINDOW for _ in range(repeats)]
        finally:
            job.stop()
        yield bound(f"File calls of an idle job's supervisor: {what}", rates, "a second", 20)


def _count(pid: int, report: Path) -> int:
    strace = ["strace", "-qfc", "-U", "calls", "-e", "trace=%file,getdents64", "-o", report]
    with subprocess.Popen([*strace, "-p", str(pid)]) as tracer:
        time.sleep(WINDOW)
        if tracer.poll() is not None:
            raise SystemExit("strace could not attach to the supervisor.")
        tracer.terminate()
    return int(report.read_text().splitlines()[-1].split()[0])
