"""For the tests of warm starts: jobs that must start warm, other Pythons, and the forkservers."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nblaunch
from nblaunch.backends.warm import pool
from tests.support import until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="jobs start warm on Linux only")


def warm(*args, **options):
    """A forkserver that another test has outdated costs one cold start."""
    for _ in range(2):
        job = nblaunch.launch(*args, **options)
        if until(lambda job=job: job.status().start) == "warm":
            return job
        job.stop()
    pytest.fail(job.status().cold_because)


def other_environment(folder, *also):
    """A virtual environment that borrows our packages, but not an editable nblaunch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "other"], check=True)
    site = next(folder.glob("other/lib/*/site-packages"))
    borrowed = [Path(psutil.__file__).parents[1], *also]
    (site / "borrowed.pth").write_text("\n".join(map(str, borrowed)))
    return site


def forkserver():
    """The one process that listens on the socket that this test has used last."""
    path = str(pool.sockets(pool.folder(os.environ), sys.executable)[0])
    (found,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [""])[-1] == path
        and any(s.laddr.endswith(os.path.basename(path)) for s in process.net_connections("unix"))
    ]
    return found
