"""The interface of every backend, and of the driver that it gives to the supervisor."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.submitting import JobDefinition, creating, start_job
from nblaunch.errors import Failure
from nblaunch.planning.machine import machine_for
from nblaunch.planning.shell import LauncherCall
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder, new_run
from nblaunch.store.records import Progress
from nblaunch.system.nvml import Gpu

TICK = 0.1  # seconds between two polls of a driver


@dataclass(frozen=True)
class ExitStatus:
    code: int  # negative for a signal
    failure: Failure | None = None  # one that the logs cannot show
    stopped: str = ""  # who stopped the job, if that was not done through nblaunch


class Driver(ABC):
    """Runs one job. The supervisor's loop polls it, so no method may block for long."""

    _progress = Progress()

    @abstractmethod
    def poll(self) -> ExitStatus | None:
        """Do what is due, starting the job first. An exit status means that no process is left."""

    @abstractmethod
    def stop(self) -> None:
        """Begin to end the job. It is called again before each poll, until the job has ended."""

    def progress(self) -> Progress:
        """The supervisor takes the job's state from this. No driver writes a state itself."""
        return self._progress

    def report(self, **changes: Any) -> None:
        self._progress = replace(self._progress, **changes)

    def note(self, text: str) -> None:
        if text not in self._progress.notes:
            self.report(notes=(*self._progress.notes, text))

    def report_start(self, cold_because: str) -> None:
        """The job has left the queue. With no reason to start cold, it has started warm."""
        now, how = time.time(), "cold" if cold_because else "warm"
        self.report(state="starting", detail="", started=now, start=how, cold_because=cold_because)


@dataclass
class Backend(ABC):
    """`preview` and `submit` run in the launching process, and `drive` in the supervisor."""

    exports_command: ClassVar[bool] = False  # a plan's command repeats the job without nblaunch
    notice = ""  # what previewing has done, for the panel to show

    @property
    def cold_because(self) -> str:
        """Why its jobs never start warm."""
        return ""

    @abstractmethod
    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        """What a job in this run folder, which need not exist yet, would start."""

    @abstractmethod
    def drive(self, payload: JobPayload) -> Driver: ...

    def preview(self, job: JobDefinition) -> Plan:
        """The plan that a dry run or the panel shows."""
        return self.plan(job.spec_to_plan(), new_run(), job.environ)

    def submit(self, job: JobDefinition) -> RunFolder:
        """Write the job's run folder, and start its supervisor."""
        run = new_run()
        plan = job.checked(self.plan(job.spec_to_plan(), run, job.environ))
        with creating(run):
            start_job(job, plan, run, cold_because=self.cold_because)
        return run

    def renew(self, spec: Spec) -> None:  # noqa: B027
        """Drop what earlier previews have found, if it may be out of date."""

    def launcher_call(self) -> LauncherCall | None:
        """The call that the last preview of a bash script has found, with its secrets."""
        return None

    def close(self) -> None:  # noqa: B027
        """End what a preview has left running."""

    def gpus(self, spec: Spec) -> tuple[Gpu, ...]:
        """The GPUs that the panel offers."""
        return machine_for(spec, os.environ).gpus
