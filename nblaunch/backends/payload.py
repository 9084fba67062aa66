"""What a supervisor receives. It holds secrets, so it is sent by pipe or socket, never by file."""

from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class JobPayload:
    """A job in Slurm's queue holds one as JSON, so the field names are fixed."""

    path: str  # the run folder
    spec: Spec
    plan: Plan
    environ: dict[str, str]  # the caller's
    umask: int = 0o022
    takes_cores: bool = False  # queue for CPU cores, as the jobs of a sweep do
    cold_because: str = ""  # empty while a warm start is still possible
    node: int = 0  # which node this is, of a job whose supervisor is on another machine
    group_folder: str = ""  # for a cell of a group: the run folder of the job that has the ranks
    exact: bool = False  # it repeats the recorded files of an earlier job

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def job_environ(self) -> dict[str, str]:
        return {**self.environ, **self.plan.env}
