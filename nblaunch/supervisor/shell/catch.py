"""Runs as a script's Python starts: if that is a launcher, the process becomes a call instead."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from nblaunch.engines.launchers import is_launcher_call, recognise
from nblaunch.spec import variables


def catch() -> None:
    arguments = sys.orig_argv[1:]
    debugged = arguments[:2] == ["-m", "debugpy"] and "-m" in arguments[2:]
    debugger = arguments[: arguments.index("-m", 2)] if debugged else []
    words = ["python", *arguments[len(debugger) :]]
    call = recognise(words)
    if call is None or not is_launcher_call(words):
        return
    launcher = call.launcher
    if launcher.programs and not any(word.endswith(launcher.module) for word in call.head):
        words = [launcher.programs[0], *launcher.subcommand, *call.rest]
    stage = Path(os.environ[variables.STAGE])
    try:
        (stage / "called").touch()  # at once: the script's next line may be waiting to know
        start = json.loads((stage / "call").read_bytes())
    except OSError:
        print(
            "nblaunch: this launcher runs out of the job's reach, as under srun, so it cannot be "
            "checked or changed. Launch the script with --slurm or --hosts.",
            file=sys.stderr,
            flush=True,
        )
        if variables.HOLD in os.environ:
            os._exit(1)
        return
    known = {"words": words, "python": sys.executable, "debugger": debugger}
    os.execv(start[0], [*start, json.dumps(known)])
