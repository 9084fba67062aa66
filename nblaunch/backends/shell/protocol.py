"""The calls to a script's supervisor. They hold secrets, so they go by socket, never by file."""

from dataclasses import dataclass

from nblaunch.backends.payload import JobPayload
from nblaunch.errors import Failure
from nblaunch.planning.shell import LauncherCall
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.system.channel import Call
from nblaunch.system.processes import ProcessId


@dataclass(frozen=True, kw_only=True)
class Admission:
    payload: JobPayload
    launch: int  # the number of the launcher call, from 0
    call: LauncherCall  # with the problems of the script's lines before it
    applied: list[str]  # the options that earlier calls have carried
    script_output: tuple[int, int]  # the device and inode of the pipe to the script's log


# From the process of a launcher call, in this order.


@dataclass(frozen=True)
class Register(Call[Admission]):
    """The reply waits for as long as calls are held."""

    pid: int
    call: LauncherCall


@dataclass(frozen=True)
class ReportPlan(Call[None]):
    plan: Plan


@dataclass(frozen=True)
class ReportQueue(Call[None]):
    waits_for: str
    gpus: list[str]


@dataclass(frozen=True)
class GetForkservers(Call[list[str]]):
    """The reply has the sockets of those for the call's Python. It raises if none can suit it."""


@dataclass(frozen=True)
class StartForkserver(Call[str]):
    """Only the supervisor can start a process that outlives the job."""

    env: dict[str, str]


@dataclass(frozen=True)
class ReportSubreaper(Call[None]):
    """The children of this fork of a forkserver belong to the job."""

    process: ProcessId


@dataclass(frozen=True)
class ReportStart(Call[None]):
    cold_because: str
    warm_launcher: ProcessId | None = None


@dataclass(frozen=True)
class ExpectEchoes(Call[None]):
    checksums: list[int]  # of lines that are in a rank's log, and that the script may print again


@dataclass(frozen=True)
class ReportExit(Call[None]):
    exit_code: int
    failure: Failure | None


# For a process that trains with no launcher.


@dataclass(frozen=True)
class ReportTraining(Call[None]):
    """The reply waits for as long as calls are held."""

    program: str


# From the process that sent a probe.


@dataclass(frozen=True)
class GetHeldCall(Call[LauncherCall | None]):
    """The reply is the launcher call at which the script waits, if it has reached one."""


@dataclass(frozen=True)
class GetHeldTraining(Call[str | None]):
    """The reply is the name of a program that waits to train with no launcher, if one does."""


@dataclass(frozen=True)
class Release(Call[bool]):
    options: Options


@dataclass(frozen=True)
class Dismiss(Call[None]):
    """Kill the script where it is."""
