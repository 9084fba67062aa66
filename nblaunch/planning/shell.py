"""The two plans of a bash script: how to start it, and what to make of each launcher call."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from nblaunch.errors import LaunchError
from nblaunch.planning import machine
from nblaunch.planning.cluster import nodes_of
from nblaunch.planning.planner import make_plan, working_folder
from nblaunch.spec.options import JOB, OPTIONS, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.secrets import secrets_in, secrets_in_words
from nblaunch.spec.spec import Spec, Target
from nblaunch.store.folder import RunFolder

# What is dealt with by the time that the script starts. Its own lines may overrule these.
_SPENT = ("env", "cwd", "python", "hosts", "slurm", "sbatch")
_JOB_OPTIONS_FOR_A_CALL = ("output_dir", "resume", "max_restarts", "debug_rank")
_CUT_SHORT = (
    "The launcher call ends with a lone space. If that follows a backslash in the script, remove "
    "it: bash takes the next line for another command."
)
_SHEBANG_FLAGS = re.compile(rb"(?:\xef\xbb\xbf)?#!.*sh[ \t]+(-[aeuxlE]+)\s*$")


@dataclass(frozen=True, kw_only=True)
class Caught:
    """A launcher call, as a script made it."""

    words: list[str]
    python: str
    debugger: list[str]  # `-m debugpy` and its flags, if the launcher runs under that
    cwd: str
    environ: dict[str, str]
    problems: tuple[Problem, ...] = ()  # with the script's lines before it

    def secrets(self) -> set[str]:
        in_words = (value for _, _, value in secrets_in_words(self.words))
        return {*in_words, *secrets_in(self.environ).values()}


def script_plan(spec: Spec, environ: Mapping[str, str]) -> Plan:
    """All that is known without running the script."""
    target, cwd = spec.target, working_folder(spec)
    try:
        head = _head(target, cwd)
        problems = list(_problems(spec, head, {**environ, **spec.options.env}))
    except OSError as cause:
        message = f"Cannot read the script {cause.filename}: {cause.strerror}. Check the name."
        remote = spec.options.hosts and isinstance(cause, FileNotFoundError)
        head, problems = b"", [] if remote else [error(message)]
    flags = _SHEBANG_FLAGS.match(head.partition(b"\n")[0])
    return Plan(
        engine="bash",
        command=["bash", *([flags[1].decode()] if flags else []), target.entry, *target.args],
        entry=target.entry,
        cwd=cwd,
        env=dict(spec.options.env),
        nnodes=nodes_of(spec, environ),
        problems=tuple(problems),
    )


def call_plan(spec: Spec, caught: Caught, run: RunFolder, applied: Collection[str] = ()) -> Plan:
    """`applied` are the options that an earlier call of the script has carried."""
    plan = _plan(spec, caught, run)
    # An evaluation after the training has no learning rate, and that is no reason to refuse it.
    spare = {p.option for p in plan.errors if p.option in applied and p.option not in plan.carried}
    if not spare:
        return plan
    plan = _plan(spec.updated(**dict.fromkeys(map(str, spare))), caught, run)
    flags = ", ".join(option.flag for name, option in OPTIONS.items() if name in spare)
    note = warning(f"{flags} went to an earlier launcher call. {plan.entry} has no flag for it.")
    return replace(plan, problems=(*plan.problems, note))


def call_options(options: Options) -> list[str]:
    """The flags that take effect only at a launcher call."""
    names = [
        name
        for name in options.chosen()
        if name not in _SPENT and (OPTIONS[name].group != JOB or name in _JOB_OPTIONS_FOR_A_CALL)
    ]
    return [*(OPTIONS[name].flag for name in names), *options.launcher_flags]


def _plan(spec: Spec, caught: Caught, run: RunFolder) -> Plan:
    options = spec.options.updated(dict.fromkeys(_SPENT))
    for name in ("config_file", "output_dir"):  # they were typed before any `cd` of the script
        if path := getattr(options, name):
            path = os.path.join(working_folder(spec), os.path.expanduser(path))
            options = options.updated({name: path})
    target = Target(form="command", entry=caught.words[0], args=tuple(caught.words[1:]))
    command = Spec(target=target, folder=caught.cwd, options=options)
    try:
        plan = make_plan(command, machine.look(caught.python, caught.environ), run, caught.environ)
    except LaunchError as refusal:
        problems = (error(str(refusal)),)
        words = [caught.python, *caught.words[1:]] if target.entry == "python" else caught.words
        plan = Plan(engine="bash", command=words, entry=None, cwd=caught.cwd, problems=problems)
    words = [plan.command[0], *caught.debugger, *plan.command[1:]]
    cut = [warning(_CUT_SHORT)] if caught.words[-1] == " " else []
    return replace(plan, command=words, problems=(*caught.problems, *cut, *plan.problems))


def _head(target: Target, cwd: str) -> bytes:
    if target.source is not None:
        return target.source[:200].encode(errors="replace")
    with open(os.path.join(cwd, target.entry), "rb") as file:
        return file.read(200)


def _problems(spec: Spec, head: bytes, environ: Mapping[str, str]) -> Iterator[Problem]:
    if not os.path.isdir(cwd := working_folder(spec)) and not spec.options.hosts:
        yield error(f"There is no folder {cwd}. Check --cwd.", "cwd")
    if b"\0" in head:
        yield error(
            f"{spec.target.entry} is UTF-16 or binary, not text for bash. Save it as UTF-8."
        )
    if not shutil.which("bash", path=environ.get("PATH")):
        yield error("There is no bash on PATH. Install it, or mend PATH.")
    if spec.options.group:
        yield error("--group is for cells of Python, not for a bash script. Leave it out.", "group")
