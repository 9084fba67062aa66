"""`nblaunch run`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from nblaunch.client import following
from nblaunch.client.job import Job, carry_out, launch_job
from nblaunch.client.submission import program_submission
from nblaunch.errors import OptionError
from nblaunch.launchers.flags import launcher_arity
from nblaunch.spec.line import read_line
from nblaunch.spec.options import CLI, describe, table_for
from nblaunch.spec.plan import Plan
from nblaunch.store import disk
from nblaunch.store.batch_search import BatchSearch
from nblaunch.system import locks
from nblaunch.system.files import read_record
from nblaunch.system.waiting import wait_until

_SUPERVISOR_TIMEOUT = 10.0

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
    submission = program_submission(line.rest, line.options)
    if line.options.dry_run or line.options.estimate:
        outcome = carry_out(submission)
        print(json.dumps(outcome.to_json()) if line.frontend.json else outcome)
        return 2 if isinstance(outcome, Plan) and outcome.errors else 0
    job = launch_job(submission, submission.spec.options)
    if search := read_record(job.run.batch_search_file, BatchSearch):
        _print(f"{search.summary()}.")
    _print_problems_and_changes(planned := job.plan)
    if not line.frontend.detach:
        _follow(job, quiet=line.frontend.json)
        if job.plan != planned:  # a script's comes with its launcher call
            _print_problems_and_changes(job.plan)
    if line.frontend.json:
        if not line.frontend.detach:  # the size is final once the supervisor has ended
            wait_until(lambda: not locks.is_held(job.run.lock_file), _SUPERVISOR_TIMEOUT)
        print(json.dumps(as_json(job) | disk.usages([job.run])[job.run].to_json()))
    elif line.frontend.detach:
        print(job.id)
    return 0 if line.frontend.detach else report(job)


def as_json(job: Job) -> dict[str, Any]:
    status = job.status()
    return {
        "id": job.id,
        "name": job.name,
        "state": status.state,
        "pruned": job.pruned,
        "sweep": job.manifest.sweep or None,
        "exit_code": status.exit_code,
        "world_size": job.plan.world_size,
        "created": job.manifest.created,
        "dir": str(job.dir),
    }


def report(job: Job) -> int:
    """Print how a job ended, and return its exit code."""
    status = job.status()
    for change in job.changes()[len(job.plan.changes) :]:
        _print(job.mask(f"changed {change}"))
    for note in status.notes:
        _print(job.mask(note))
    if observed := job.observed.describe():
        _print(f"observed {observed}")
    for notice in job.notices:
        _print(f"{notice.kind}: {notice.message}")
    _print(f"{job.name} ({job.id}) {job.shown_state}. {job.failure or status.detail}".rstrip())
    return 1 if status.exit_code is None else status.exit_code


def _print_problems_and_changes(plan: Plan) -> None:
    for text in (*plan.problems, *(f"changed {change}" for change in plan.changes)):
        _print(str(text))


def _follow(job: Job, quiet: bool) -> None:
    _print(f"{job.name} ({job.id}) launched.")
    try:
        if not quiet:
            following.echo(job)
        job.wait()
    except KeyboardInterrupt:
        _print("Interrupted: stopping the job.")
        job.stop()
        raise


def _print(text: str) -> None:
    print(f"nblaunch: {text}", file=sys.stderr)
