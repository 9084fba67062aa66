"""The backend for a bash script or a program on PATH, whose plan is known at its launcher call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from nblaunch.backends.base import Backend
from nblaunch.backends.driver import Driver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.recording import recording
from nblaunch.backends.shell import protocol
from nblaunch.backends.shell.runtime import RuntimeDir
from nblaunch.backends.submitting import JobDefinition, creating, start_job, write_manifest
from nblaunch.planning.cluster import NodeAssignment, shape_of
from nblaunch.planning.machine import detect_machine
from nblaunch.planning.probing import why_not_to_probe
from nblaunch.planning.shell import LauncherCall, call_plan, script_plan, training_without_launcher
from nblaunch.spec import variables
from nblaunch.spec.codec import to_json
from nblaunch.spec.masking import masked_plan
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec, working_folder
from nblaunch.store.folder import RunFolder, new_run
from nblaunch.store.job import StoredJob
from nblaunch.system.channel import Call, Channel
from nblaunch.system.files import bytes_of
from nblaunch.system.nvml import Gpu
from nblaunch.system.processes import ProcessId
from nblaunch.system.waiting import wait_until

T = TypeVar("T")

_PANEL_TIMEOUT = 60.0
_RAN = "The lines before the launcher call have really run."
_LATE = warning("The job has not reached its launcher call. Launch applies your choices there.")


@dataclass
class ShellBackend(Backend):
    """The first preview runs the script. A panel's script then waits at its call; others end."""

    cluster: Backend | None  # it runs the script on each node, if this machine does not
    _probe: Probe | None = field(default=None, compare=False)  # while it is alive
    _found: LauncherCall | Problem | None = field(default=None, compare=False)
    _script: bytes = field(default=b"", compare=False)  # as it was when the probe began
    _launched: bool = field(default=False, compare=False)  # a job has started since then

    @property
    def cold_because(self) -> str:
        return self.cluster.cold_because if self.cluster else ""

    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        plan = script_plan(spec, environ)
        return replace(plan, nnodes=shape_of(spec, environ).nnodes) if self.cluster else plan

    def drive(self, payload: JobPayload) -> Driver:
        from nblaunch.backends.shell.driver import ShellDriver

        return self.cluster.drive(payload) if self.cluster else ShellDriver(payload)

    def preview(self, job: JobDefinition) -> Plan:
        spec = job.spec_to_plan()
        plan = self.plan(spec, new_run(), job.environ)
        if plan.errors:
            return plan
        if not self._found and not self._probe:
            self._found, self._script, self._launched = _not_probed(spec), _script_of(spec), False
        found = self._found or self._find_call(job, plan.nnodes)
        if isinstance(found, Problem):
            return replace(plan, problems=(found,))
        run = self._probe.job.run if self._probe else new_run()
        plan = call_plan(spec, found, run, os.environ)
        return replace(masked_plan(plan, Masker(found.secrets())), notice=_RAN)

    def submit(self, job: JobDefinition) -> RunFolder:
        job = replace(job, spec=job.spec_to_plan())  # its launcher calls are planned from the spec
        probe, self._probe, self._launched = self._probe, None, True
        if probe:
            self._found = self._found or _LATE
            plan, run = script_plan(job.spec, job.environ), probe.job.run
            secrets: dict[str, str] = {}
            if not probe.job.ended:  # its files may have been edited while it waited
                with recording(job.spec, plan, run, job.environ, job.origin) as secrets:
                    pass  # a script has no code to ship
            if probe.release(job.spec.options):
                write_manifest(job, plan, run, in_files=secrets.values())
                return run
        return super().submit(job)

    def renew(self, spec: Spec) -> None:
        """A second launch gets a new probe, as the files that the script reads may differ."""
        is_used = self._launched and not self.cluster and isinstance(self._found, LauncherCall)
        if is_used or _script_of(spec) != self._script:
            self.close()

    def launcher_call(self) -> LauncherCall | None:
        return self._found if isinstance(self._found, LauncherCall) else None

    def close(self) -> None:
        probe, self._probe, self._found = self._probe, None, None
        if probe:
            probe.dismiss()

    def gpus(self, spec: Spec) -> tuple[Gpu, ...]:
        if isinstance(self._found, LauncherCall):
            return detect_machine(self._found.python, self._found.environ).gpus
        return super().gpus(spec)

    def _find_call(self, job: JobDefinition, nnodes: int | str) -> LauncherCall | Problem:
        """Start a probe if there is none, and see how far it has come."""
        keep = job.for_panel and not self.cluster
        timeout = 0.0 if self._probe else _PANEL_TIMEOUT if keep else None
        probe = self._probe or Probe(self._on_this_machine(job, nnodes), self.cold_because)
        self._probe = None
        try:
            self._found = probe.wait_for_call(timeout)
            self._probe = probe if keep else None
        finally:
            if not self._probe:
                probe.dismiss()
        self.notice = _RAN
        if keep and not probe.job.ended:
            self.notice = (
                f"The lines before the launcher call really run. Job {probe.job.id} waits "
                "at that call until you press Launch. nblaunch.jobs() lists it, and can stop it."
            )
        return self._found or _LATE

    def _on_this_machine(self, job: JobDefinition, nnodes: int | str) -> JobDefinition:
        """A script for a cluster is probed here, as if this were the first node."""
        spec = job.spec_to_plan().updated(panel=None, dry_run=None)
        if self.cluster:
            first = NodeAssignment(0, int(nnodes), None, "127.0.0.1", 29500)
            spec = spec.updated(hosts=None, slurm=None, sbatch=None, requeue=None)
            spec = spec.updated(env=first.variables())
        return replace(job, spec=spec)


def _script_of(spec: Spec) -> bytes:
    is_file = spec.target.form == "shell" and spec.target.source is None
    return bytes_of(os.path.join(working_folder(spec), spec.target.entry)) if is_file else b""


def _not_probed(spec: Spec) -> Problem | None:
    if not (reason := why_not_to_probe(spec, os.environ)):
        return None
    return warning(
        f"{spec.target.entry} was not run to make this plan, because {reason}. In a launch, "
        "options take effect only if it calls torchrun, accelerate launch or deepspeed."
    )


class Probe:
    """A job that runs a bash script as far as its launcher call, and holds it there."""

    def __init__(self, job: JobDefinition, cold_because: str) -> None:
        plan = job.checked(script_plan(job.spec, job.environ))
        held = replace(plan, env={**plan.env, variables.HOLD: to_json(ProcessId.of(os.getpid()))})
        with creating(run := new_run()):
            start_job(job, held, run, cold_because=cold_because)
        self.job = StoredJob(run, job.spec)

    def wait_for_call(self, timeout: float | None) -> LauncherCall | Problem | None:
        """The call, or a problem if the script ended without one. None after the timeout."""
        job = self.job
        wait_until(lambda: job.ended or self._held(), timeout)
        if (held := self._held()) or not job.ended:
            return held
        if job.failure:
            return error(str(job.failure))
        if job.state != "succeeded":
            return warning(f"The job was {job.state} before it reached a launcher call.")
        return warning(job.mask("\n".join([*job.status().notes, "It has run to its end."])))

    def release(self, options: Options) -> bool:
        """Let the script go on as an ordinary job with these options. False if it has ended."""
        return bool(self._call(protocol.Release(options)))

    def dismiss(self) -> None:
        if not self.job.run.manifest_file.exists():  # it was stopped, and then cleaned away
            return
        self._call(protocol.Dismiss())
        wait_until(lambda: self.job.ended)  # a stop request would let the script's traps run
        self.job.delete()

    def _held(self) -> LauncherCall | Problem | None:
        if program := self._call(protocol.GetHeldTraining()):
            text = training_without_launcher(program, Options())
            return warning(f"{text} It was stopped before its first step, so it has no plan.")
        return self._call(protocol.GetHeldCall())

    def _call(self, call: Call[T]) -> T | None:
        """It waits for a supervisor that is still starting. None if the job has ended."""
        link = self.job.run.runtime_link(0)
        wait_until(lambda: self.job.ended or link.is_symlink())
        if self.job.ended:
            return None
        try:
            with Channel.connect(RuntimeDir(link.readlink()).socket) as channel:
                return channel.call(call)
        except OSError:  # it is ending, or has waited until its temporary files were cleared
            self.job.stop()
            return None
