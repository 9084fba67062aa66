"""`nblaunch run`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from nblaunch.client import following
from nblaunch.client.job import Job
from nblaunch.client.launching import program_draft
from nblaunch.engines.flags import launcher_arity
from nblaunch.errors import OptionError
from nblaunch.spec.line import read_line
from nblaunch.spec.options import CLI, describe, table_for
from nblaunch.spec.plan import Plan

USAGE = """usage: nblaunch run [options] TARGET [args]

TARGET is train.py, -m module, run.sh, or a torchrun, accelerate or deepspeed command.
It follows the logs and exits with the job's code. Ctrl-C stops the job.
"""


def run(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(f"{USAGE}\n{describe(table_for(CLI))}")
        return 0 if words else 2
    line = read_line(words, CLI, launcher_arity)
    if line.options.panel:
        raise OptionError("--panel needs a notebook. Here, --dry-run shows the plan.")
    draft = program_draft(line.rest, line.options)
    if line.options.dry_run:
        plan = draft.plan(draft.spec.options)
        print(json.dumps(plan.to_json()) if line.door.json else plan)
        return 2 if plan.errors else 0
    job = draft.launch(draft.spec.options)
    _remark_on(planned := job.plan)
    if not line.door.detach:
        _follow(job, quiet=line.door.json)
        if job.plan != planned:  # a script's comes with its launcher call
            _remark_on(job.plan)
    if line.door.json or line.door.detach:
        print(json.dumps(as_json(job)) if line.door.json else job.id)
    return 0 if line.door.detach else report(job)


def as_json(job: Job) -> dict[str, Any]:
    status = job.status()
    return {
        "id": job.id,
        "name": job.name,
        "state": status.state,
        "exit_code": status.exit_code,
        "world_size": job.plan.world_size,
        "created": job.manifest.created,
        "dir": str(job.dir),
    }


def report(job: Job) -> int:
    """Say how a job ended, and give its exit code."""
    status = job.status()
    for note in status.notes:
        _say(job.mask(note))
    _say(f"{job.name} ({job.id}) {status.state}. {job.failure or status.detail}".rstrip())
    return 1 if status.exit_code is None else status.exit_code


def _remark_on(plan: Plan) -> None:
    for remark in (*plan.problems, *(f"changed {change}" for change in plan.changes)):
        _say(str(remark))


def _follow(job: Job, quiet: bool) -> None:
    _say(f"{job.name} ({job.id}) launched.")
    try:
        if not quiet:
            following.echo(job)
        job.wait()
    except KeyboardInterrupt:
        _say("Interrupted: stopping the job.")
        job.stop()
        raise


def _say(text: str) -> None:
    print(f"nblaunch: {text}", file=sys.stderr)
