"""Drives a job through Slurm: as a new batch job, or as a step of the caller's allocation."""

import math
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

from nblaunch.backends import environment
from nblaunch.backends.cluster import ClusterBackend, ThreadedDriver
from nblaunch.backends.driver import Driver, ExitStatus
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.slurm import task
from nblaunch.backends.slurm.allocations import (
    ABORT,
    ADOPTED,
    FOR_SCANCEL,
    allocations,
    have_ended,
    slurm_output,
)
from nblaunch.backends.slurm.commands import FORGOTTEN, SlurmClient, SlurmJobState
from nblaunch.backends.slurm.listing import MIN_INTERVAL, SharedListing
from nblaunch.backends.slurm.outcomes import describe_requeues, slurm_failure
from nblaunch.errors import Failure, LaunchError
from nblaunch.launchers import slurm
from nblaunch.planning.cluster import ClusterShape, shape_of
from nblaunch.spec import variables
from nblaunch.spec.codec import decode, encode
from nblaunch.store.records import Progress
from nblaunch.system.files import size_of, write_text
from nblaunch.system.log import log_failure

_CHECK_EVERY = 0.25
_MAX_INTERVAL = 30.0  # seconds between two looks at the controller's answer
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")
_MARGIN = 5.0


class SlurmBackend(ClusterBackend):
    def drive(self, payload: JobPayload) -> Driver:
        return SlurmDriver(payload)


class SlurmDriver(ThreadedDriver):
    """The run folder shows what the nodes do, so the controller is seldom queried."""

    _deadline = math.inf  # for the nodes to end their ranks, once Stop has come

    def __init__(self, payload: JobPayload) -> None:
        if (earlier := payload.run.status()) and earlier.slurm_job:
            self._progress = replace(decode(Progress, encode(earlier)), notes=())
            if every := allocations(payload.run)[1:]:
                self.report(started=every[-1].started)
        super().__init__(payload)

    def run_job(self) -> ExitStatus:
        self._slurm = SlurmClient(self.payload.environ)
        if job := self._progress.slurm_job:  # its first supervisor has died
            with log_failure("tell the nodes of the new supervisor"):
                ADOPTED.write(self.run, "")
            return self._follow(job)
        shape = shape_of(self.payload.spec, self.payload.environ)
        return self._step(shape) if shape.allocation else self._follow(self._submit(shape))

    def _srun(self, shape: ClusterShape, *flags: str) -> tuple[str, dict[str, str]]:
        """The bash lines, and the environment that they need."""
        spec = self.payload.spec.updated(nproc=self.payload.plan.nproc or shape.nproc)
        if not shape.allocation:  # Slurm keeps jobs apart, and calls the first GPU of each `0`
            spec = spec.updated(share_devices=True)
        env = environment.inherited(self.payload.environ)
        env |= task.payload_variable(replace(self.payload, spec=spec))
        return slurm.srun_script(shape.nnodes, [sys.executable, "-m", task.__name__], flags), env

    def _submit(self, shape: ClusterShape) -> str:
        lines, env = self._srun(shape)
        script = self.run.path / "job.sbatch"
        write_text(script, slurm.batch_file((), lines))
        request = slurm.read_request(self.payload.spec.options.sbatch)
        nproc = self.payload.plan.nproc or shape.nproc
        name, requeue = self.run.manifest().name, self.payload.spec.options.requeue
        flags = slurm.flags(request, name, shape.nnodes, nproc, requeue)
        log = slurm.literal(str(self.run.slurm_log))
        flags += ["--export=ALL", f"--output={log}", "--open-mode=truncate"]
        flags.append(f"--chdir={self.run.path}")  # the user's modules must not shadow the task's
        submitter = SlurmClient(slurm.outside_allocation(env), self.payload.spec.folder)
        job = submitter.submit(flags, str(script))
        self.report(state="queued", detail=slurm.waiting(job, ""), slurm_job=job)
        return job

    def _follow(self, job: str) -> ExitStatus:
        listing = SharedListing(self.run, self._slurm)
        last_seen, interval, due, cancelled = None, MIN_INTERVAL, 0.0, False
        known_until = 0.0  # only a later answer of squeue has any news
        while True:
            overdue = self._is_overdue(FOR_SCANCEL)
            ended = self.stopping.is_set() and have_ended(self.run, self.payload.plan.nnodes)
            if (latest := (self._check_nodes(), overdue)) != last_seen:
                last_seen, interval, known_until = latest, MIN_INTERVAL, time.time()
                due = min(due, time.monotonic() + interval)
            if time.monotonic() >= due:
                cancelled = cancelled or ((overdue or ended) and self._slurm.cancel(job))
                if answer := listing.newer_than(known_until):
                    due, known_until = time.monotonic() + interval, answer.time
                    interval = min(1.5 * interval, _MAX_INTERVAL)
                if answer and answer.jobs is not None:
                    found = answer.jobs.get(job) or SlurmJobState(self._slurm.accounted_state(job))
                    if found.state in (*slurm.ENDED, FORGOTTEN):
                        return self._batch_exit_status(job, found.state)
                    self._report_state(job, found)
            if self.stopping.is_set():
                time.sleep(_CHECK_EVERY)
            else:
                self.stopping.wait(max(_CHECK_EVERY, interval / 15))

    def _report_state(self, job: str, found: SlurmJobState) -> None:
        if found.state == "SUSPENDED":
            self.report(state="queued", detail=f"Slurm has suspended job {job}.")
        elif found.state in _WAITING or not self._progress.started:
            self.report(state="queued", detail=slurm.waiting(job, found.reason))
        elif found.state == "RUNNING" and self._progress.state == "queued":
            self.report(state="starting", detail="")
        self._report_requeues(job, is_waiting=found.state in _WAITING)

    def _report_requeues(self, job: str, is_waiting: bool) -> None:
        """The nodes know how long the job has waited, also while it had no supervisor."""
        if self.payload.spec.options.requeue and (every := allocations(self.run)):
            started = every[-1].started if every[1:] else self._progress.started
            ended = every if is_waiting else every[:-1]
            self.report(started=started, notes=describe_requeues(job, ended))

    def _check_nodes(self) -> object:
        """Report the job's start. Returns a value that changes when the job begins or ends."""
        codes = [report.exit_code for report in self.run.nodes().values()]
        if codes and not self._progress.started:
            self.report_start(self.payload.cold_because)
        return codes, size_of(self.run.slurm_log)

    def _is_overdue(self, reason: str = "") -> bool:
        """On Stop the nodes go first: Slurm's own SIGTERM would interrupt a rank that saves."""
        if self.stopping.is_set() and self._deadline == math.inf:
            # The run folder, since ranks may have started after the last check.
            grace = self.payload.spec.grace + _MARGIN if self.run.nodes() else 0
            self._deadline = time.monotonic() + grace
            with log_failure("ask the nodes to stop"):
                ABORT.write(self.run, reason)
        return time.monotonic() >= self._deadline

    def _batch_exit_status(self, job: str, state: str) -> ExitStatus:
        self._check_nodes()
        self._report_requeues(job, is_waiting=False)
        if state in (FORGOTTEN, "FAILED"):  # srun may have failed before the controller said why
            state = slurm.state_in_output(slurm_output(self.run), "JOB") or state
            state = "CANCELLED" if state == slurm.REQUEUED else state  # while it waited again
        if state in (FORGOTTEN, "FAILED"):  # the nodes have ended before Slurm had to end them
            state = self._announced_end() or state
        if failure := slurm_failure(self.run, job, state):
            return ExitStatus(1, failure)
        if state == "CANCELLED":
            by_others = "" if self.stopping.is_set() else f"Slurm job {job} was cancelled."
            return ExitStatus(-signal.SIGTERM, stopped=by_others)
        return ExitStatus(0) if state == "COMPLETED" else self._after_failure(f"Slurm job {job}")

    def _step(self, shape: ClusterShape) -> ExitStatus:
        """Stop ends the step through the run folder: the allocation is the user's."""
        if not shutil.which("srun", path=self.payload.environ.get("PATH")):
            raise LaunchError("There is no srun on this machine.")
        self.note(f"It runs in Slurm job {shape.allocation}, as this process does.")
        lines, env = self._srun(shape, *self._gpu_flags(str(shape.allocation)))
        self.report(state="queued", detail=f"Waiting for a step in Slurm job {shape.allocation}.")
        with self.run.slurm_log.open("ab") as log:
            step = subprocess.Popen(
                ["/bin/bash", "-c", lines],
                env={**env, variables.RUN: self.payload.path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        while step.poll() is None:
            self._check_nodes()
            if self._is_overdue():
                step.terminate()
            time.sleep(_CHECK_EVERY)
        self._check_nodes()
        state = self._announced_end() or slurm.state_in_output(slurm_output(self.run), "STEP")
        if failure := slurm_failure(self.run, str(shape.allocation), state or ""):
            return ExitStatus(1, failure)
        return self._after_failure("srun") if step.returncode else ExitStatus(0)

    def _announced_end(self) -> str:
        return "".join(each.end for each in allocations(self.run)[-1:])

    def _gpu_flags(self, job: str) -> list[str]:
        """A step that names no GPUs inherits the job's request, which may be for one task."""
        try:
            details = self._slurm.details(job)
        except LaunchError as error:
            self.note(f"The job may get only some of the GPUs, as scontrol failed: {error}")
            return []
        counts = slurm.allocated_gpus(details) or [0]
        if (fewest := min(counts)) < max(counts):
            self.note(
                f"The nodes of Slurm job {job} have {fewest} to {max(counts)} GPUs, and each must "
                "run as many ranks as the others. To use all GPUs, allocate with --gpus-per-node."
            )
        return [slurm.gres_flag(details, fewest)] if fewest else []

    def _after_failure(self, subject: str) -> ExitStatus:
        nnodes, status = self.payload.plan.nnodes, self.nodes_exit_status()
        if status.failure or have_ended(self.run, nnodes):
            return status
        if len(self.run.nodes()) == nnodes:
            message = f"{subject} ended, and not all of its nodes said how."
            advice = "A node went down, or its processes were killed, as for lack of memory."
            return ExitStatus(1, self._failure("node-failure", message, advice))
        advice = (
            f"Every node must see {self.run.path.parent} and {sys.executable}. Set NBLAUNCH_HOME "
            "to a folder that they share with this machine."
        )
        message = f"{subject} ended before all its nodes had started."
        return ExitStatus(1, self._failure("launch-error", message, advice))

    def _failure(self, kind: str, message: str, advice: str) -> Failure:
        output = slurm_output(self.run)
        message = " ".join([message, *output.splitlines()[:1]])
        return Failure(kind, message, advice, traceback=output)
