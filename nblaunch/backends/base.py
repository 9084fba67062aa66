"""The interface of every backend."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from nblaunch.backends.driver import Driver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.submitting import JobDefinition, creating, start_job
from nblaunch.planning.machine import machine_for
from nblaunch.planning.shell import LauncherCall
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder, new_run
from nblaunch.system.nvml import Gpu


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
