"""What a job could not write is a `data-lost` notice, though the job succeeds."""

import json
import shutil
import subprocess
import sys

import pytest

import nblaunch
from tests.support import write

WRITES = {
    "metric points": "nblaunch.log(loss=1)",
    "lines of the logs": "logging.error('a line')",
    "displayed outputs": "nblaunch.log(sample='some text')",
    "reports of the ranks": "nblaunch.config().lr",
}
HOOKED = "torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1).step()"


@pytest.mark.parametrize(("lost", "statement"), [*WRITES.items(), ("metric points", HOOKED)])
def test_a_write_that_fails_for_a_moment_is_named(lost, statement):
    program = f"""
        import logging, resource, nblaunch, torch
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3, limit[1]))
        {statement}
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        """
    job = nblaunch.launch(write("train.py", program)).check()
    (message,) = (notice.message for notice in job.notices if notice.kind == "data-lost")
    assert lost in message
    assert "File too large. Raise the limit" in message


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("for step in range(3000): nblaunch.log(loss=step)\nos.remove(rest)", "metric points"),
        ("os.system('seq 100000')", "disk was full"),
    ],
    ids=["for a while", "in a subprocess"],
)
def test_a_disk_that_fills_is_a_notice(statement, said):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    fill = "rest = 'small/rest'; os.system(f'cat /dev/zero > {rest} 2> /dev/null')"
    write("fills.py", f"import os, nblaunch\n{fill}\n{statement}")
    launch = """
        import json, nblaunch
        job = nblaunch.launch("fills.py").wait()
        print(json.dumps([job.state, *([each.kind, each.message] for each in job.notices)]))
        """
    script = f"""
        mkdir small && mount -t tmpfs -o size=1m none small
        NBLAUNCH_HOME=$PWD/small NBLAUNCH_WARM_IDLE=2 {sys.executable} {write("start.py", launch)}
        """
    done = subprocess.run([*private, "bash", "-c", script], stdout=subprocess.PIPE, check=True)
    state, (kind, message) = json.loads(done.stdout)
    assert (state, kind) == ("succeeded", "data-lost")
    assert said in message
    assert "No space left on device. Make room there" in message
