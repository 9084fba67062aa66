"""Slurm in words: what sbatch's flags ask for, the batch file, and what a job's state means."""

from __future__ import annotations

import argparse
import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from nblaunch.errors import Failure, OptionError

# A line that finds the folder of the batch file, of which Slurm runs a copy.
HERE = """here=$(dirname -- "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')")"""

_ONE_TASK = "One task on each node starts the ranks. Leave it out, and give the ranks with -n."
_OWN_LOG = "Output goes to the run folder: see job.logs()."
_RESERVED = {
    "--array -a": "For many jobs use nblaunch.sweep().",
    "--chdir -D": "Use --cwd.",
    "--clusters -M": "Set SLURM_CLUSTERS instead.",
    "--error -e": _OWN_LOG,
    "--export": "The job gets the whole environment. Add to it with --env.",
    "--ntasks-per-gpu": _ONE_TASK,
    "--output -o": _OWN_LOG,
    "--requeue": "To go on after a preemption, use job.rerun(resume=True).",
    "--wait -W": "Give --wait outside --sbatch.",
    "--wrap": "Name what to launch after the options.",
}
_READ = (
    *("--nodes -N", "--ntasks -n", "--ntasks-per-node --tasks-per-node", "--nodelist -w"),
    *("--gres", "--gpus -G", "--gpus-per-node", "--gpus-per-task"),
    *("--cpus-per-task -c", "--cpus-per-gpu"),
)
_RESUME = "go on from the last checkpoint with job.rerun(resume=True)."
_FAILURES = {
    "TIMEOUT": ("time-limit", "reached its time limit", f"Ask for more --time, or {_RESUME}"),
    "DEADLINE": ("time-limit", "could not end by its deadline", "Give a later --deadline."),
    "PREEMPTED": ("preempted", "was preempted", f"Use another partition or QOS, or {_RESUME}"),
    "NODE_FAIL": ("node-failure", "lost a node", f"The program is not at fault: {_RESUME}"),
    "BOOT_FAIL": ("node-failure", "got a node that did not boot", "Submit it again."),
    "OUT_OF_MEMORY": ("host-oom-kill", "ran out of memory", "Ask for more with --mem."),
}
ENDED = ("COMPLETED", "FAILED", "CANCELLED", *_FAILURES)
# What slurmstepd writes in a job's output, which outlives the controller's memory of the job.
_LAST_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "CANCELLED AT": "CANCELLED",
}
_REASONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs are ahead of it",
    "JobHeldUser": "it is held until `scontrol release`",
    "Dependency": "a job that it depends on has not ended",
    "BeginTime": "its --begin time has not come",
    "PartitionTimeLimit": "--time is more than the partition allows, so it may never start",
    "PartitionNodeLimit": "the partition does not give that many nodes, so it may never start",
}
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `--sbatch` asks for."""

    words: tuple[str, ...] = ()
    nodes: int | None = None
    gpus_per_node: int | None = None
    gpus: int | None = None  # on all nodes together
    sets_cpus: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"Cannot read --sbatch: {message}.")


def read_request(text: str | None) -> Request:
    """Flags that we need not know are left for sbatch to judge."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    try:
        words = shlex.split((text or "").replace("\\\n", ""))
    except ValueError as error:
        parser.error(str(error).lower())
    for flags in (*_READ, *_RESERVED):
        parser.add_argument(*flags.split(), nargs="?", const="")
    given = parser.parse_known_args(words)[0]
    for flags, instead in _RESERVED.items():
        if getattr(given, (flag := flags.split()[0])[2:].replace("-", "_")) is not None:
            raise OptionError(f"--sbatch cannot take {flag}. {instead}")
    for before, word in itertools.pairwise(["=", *words]):
        if not word.startswith("-") and ("=" in before or not before.startswith("-")):
            raise OptionError(
                f"--sbatch takes only flags, and sbatch would run {word} as a script."
            )
    nodes = _number("--nodes", given.nodes) or _listed(given.nodelist)
    if given.ntasks_per_node not in (None, "1") or given.ntasks not in (None, str(nodes or 1)):
        raise OptionError(f"--sbatch asks for several tasks on a node. {_ONE_TASK}")
    gres = [item for item in (given.gres or "").split(",") if re.match(r"(gres[:/])?gpu\b", item)]
    return Request(
        words=tuple(words),
        nodes=nodes,
        gpus_per_node=_gpus(given.gpus_per_node or given.gpus_per_task or ",".join(gres)),
        gpus=_gpus(given.gpus),
        sets_cpus=bool(given.cpus_per_task or given.cpus_per_gpu or "--exclusive" in words),
    )


def _number(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d*)(?:-\1)?", text)):
        raise OptionError(f"{flag} in --sbatch takes one number, not {text}: it sets the batch.")
    return int(match[1])


def _listed(nodelist: str | None) -> int | None:
    """How many nodes a list such as `a,gpu[01-04,09]` names. None for the path of a file."""
    if not nodelist or "/" in nodelist:
        return None
    total = 0
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist):
        size = 1
        for ranges in re.findall(r"\[([^\]]*)\]", name):
            spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
            size *= sum(int(last or first) - int(first) + 1 for first, last in spans)
        total += size
    return total


def _gpus(text: str | None) -> int | None:
    """The count in `4`, `a100:4` or `gpu:a100:4,gpu:v100`."""
    counts = [item.rpartition(":")[2] for item in text.split(",")] if text else []
    return sum(int(count) if count.isdecimal() else 1 for count in counts) or None


def flags(request: Request, name: str, nnodes: int, nproc: int | None) -> list[str]:
    """All of a job's flags for sbatch. The user's come last, and so win."""
    ours = [f"--job-name={name}", f"--nodes={nnodes}", "--ntasks-per-node=1", "--no-requeue"]
    if nproc and not request.sets_cpus:  # or Slurm would give all the ranks one core
        ours.append(f"--cpus-per-task={nproc}")
    if request.gpus and not request.gpus_per_node:  # or it might spread them unevenly
        ours.append(f"--gpus-per-node={request.gpus // nnodes}")
    return [*ours, *request.words]


def srun(nnodes: int, command: Sequence[str]) -> list[str]:
    """Runs a command once on each node, with all that the job has there."""
    place = [f"--nodes={nnodes}", f"--ntasks={nnodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
    return [
        "srun",
        *place,
        "--whole",
        "--overlap",
        "--kill-on-bad-exit=1",
        "--export=ALL",
        *command,
    ]


def batch_file(words: Sequence[str], body: str) -> str:
    """A script for sbatch, with these flags as its directives."""
    lines = "".join(
        f"\n#SBATCH {_quoted(word)}" if word.startswith("-") else f" {_quoted(word)}"
        for word in words
    )
    return f"#!/bin/bash{lines}\n\n{body}\n"


def _quoted(word: str) -> str:
    """sbatch has rules of its own, and no way to write a line break."""
    word = " ".join(word.splitlines())
    plain = re.fullmatch(r"[\w@%+=:,./-]+", word)
    return word if plain else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def literal(path: str) -> str:
    """A path for --output, in which `%` begins a pattern."""
    return path.replace("%", "%%")


def allocation(environ: Mapping[str, str]) -> str | None:
    """The Slurm job that the caller runs in."""
    return environ.get("SLURM_JOB_ID") or None


def outside_allocation(environ: Mapping[str, str]) -> dict[str, str]:
    """A new job would take the sizes of the caller's own from these variables."""
    sizes = ("SLURM_", "SRUN_CPUS_PER_TASK")
    return {k: v for k, v in environ.items() if k in _SETTINGS or not k.startswith(sizes)}


def waiting(job: str, reason: str) -> str:
    if reason in ("", "None"):
        return f"Waiting in Slurm's queue as job {job}."
    meaning = f": {_REASONS[reason]}" if reason in _REASONS else ""
    return f"Waiting in Slurm's queue as job {job} ({reason}){meaning}."


def failure(job: str, state: str) -> Failure | None:
    """For the endings that are Slurm's doing, and not the program's or a person's."""
    if state not in _FAILURES:
        return None
    kind, what, advice = _FAILURES[state]
    return Failure(kind=kind, message=f"Slurm job {job} {what} ({state}).", advice=advice)


def state_in_output(text: str, subject: Literal["JOB", "STEP"]) -> str | None:
    line = "".join(re.findall(rf"\*\*\* {subject} \S+ ON .*", text))
    return next((state for words, state in _LAST_WORDS.items() if words in line), None)
