"""`python -m benchmarks [GROUP ...]` measures, and prints the table of docs/performance.md."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from benchmarks import idling, memory, overhead, recording, startup, sweeping, viewing
from benchmarks.rows import HEADER

GROUPS = {
    "first-step": startup.first_step,
    "trainer": startup.trainer,
    "script": startup.bash_script,
    "accelerate": startup.accelerate_launch,
    "restart": startup.restart,
    "spares": startup.warm_memory,
    "load": startup.load_extension,
    "tensor": startup.large_tensor,
    "record": recording.relaunch,
    "step": overhead.step_time,
    "hooks": overhead.hooks,
    "log": overhead.log_call,
    "latency": viewing.latency,
    "attach": viewing.attach,
    "flood": viewing.flood,
    "search": viewing.search,
    "ranks": viewing.many_ranks,
    "idle": idling.file_calls,
    "sweep": sweeping.waiting_points,
    "estimate": memory.accuracy,
    "estimate-7b": memory.large_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(HEADER)
    for name in args.groups or GROUPS:
        # A TMPDIR of its own gives each group a new forkserver, which ends with the folder.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ.update(NBLAUNCH_HOME=f"{folder}/home", TMPDIR=folder)
            with contextlib.ExitStack() as stack:
                stack.callback(os.chdir, Path.cwd())
                os.chdir(folder)
                for row in GROUPS[name](Path(folder), args.repeats):
                    print(row, flush=True)


main()
