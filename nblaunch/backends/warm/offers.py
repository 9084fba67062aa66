"""The messages by which a job is offered to the forkservers, until one takes it."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.warm import pool
from nblaunch.launchers.invocations import DEEPSPEED, recognise
from nblaunch.system.channel import Channel, NoAnswer
from nblaunch.system.inheritance import Inheritance
from nblaunch.system.processes import ProcessId

IMPORT_TIMEOUT = 180.0  # seconds for which a job waits for a forkserver that is still importing
IMPORTING = "Importing libraries once, so that later launches start at once."
NOT_READY = "the forkserver was not ready"

_OTHER_WAYS = {"--no-python", "--no_python", "--run-path", "--run_path"}
# They act as Python starts, or make torch note a file or the working folder at its import.
_NEEDS_NEW_PROCESS = re.compile(
    r"PYTHON(SAFEPATH|VERBOSE|INSPECT|PROFILEIMPORTTIME)|COVERAGE_PROCESS_START|LD_(DEBUG|AUDIT)"
    r"|TORCH_(COMPILE_DEBUG|LOGS_OUT|TRACE)|TORCHDYNAMO_REPRO_AFTER"
)
_RELATIVE_PATH = re.compile(r"(^|[: ])(\.|[^/: $][^: ]*/)")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A job, or libraries for a caller with `environ`. With neither, it announces a job."""

    payload: JobPayload | None = None
    # What to fork: a supervisor and its launcher, or only one of them.
    wanted: Literal["job", "supervisor", "launcher"] = "job"
    # No package was changed for this launch after this time, on the monotonic clock.
    began: float = field(default_factory=time.monotonic)
    environ: dict[str, str] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    """With nothing set, the forkserver has not answered yet."""

    taken_by: ProcessId | None = None  # the fork
    cold_because: str = ""
    needs_another: bool = False  # a new forkserver could start this job warm


@dataclass(frozen=True)
class NewProcess:
    """What a fork needs to take the place of a new process. Its three streams follow it."""

    command: list[str]
    env: dict[str, str]
    inheritance: Inheritance


def why_never_warm(payload: JobPayload, python: str) -> str:
    """Empty if a forkserver of this Python could run the plan's launcher."""
    return (
        _why_not_the_command(payload, python)
        or next(_why_not_the_variables(payload.job_environ), "")
        or pool.why_no_forkserver(payload.environ)
    )


def _why_not_the_command(payload: JobPayload, python: str) -> str:
    command, call = payload.plan.command, recognise(payload.plan.command)
    if payload.spec.options.debug_rank is not None or "debugpy" in command[:3]:
        return "a debugger needs a fresh interpreter"
    if command[0] != python:
        return f"the job runs {command[0]}, not this Python"
    if call is None or call.launcher is DEEPSPEED:
        return f"the {payload.plan.engine} launcher starts its own interpreters"
    if command[1] != "-m" and command[1:3] != ["-u", "-m"]:  # jobs are unbuffered anyway
        return "the launcher's Python is given options of its own"
    if _OTHER_WAYS & set(command):
        return "the launcher is told to start the program in another way"
    if any("/dev/fd/" in word for word in command):
        return "the command names a descriptor of the script"
    return ""


def _why_not_the_variables(env: Mapping[str, str]) -> Iterator[str]:
    for name in filter(_NEEDS_NEW_PROCESS.fullmatch, env):
        if env[name] not in ("", "0"):
            yield f"{name} takes effect only in a new interpreter"
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        if _RELATIVE_PATH.search(env.get(name, "")):
            yield f"{name} has a relative path"


def offer_to(
    sockets: Iterable[Path],
    offer: Offer,
    timeout: float,
    give_up: Callable[[], bool] = lambda: False,
) -> tuple[Answer, Channel | None]:
    """Asks each in turn, while another could do. The channel leads to the fork that has the job.

    If none of them runs, the answer needs another one, and has no reason.
    """
    first: Answer | None = None
    for channel in filter(None, map(pool.connect, sockets)):
        with contextlib.ExitStack() as unless_taken:
            answer = _ask(unless_taken.enter_context(channel), offer, timeout, give_up)
            if answer.taken_by:
                unless_taken.pop_all()
                return answer, channel
        if not answer.needs_another:
            return answer, None
        first = first or answer
    return first or Answer(needs_another=True), None


def _ask(channel: Channel, offer: Offer, timeout: float, give_up: Callable[[], bool]) -> Answer:
    channel.timeout, deadline = timeout, time.monotonic() + timeout
    try:
        channel.send(offer)
        while not channel.is_readable(0.05):
            if time.monotonic() > deadline or give_up():
                return Answer()
        return channel.receive(Answer)
    except NoAnswer:
        return Answer()
    except OSError:
        return Answer(cold_because="the forkserver has ended", needs_another=True)
