"""Leads a job through Slurm: as a new batch job, or as a step of the caller's allocation."""

from __future__ import annotations

import contextlib
import math
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from nblaunch.engines import slurm
from nblaunch.errors import Failure, LaunchError
from nblaunch.planning.cluster import Shape, shape_of
from nblaunch.spec import variables
from nblaunch.store.files import size_of, write_text
from nblaunch.supervisor import environment
from nblaunch.supervisor.background import Background
from nblaunch.supervisor.driver import Ending
from nblaunch.supervisor.slurm import task
from nblaunch.supervisor.slurm.commands import FORGOTTEN, Slurm

_TICK = 0.25
_SOONEST, _LATEST = 1.0, 30.0  # seconds between two questions to the controller
_MARGIN = 5.0


class SlurmDriver(Background):
    """The run folder shows what the nodes do, so the controller is asked seldom."""

    _started = False
    _deadline = math.inf  # for the nodes to end their ranks, once Stop has come

    @property
    def _log(self) -> Path:
        """What Slurm itself prints."""
        return self.run.path / "slurm.log"

    def drive(self) -> Ending:
        self._slurm = Slurm(self.order.environ)
        if (earlier := self.run.status()) and earlier.slurm_job:  # its first supervisor has died
            self._started = earlier.started is not None
            return self._follow(earlier.slurm_job)
        shape = shape_of(self.order.spec, self.order.environ)
        return self._step(shape) if shape.allocation else self._follow(self._submit(shape))

    def _srun(self, shape: Shape) -> tuple[list[str], dict[str, str]]:
        """The command, and the environment that it needs."""
        spec = self.order.spec.updated(nproc=self.order.plan.nproc or shape.nproc)
        if not shape.allocation:  # Slurm keeps jobs apart, and calls the first GPU of each `0`
            spec = spec.updated(share_devices=True)
        env = environment.inherited(self.order.environ)
        env[task.ORDER] = task.sealed(replace(self.order, spec=spec))
        return slurm.srun(shape.nnodes, [sys.executable, "-m", task.__name__]), env

    def _submit(self, shape: Shape) -> str:
        command, env = self._srun(shape)
        script = self.run.path / "job.sbatch"
        write_text(script, slurm.batch_file((), f"exec {shlex.join(command)}"))
        request, name = slurm.read_request(self.order.spec.options.sbatch), self.run.manifest().name
        flags = slurm.flags(request, name, shape.nnodes, self.order.plan.nproc or shape.nproc)
        flags += ["--export=ALL", f"--output={slurm.literal(str(self._log))}"]
        flags.append(f"--chdir={self.run.path}")  # the user's modules must not shadow the task's
        submitter = Slurm(slurm.outside_allocation(env), self.order.spec.folder)
        job = submitter.submit(flags, str(script))
        self.tell(state="queued", detail=slurm.waiting(job, ""), slurm_job=job)
        return job

    def _follow(self, job: str) -> Ending:
        signs, gap, due, cancelled = None, _SOONEST, 0.0, False
        while True:
            overdue = self._is_overdue(task.FOR_SCANCEL)
            ended = self.stopping.is_set() and task.have_ended(self.run, self.order.plan.nnodes)
            if (latest := (self._signs(), overdue)) != signs:
                signs, gap, due = latest, _SOONEST, min(due, time.monotonic() + _SOONEST)
            if time.monotonic() >= due:
                cancelled = cancelled or ((overdue or ended) and self._slurm.cancel(job))
                standing = self._slurm.standing(job)
                due, gap = time.monotonic() + gap, min(1.5 * gap, _LATEST)
                if standing and standing.state in (*slurm.ENDED, FORGOTTEN):
                    return self._batch_ending(job, standing.state)
                if standing and not self._started:
                    self.tell(state="queued", detail=slurm.waiting(job, standing.reason))
            time.sleep(_TICK)

    def _signs(self) -> object:
        """What changes when the job begins or ends."""
        codes = [report.exit_code for report in self.run.nodes().values()]
        if codes and not self._started:
            self._started, cold = True, self.order.cold_because
            started = time.time()
            self.tell(state="starting", detail="", started=started, start="cold", cold_because=cold)
        return codes, size_of(self._log)

    def _is_overdue(self, reason: str = "") -> bool:
        """On Stop the nodes go first: Slurm's own SIGTERM would interrupt a rank that saves."""
        if self.stopping.is_set() and self._deadline == math.inf:
            self._deadline = time.monotonic() + self._started * (self.order.grace + _MARGIN)
            with contextlib.suppress(OSError):
                self.run.ask(task.ABORT, reason)
        return time.monotonic() >= self._deadline

    def _batch_ending(self, job: str, state: str) -> Ending:
        self._signs()
        if state in (FORGOTTEN, "FAILED"):  # srun may have failed before the controller said why
            state = slurm.state_in_output(self._output(), "JOB") or state
        if failure := slurm.failure(job, state):
            return Ending(1, failure)
        if state == "CANCELLED":
            by_others = "" if self.stopping.is_set() else f"Slurm job {job} was cancelled."
            return Ending(-signal.SIGTERM, stopped=by_others)
        return Ending(0) if state == "COMPLETED" else self._nodes_ending(f"Slurm job {job}")

    def _step(self, shape: Shape) -> Ending:
        """Stop ends the step through the run folder: the allocation is the user's."""
        command, env = self._srun(shape)
        self.remarks = [f"It runs in Slurm job {shape.allocation}, as this process does."]
        self.tell(state="queued", detail=f"Waiting for a step in Slurm job {shape.allocation}.")
        try:
            with self._log.open("ab") as log:
                step = subprocess.Popen(
                    command,
                    env={**env, variables.RUN: self.order.path},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        except FileNotFoundError:
            raise LaunchError("There is no srun on this machine.") from None
        while step.poll() is None:
            self._signs()
            if self._is_overdue():
                step.terminate()
            time.sleep(_TICK)
        self._signs()
        state = slurm.state_in_output(self._output(), "STEP")
        if failure := slurm.failure(str(shape.allocation), state or ""):
            return Ending(1, failure)
        return self._nodes_ending("srun") if step.returncode else Ending(0)

    def _nodes_ending(self, subject: str) -> Ending:
        reports = list(self.run.nodes().values())
        codes = [report.exit_code for report in reports]
        failure = next((report.failure for report in reports if report.failure), None)
        all_came = len(reports) == self.order.plan.nnodes
        if failure or (all_came and None not in codes):
            return Ending(next(filter(None, codes), 0), failure)
        if all_came:
            message = f"{subject} ended, and not all of its nodes said how."
            advice = "A node went down, or its processes were killed, as for lack of memory."
            return Ending(1, self._failure("node-failure", message, advice))
        advice = (
            f"Every node must see {self.run.path.parent} and {sys.executable}. Set NBLAUNCH_HOME "
            "to a folder that they share with this machine."
        )
        message = f"{subject} ended before all its nodes had started."
        return Ending(1, self._failure("launch-error", message, advice))

    def _failure(self, kind: str, message: str, advice: str) -> Failure:
        output = self._output()
        message = " ".join([message, *output.splitlines()[:1]])
        return Failure(kind=kind, message=message, advice=advice, traceback=output)

    def _output(self) -> str:
        return self._log.read_text(errors="replace")[-8000:] if size_of(self._log) else ""
