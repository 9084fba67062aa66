"""The environment that a job's processes get."""

import functools
import math
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from nblaunch.backends.payload import JobPayload
from nblaunch.compat import overlay
from nblaunch.spec import variables
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import working_folder

OWN_PACKAGE = f"{Path(__file__).parent.parent}/"
HOOK = f"{OWN_PACKAGE}rank/hook"
# Pure Python, which the hook finds for a Python that lacks them.
CARRIED = ("cloudpickle", "nest_asyncio2", "threadpoolctl")

# They describe the kernel, or a job that the caller is itself part of.
_NOT_INHERITED = (
    *("JPY_PARENT_PID", "JPY_SESSION_NAME", "JPY_INTERRUPT_EVENT"),
    *(variables.RUN, variables.LAUNCH, variables.RANK, variables.NODE, variables.CONFIG),
    *overlay.VARIABLES,
)
_TORCHRUNS_GRACE = 30  # seconds

_DEFAULTS = {
    "FORCE_COLOR": "1",  # Rich draws no bar in a file without it
    "COLUMNS": "120",  # at its default of 80, Rich cuts the names in a bar short
}


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment, with our hook and without what only suits the kernel."""
    env = {**_DEFAULTS, **{k: v for k, v in environ.items() if k not in _NOT_INHERITED}}
    if "inline" in env.get("MPLBACKEND", "") or env.get("MPLBACKEND", "").startswith("module:"):
        del env["MPLBACKEND"]
    return _with_hook({**env, "PYTHONUNBUFFERED": "1", variables.LIBRARIES: _libraries()})


def _with_hook(env: Mapping[str, str]) -> dict[str, str]:
    return {**env, "PYTHONPATH": os.pathsep.join([HOOK, *python_path(env)])}


def python_path(env: Mapping[str, str]) -> list[str]:
    """The user's own PYTHONPATH entries."""
    entries = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    return [entry for entry in entries if entry != HOOK]


def for_job(payload: JobPayload) -> dict[str, str]:
    """For the first process of a job on a node: its launcher, or its shell script."""
    own = {variables.RUN: payload.path, variables.NODE: str(payload.node), "PWD": payload.plan.cwd}
    own |= source_variables(payload)
    env = {**inherited(payload.environ), **payload.plan.env, **own}
    if payload.spec.grace > _TORCHRUNS_GRACE:
        env.setdefault(variables.SHUTDOWN_TIMEOUT, str(math.ceil(payload.spec.grace)))
    return _with_hook(env)


def for_forkserver(environ: Mapping[str, str], plan: Plan | None = None) -> dict[str, str]:
    """For one that suits the jobs of this caller, or those with this plan's variables too."""
    own = {k: v for k, v in (plan.env if plan else {}).items() if k not in variables.VISIBILITY}
    env = inherited({**environ, **own})
    env.pop("OMP_NUM_THREADS", None)  # each rank takes its own number
    return {**env, "PYTHONPATH": HOOK}  # so that it cannot load the user's own modules


def source_variables(payload: JobPayload) -> dict[str, str]:
    """A bash script may itself change the files that it runs, so it gets them as they are."""
    env = payload.run.source_variables(working_folder(payload.spec), payload.node)
    if payload.spec.target.form in ("shell", "program") and not payload.exact:
        del env[overlay.RECORD]
    return env


def for_launcher(env: Mapping[str, str], plan: Plan, launch: int = 0) -> dict[str, str]:
    """Below a process with this environment, the hook takes a launcher's children for ranks."""
    env = {name: value for name, value in env.items() if name not in variables.MARKS_A_RANK}
    if plan.engine == "torchrun" and (plan.nproc or 1) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, but without its banner
    return {**env, variables.LAUNCH: str(launch)}


@functools.cache
def _libraries() -> str:
    folders = []
    for name in CARRIED:
        if (spec := find_spec(name)) and spec.origin:
            folders.append(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
    return os.pathsep.join(dict.fromkeys(map(str, folders)))
