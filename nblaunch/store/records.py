"""The records in a run folder."""

from dataclasses import dataclass, field
from typing import Literal

from nblaunch.errors import Failure
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec

FORMAT = 1

State = Literal["queued", "starting", "running", "succeeded", "failed", "stopped", "lost"]
ENDED = ("succeeded", "failed", "stopped", "lost")
EXIT_TIME_LIMIT, EXIT_STOPPED = 124, 143  # as `timeout` and a shell report them


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """job.json: what was asked for. The launching process writes it."""

    format: int = FORMAT
    id: str
    name: str
    created: float
    host: str  # where the supervisor runs
    spec: Spec  # with secrets masked
    plan: Plan  # likewise
    masked: tuple[str, ...] = ()  # the names of the values that were masked
    fingerprints: tuple[str, ...] = ()  # of the secrets in its flags and environment
    lineage: str = ""  # the same for each run of one cell or command
    sweep: str = ""  # the id of the sweep that it is a point of


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a driver knows of a job that has not ended. A remote node saves its own in nodes/."""

    state: State = "starting"
    detail: str = ""  # what a queued job waits for, or why the job ended
    started: float | None = None  # when it left the queue
    start: Literal["warm", "cold"] | None = None
    cold_because: str = ""
    notes: tuple[str, ...] = ()  # things that the user should know, each a sentence or two
    slurm_job: str | None = None


@dataclass(frozen=True, kw_only=True)
class Status(Progress):
    """status.json: the job's state. The supervisor writes it, or Stop once that has failed to."""

    supervisor: tuple[int, float] | None = None  # its pid and its start time
    attempt: int = 0
    hang: str = ""  # after a long silence: which ranks wait where, and which one differs
    ended: float | None = None
    exit_code: int | None = None
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True)
class Series:
    """One metric, thinned to at most 1,000 points that keep its lows and highs."""

    name: str
    steps: list[int]
    values: list[float]  # the mean over ranks; NaN and infinity are kept
    last: float
    first_bad_step: int | None = None  # where it first was NaN or infinite
    thinned: bool = True  # false if these are known to be all of its points


@dataclass(frozen=True)
class Mark:
    """Something that happened at a step: a restart, or a change of the learning rate."""

    step: int
    label: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    """summary.json: the curves and the progress, of bounded size, so that a view opens at once."""

    series: tuple[Series, ...] = ()  # `loss` first
    more_names: int = 0  # metrics beyond the limit for curves
    other_names: tuple[str, ...] = ()  # the first of those
    step: int | None = None  # the steps done
    total: int | None = None
    rate: float | None = None  # steps a second, lately
    stepped: float | None = None  # the time of the latest step
    marks: tuple[Mark, ...] = ()
    complete: bool = False  # the job has ended, and all that it wrote is counted


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one rank and its children use."""

    cpu_percent: float
    memory_bytes: int
    gpu_percent: float | None = None
    gpu_memory_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """nodes/node-N.json: one node's processes. The process that owns its ranks writes it."""

    host: str
    usage: dict[int, Usage] = field(default_factory=dict)  # by rank
    stacks: dict[int, str] = field(default_factory=dict)  # by rank
    stacks_request: str = ""  # the request that `stacks` answers
    processes: dict[int, float] = field(default_factory=dict)  # pid to start time
    culled: tuple[int, ...] = ()  # pids of ranks that were killed because another had failed
    changed_files: tuple[str, ...] = ()  # recorded ones, while a bash script ran
    oom_kills: int = 0  # by the kernel's OOM killer, since the node started
    exit_code: int | None = None  # set once every process on the node is gone
    failure: Failure | None = None  # one that the logs cannot show
