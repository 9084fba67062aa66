"""The plans of a bash script or a program on PATH: how to start it, and each launcher call."""

import difflib
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from nblaunch.compat.overlay import Overlay, canonical
from nblaunch.errors import LaunchError
from nblaunch.launchers.programs import find_program, program_names
from nblaunch.planning import machine
from nblaunch.planning.planner import make_plan
from nblaunch.shipping.references import language_of
from nblaunch.spec.options import JOB, OPTIONS, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.secrets import secrets_in, secrets_in_words
from nblaunch.spec.spec import Spec, Target, working_folder
from nblaunch.spec.variables import VISIBILITY
from nblaunch.store.folder import RunFolder

# What has been applied by the time that the script starts. Its own lines may overrule these.
_ALREADY_APPLIED = ("env", "cwd", "python", "hosts", "slurm", "sbatch", "device_memory")
_JOB_OPTIONS_FOR_A_CALL = ("output_dir", "resume", "max_restarts", "debug_rank", "no_hooks")
_TRAILING_SPACE = (
    "The launcher call ends with a lone space. If that follows a backslash in the script, remove "
    "it: bash takes the next line for another command."
)
# `fabric run` gives its ranks these, and Fabric fails if they differ from the launcher's flags.
_REPEAT_SIZES = {"LT_DEVICES": "nproc", "LT_NUM_NODES": "nnodes"}
_OWN_PATH = re.compile(rb"\$\{?0\b|BASH_SOURCE")
_SHEBANG_FLAGS = re.compile(rb"(?:\xef\xbb\xbf)?#!.*sh[ \t]+(-[aeuxlE]+)\s*$")


@dataclass(frozen=True, kw_only=True)
class LauncherCall:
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
    target, cwd, environ = spec.target, working_folder(spec), {**environ, **spec.options.env}
    begin = _start_program if target.form == "program" else _start_bash
    with (files := Overlay(environ)).for_this_thread():
        start, problems = begin(spec, environ)
    problems += _recorded_scripts(target, cwd, files)
    if not os.path.isdir(cwd) and not spec.options.hosts:
        problems.insert(0, error(f"There is no folder {cwd}. Check --cwd.", "cwd"))
    return Plan(
        engine="bash",
        command=[*start, target.entry, *target.args],
        entry=target.entry,
        cwd=cwd,
        env=dict(spec.options.env),
        nnodes=spec.options.nnodes or 1,
        problems=tuple(problems),
    )


def call_plan(
    spec: Spec,
    call: LauncherCall,
    run: RunFolder,
    inherited: Mapping[str, str],
    applied: Collection[str] = (),
) -> Plan:
    """The plan of one launcher call.

    The script started in the environment `inherited`. An earlier call has taken `applied`.
    """
    typed_gpus = {
        name: value
        for name, value in call.environ.items()
        if name in VISIBILITY and (name in spec.options.env or value != inherited.get(name))
    }
    plan = _plan(spec, call, run, typed_gpus)
    # An evaluation after the training has no learning rate, and that is no reason to refuse it.
    refused = {problem.option for problem in plan.errors}
    no_route = {option for option, route in (plan.routes or {}).items() if not route}
    needless = (refused | no_route) & (set(applied) - set(plan.carried))
    if not needless:
        return plan
    plan = _plan(spec.updated(**dict.fromkeys(map(str, needless))), call, run, typed_gpus)
    flags = ", ".join(option.flag for name, option in OPTIONS.items() if name in needless)
    note = warning(f"{flags} went to an earlier launcher call. {plan.entry} has no flag for it.")
    return replace(plan, problems=(*plan.problems, note))


def call_options(options: Options) -> list[str]:
    """The flags that take effect only at a launcher call."""
    names = [
        name
        for name in options.chosen()
        if name not in _ALREADY_APPLIED
        and (OPTIONS[name].section != JOB or name in _JOB_OPTIONS_FOR_A_CALL)
    ]
    return [*(OPTIONS[name].flag for name in names), *options.launcher_flags]


def subject_of(target: Target) -> str:
    """What a message calls the target, at the start of a sentence."""
    return os.path.basename(target.entry) if target.form == "program" else "The script"


def training_without_launcher(program: str, options: Options) -> str:
    flags = ", ".join(call_options(options)) or "options such as -n and --lr"
    return (
        f"{program} trains with no launcher (torchrun, accelerate launch or deepspeed), so {flags} "
        "can have no effect on it. To change that, give it the flag by which it calls a launcher, "
        "or start it with torchrun."
    )


def call_spec(spec: Spec, call: LauncherCall, env: dict[str, str]) -> Spec:
    """The spec of a launcher call, as if the user had typed it with the script's options."""
    options = replace(spec.options.updated(dict.fromkeys(_ALREADY_APPLIED)), env=env)
    for name in ("config_file", "output_dir"):  # they were typed before any `cd` of the script
        if path := getattr(options, name):
            path = os.path.join(working_folder(spec), os.path.expanduser(path))
            options = options.updated({name: path})
    target = Target(form="command", entry=call.words[0], args=tuple(call.words[1:]))
    return Spec(target=target, folder=call.cwd, options=options)


def _plan(spec: Spec, call: LauncherCall, run: RunFolder, env: dict[str, str]) -> Plan:
    command = call_spec(spec, call, env)
    try:
        plan = make_plan(
            command, machine.detect_machine(call.python, call.environ), run, call.environ
        )
    except LaunchError as refusal:
        problems = (error(str(refusal)),)
        words = [call.python, *call.words[1:]] if call.words[0] == "python" else call.words
        plan = Plan(engine="bash", command=words, entry=None, cwd=call.cwd, problems=problems)
    words = [plan.command[0], *call.debugger, *plan.command[1:]]
    cut = [warning(_TRAILING_SPACE)] if call.words[-1] == " " else []
    sizes = {name: getattr(plan, size) for name, size in _REPEAT_SIZES.items()}
    env = {name: str(size) for name, size in sizes.items() if size and name in call.environ}
    plan = replace(plan, env=plan.env | env)
    return replace(plan, command=words, problems=(*call.problems, *cut, *plan.problems))


def _start_program(spec: Spec, environ: Mapping[str, str]) -> tuple[list[str], list[Problem]]:
    name, cwd, python = spec.target.entry, working_folder(spec), spec.options.python
    if spec.options.hosts or find_program(name, cwd, environ, python):
        return [], []
    near = difflib.get_close_matches(name, set(program_names(environ, python)), n=1, cutoff=0.8)
    message = (
        f"There is no file {os.path.join(cwd, name)}, and no program {name} on PATH or beside "
        f"{python or sys.executable}. Check the name, or install it."
    )
    return [], [error(message + "".join(f" Did you mean {other}?" for other in near))]


def _start_bash(spec: Spec, environ: Mapping[str, str]) -> tuple[list[str], list[Problem]]:
    """The words before the script's name, and the problems."""
    try:
        head = _head(spec.target, working_folder(spec))
    except OSError as cause:
        message = f"Cannot read the script {cause.filename}: {cause.strerror}. Check the name."
        remote = spec.options.hosts and isinstance(cause, FileNotFoundError)
        return ["bash"], [] if remote else [error(message)]
    flags = _SHEBANG_FLAGS.match(head.partition(b"\n")[0])
    return ["bash", *([flags[1].decode()] if flags else [])], list(_problems(spec, head, environ))


def _recorded_scripts(target: Target, cwd: str, files: Overlay) -> Iterator[Problem]:
    """For an exact rerun. Bash can be given a copy of the first script, and of no other."""
    script = os.path.join(cwd, target.entry)
    for name in files.differing():
        is_first = canonical(os.path.join(cwd, name)) == canonical(script)
        cause = "reads its own path" if is_first else "is read by another script"
        if (
            _OWN_PATH.search(files.recorded(script) or b"")
            if is_first
            else language_of(name) == "bash"
        ):
            yield error(
                f"{name} has changed since it was recorded. It {cause}, so a copy cannot run in "
                "its place. Put back the recorded file: job.export() has it in sources/."
            )


def _head(target: Target, cwd: str) -> bytes:
    if target.source is not None:
        return target.source[:200].encode(errors="replace")
    with open(os.path.join(cwd, target.entry), "rb") as file:
        return file.read(200)


def _problems(spec: Spec, head: bytes, environ: Mapping[str, str]) -> Iterator[Problem]:
    if b"\0" in head:
        yield error(
            f"{spec.target.entry} is UTF-16 or binary, not text for bash. Save it as UTF-8."
        )
    if not shutil.which("bash", path=environ.get("PATH")):
        yield error("There is no bash on PATH. Install it, or fix PATH.")
