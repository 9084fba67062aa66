"""Reads sbatch's flags, writes batch files, and explains the states of a Slurm job."""

import argparse
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from nblaunch.errors import Failure, OptionError

# A bash line that finds the folder of the original batch file. Slurm runs a copy of the file.
HERE = """here=$(dirname -- "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')")"""

_ONE_TASK = "One task on each node starts the ranks. Leave it out, and give the ranks with -n."
_OWN_LOG = "Output goes to the run folder: see job.logs()."
_RESERVED_FLAGS = {
    "--array -a": "For many jobs use nblaunch.sweep().",
    "--chdir -D": "Use --cwd.",
    "--clusters -M": "Set SLURM_CLUSTERS instead.",
    "--error -e": _OWN_LOG,
    "--export": "The job gets the whole environment. Add to it with --env.",
    "--ntasks-per-gpu": _ONE_TASK,
    "--output -o": _OWN_LOG,
    "--requeue": "Give --requeue outside --sbatch.",
    "--wait -W": "Give --wait outside --sbatch.",
    "--wrap": "Name what to launch after the options.",
}
_READ_FLAGS = (
    *("--nodes -N", "--ntasks -n", "--ntasks-per-node --tasks-per-node", "--nodelist -w"),
    *("--gres", "--gpus -G", "--gpus-per-node", "--gpus-per-task"),
    *("--gpus-per-socket", "--sockets-per-node", "--tres-per-task"),
    *("--cpus-per-task -c", "--cpus-per-gpu", "--signal"),
)
_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?:[:=](.*))?")
_RESUME = "go on from the last checkpoint with job.rerun(resume=True), or launch with --requeue."
_DEFAULT_SIGNAL_TIME = 60  # seconds, for a --signal with no @
_FAILURES = {
    "TIMEOUT": ("time-limit", "reached its time limit", f"Ask for more --time, or {_RESUME}"),
    "DEADLINE": ("time-limit", "could not end by its deadline", "Give a later --deadline."),
    "PREEMPTED": ("preempted", "was preempted", f"Use another partition or QOS, or {_RESUME}"),
    "NODE_FAIL": ("node-failure", "lost a node", f"The program is not at fault: {_RESUME}"),
    "BOOT_FAIL": ("node-failure", "got a node that did not boot", "Submit it again."),
    "OUT_OF_MEMORY": ("host-oom-kill", "ran out of memory", "Ask for more with --mem."),
}
REQUEUED = "REQUEUED"  # by Slurm or by a person, for a cause that is not known
REQUEUED_AFTER = ("PREEMPTED", "TIMEOUT", "NODE_FAIL")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", *_FAILURES)
# What slurmstepd writes in a job's output, which remains after the controller forgets the job.
_STATE_BY_MESSAGE = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "DUE TO JOB REQUEUE": REQUEUED,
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
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_CLIENT_VARIABLES = (*CLUSTER_VARIABLES, "SLURM_JWT")
# srun takes these as its own flags, and would give a step only a part of each node.
_STEP_LIMITS = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_TRES_PER_TASK"),
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"),
    *("SLURM_GRES", "SLURM_STEP_GRES", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_MEM_BIND"),
    *("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE"),
    *("SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"),
    *("SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_OVERCOMMIT", "SLURM_DISTRIBUTION"),
)
_HIDDEN = "NBLAUNCH_HIDDEN_"  # before their names, it takes them past srun


@dataclass(frozen=True, kw_only=True)
class SbatchRequest:
    """The resources that `--sbatch` asks for."""

    words: tuple[str, ...] = ()
    nodes: int | None = None
    gpus_per_node: int | None = None
    gpus: int | None = None  # on all nodes together
    gpus_by_type: tuple[tuple[str, int], ...] = ()  # the same; the type "" is any GPU
    sets_cpus: bool = False
    signal_time: int | None = None  # the seconds before the time limit at which --signal is due


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_request(text: str | None) -> SbatchRequest:
    """Parses the value of `--sbatch`. Flags that the plan does not need are left to sbatch."""
    parser = _Parser(add_help=False)  # like sbatch, it takes the start of a flag for the flag
    for flags in (*_READ_FLAGS, *_RESERVED_FLAGS):
        parser.add_argument(*flags.split(), nargs="?", const="")
    try:
        words = shlex.split((text or "").replace("\\\n", ""))
        given = parser.parse_known_args(words)[0]
    except ValueError as error:
        raise OptionError(f"Cannot read --sbatch: {str(error).lower()}.") from None
    for flags, instead in _RESERVED_FLAGS.items():
        if getattr(given, (flag := flags.split()[0])[2:].replace("-", "_")) is not None:
            raise OptionError(f"--sbatch cannot take {flag}. {instead}")
    for before, word in itertools.pairwise(["=", *words]):
        if not word.startswith("-") and ("=" in before or not before.startswith("-")):
            raise OptionError(
                f"--sbatch takes only flags, and sbatch would run {word} as a script."
            )
    nodes = _parse_nodes(given.nodes) or _count_nodelist(given.nodelist)
    if given.ntasks_per_node not in (None, "1") or given.ntasks not in (None, str(nodes or 1)):
        raise OptionError(f"--sbatch asks for several tasks on a node. {_ONE_TASK}")
    sockets = int(given.sockets_per_node) if (given.sockets_per_node or "").isdecimal() else 0
    per_node = (
        _count_gpus(given.gpus_per_node).total()
        or _count_gpus(given.gpus_per_task).total()
        or _count_gres_gpus(given.gres)
        or _count_gres_gpus(given.tres_per_task)
        or _count_gpus(given.gpus_per_socket).total() * sockets
    )
    gpus = _count_gpus(given.gpus)
    cpus = given.cpus_per_task or re.search(r"(^|,)cpu[:=]", given.tres_per_task or "")
    return SbatchRequest(
        words=tuple(words),
        nodes=nodes,
        gpus_per_node=per_node or None,
        gpus=gpus.total() or None,
        gpus_by_type=tuple(gpus.items()),
        sets_cpus=bool(cpus or given.cpus_per_gpu or "--exclusive" in words),
        signal_time=_parse_signal_time(given.signal),
    )


def _parse_signal_time(text: str | None) -> int | None:
    """sbatch refuses a value that is malformed."""
    seconds = (text or "").partition("@")[2]
    return int(seconds) if seconds.isdecimal() else _DEFAULT_SIGNAL_TIME if text else None


def parse_duration(text: str) -> float:
    """Reads squeue's `1-02:03:04` or `03:04`. A job past its limit has INVALID time left."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return 0 if text == "INVALID" else math.inf
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _parse_nodes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d*)(?:-\1)?", text)):
        raise OptionError(f"--nodes in --sbatch takes one number, not {text}: it sets the batch.")
    return int(match[1])


def _count_nodelist(nodelist: str | None) -> int | None:
    """Counts the nodes in a list such as `a,gpu[01-04,09]`. Returns None for the path of a file."""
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


def _count_gpus(text: str | None) -> Counter[str]:
    """Counts the GPUs of each type in `4`, `a100:4` or `a100=4,v100`."""
    counts: Counter[str] = Counter()
    for item in text.split(",") if text else ():
        match = re.fullmatch(r"(?:(.*)[:=])?(\d+)", item)
        counts[(match[1] or "") if match else item] += int(match[2]) if match else 1
    return +counts


def _count_gres_gpus(text: str | None) -> int:
    """Counts the GPUs in `gpu:a100:4,nvme:1` or `cpu=8,gres/gpu=4`."""
    matches = filter(None, map(_GPU_GRES.fullmatch, (text or "").split(",")))
    return sum(_count_gpus(match[1] or "1").total() for match in matches)


def flags(
    request: SbatchRequest, name: str, nnodes: int, nproc: int | None, requeue: bool = False
) -> list[str]:
    """Returns all of a job's flags for sbatch. The user's flags come last, and so win."""
    ours = [f"--job-name={name}", f"--nodes={nnodes}", "--ntasks-per-node=1"]
    ours.append("--requeue" if requeue else "--no-requeue")
    if nproc and not request.sets_cpus:  # or Slurm would give all the ranks one core
        ours.append(f"--cpus-per-task={nproc}")
    if request.gpus and not request.gpus_per_node:  # or it might spread them unevenly
        ours.append(f"--gpus-per-node={_gpus_on_each(request, nnodes)}")
    return [*ours, *request.words]


def _gpus_on_each(request: SbatchRequest, nnodes: int) -> str:
    """With their types, since Slurm refuses a job that asks for GPUs both with and without one."""
    for kind, number in request.gpus_by_type:
        if number % nnodes:
            raise OptionError(
                f"--gpus {kind}:{number} does not divide among {nnodes} nodes. Use --gpus-per-node."
            )
    return ",".join(f"{kind}:{n // nnodes}".lstrip(":") for kind, n in request.gpus_by_type)


def srun_script(nnodes: int, command: Sequence[str], more_flags: Sequence[str] = ()) -> str:
    """Returns bash lines that run `command` once on each node, with all its resources."""
    tasks = [f"--nodes={nnodes}", f"--ntasks={nnodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
    step = ["--whole", "--overlap", "--kill-on-bad-exit=1", "--export=ALL", *more_flags]
    return (
        f"for name in {' '.join(_STEP_LIMITS)}; do\n"
        f'    if [[ ${{!name-}} ]]; then export "{_HIDDEN}$name=${{!name}}"; fi\n'
        '    unset "$name"\n'
        "done\n"
        f"exec {shlex.join(['srun', *tasks, *step, *command])}"
    )


def restore_hidden(environ: MutableMapping[str, str]) -> None:
    """Gives a task the variables that were hidden from srun, since programs read them too."""
    for name in _STEP_LIMITS:
        if value := environ.pop(_HIDDEN + name, ""):
            environ.setdefault(name, value)


def allocated_gpus(details: str) -> list[int]:
    """Returns the GPUs of each set of like nodes in the output of `scontrol -d show job`."""
    lists = re.findall(r"^ +Nodes=\S+ CPU_IDs=.* GRES=(\S*)", details, re.MULTILINE)
    return [_count_gres_gpus(re.sub(r"\([^)]*\)", "", gres)) for gres in lists]


def gres_flag(details: str, gpus: int) -> str:
    """Asks for this many GPUs, and the job's other GRES, which a step then no longer inherits."""
    per_node = "".join(re.findall(r"^ +TresPerNode=(\S+)", details, re.MULTILINE)).split(",")
    others = [item for item in per_node if item and not _GPU_GRES.fullmatch(item)]
    return "--gres=" + ",".join([f"gpu:{gpus}", *(re.sub("^gres[:/]", "", o) for o in others)])


def batch_file(words: Sequence[str], body: str) -> str:
    """Returns a script for sbatch, with these flags as its #SBATCH lines."""
    lines = "".join(
        f"\n#SBATCH {_quote(word)}" if word.startswith("-") else f" {_quote(word)}"
        for word in words
    )
    return f"#!/bin/bash{lines}\n\n{body}\n"


def _quote(word: str) -> str:
    """Quotes a word by sbatch's own rules, which have no way to write a line break."""
    word = " ".join(word.splitlines())
    plain = re.fullmatch(r"[\w@%+=:,./-]+", word)
    return word if plain else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def literal(path: str) -> str:
    """Escapes a path for --output, in which `%` begins a pattern."""
    return path.replace("%", "%%")


def outside_allocation(environ: Mapping[str, str]) -> dict[str, str]:
    """Removes the variables from which a new job would inherit the size of the caller's job."""
    sizes = ("SLURM_", "SRUN_CPUS_PER_TASK")
    return {k: v for k, v in environ.items() if k in _CLIENT_VARIABLES or not k.startswith(sizes)}


def waiting(job: str, reason: str) -> str:
    """Returns the message for a job that is pending for this reason."""
    if reason in ("", "None"):
        return f"Waiting in Slurm's queue as job {job}."
    meaning = f": {_REASONS[reason]}" if reason in _REASONS else ""
    return f"Waiting in Slurm's queue as job {job} ({reason}){meaning}."


def describe_end(state: str) -> str:
    """What has happened to a job that is requeued, to follow its name in a sentence."""
    return _FAILURES[state][1] if state in _FAILURES else "was requeued by Slurm"


def failure(job: str, state: str) -> Failure | None:
    """Returns the failure for a state that Slurm caused, and None for any other state."""
    if state not in _FAILURES:
        return None
    kind, what, advice = _FAILURES[state]
    return Failure(kind, f"Slurm job {job} {what} ({state}).", advice)


def state_in_output(text: str, subject: Literal["JOB", "STEP"]) -> str | None:
    """Returns the final state that slurmstepd reported in the output of a job or a step."""
    line = "".join(re.findall(rf"\*\*\* {subject} \S+ ON .*", text))
    return next((state for words, state in _STATE_BY_MESSAGE.items() if words in line), None)
