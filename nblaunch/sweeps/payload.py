"""What a sweep's process receives. It holds secrets, so it is sent by pipe, never by file."""

from dataclasses import dataclass, field
from pathlib import Path

from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder
from nblaunch.store.sweep import SweepFolder
from nblaunch.sweeps.search import Dimension


@dataclass(frozen=True)
class Template:
    """A folder with the shipped code and the record of the call, which points link to."""

    path: str
    secrets: dict[str, str]  # the variables that stand for those in its files

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.path))


@dataclass(frozen=True, kw_only=True)
class PlannedPoint:
    id: str  # of its job
    options: Options
    plan: Plan
    template: int = 0  # its index


@dataclass(frozen=True, kw_only=True)
class SweepPayload:
    path: str  # the sweep's folder
    spec: Spec  # with the options that all points share
    environ: dict[str, str]  # the caller's
    umask: int
    templates: tuple[Template, ...] = ()
    points: tuple[PlannedPoint, ...] = ()  # those that wait
    space: dict[str, Dimension] = field(default_factory=dict)  # of a search
    seed: int | None = None
    max_parallel: int

    @property
    def folder(self) -> SweepFolder:
        return SweepFolder(Path(self.path))
