"""Slurm's own commands: submit a job, query its state, and requeue or cancel it."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nblaunch.errors import LaunchError
from nblaunch.launchers.slurm import parse_duration
from nblaunch.system.log import log_failure

FORGOTTEN = "FORGOTTEN"  # the controller drops a job some minutes after its end
_TIMEOUT = 120.0
# A user's defaults would hide a job from squeue, change its times, or make scancel ask.
_USER_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SLURM_TIME_FORMAT")
_CLOCK_FIELDS = "State:30,RestartCnt,PreemptTime:30,TimeLimit,TimeLeft,Reason"


@dataclass(frozen=True)
class SlurmJobState:
    state: str
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class AllocationClock:
    """What the controller knows of the end of a job's allocation."""

    state: str
    reason: str
    restarts: int
    was_preempted: bool
    time_limit: float  # in seconds; infinite if there is none
    seconds_left: float


@dataclass(frozen=True)
class SlurmClient:
    environ: Mapping[str, str]
    folder: str | None = None  # scripts know it as SLURM_SUBMIT_DIR

    def submit(self, flags: Sequence[str], script: str) -> str:
        answer = self._run("sbatch", "--parsable", *flags, script)
        job = "".join(answer.split()[-1:]).partition(";")[0]
        if not job.isdecimal():
            raise LaunchError(f"sbatch submitted no job. {answer}")
        return job

    def own_jobs(self) -> dict[str, SlurmJobState] | None:
        """All of the user's jobs that the controller still knows. None if it does not answer."""
        with log_failure("query Slurm", LaunchError):
            lines = self._squeue("--all", f"--user={os.getuid()}", "--format=%i|%T|%r")
            rows = (line.split("|", 2) for line in lines)
            return {row[0]: SlurmJobState(*row[1:]) for row in rows if len(row) == 3}
        return None

    def clock(self, job: str) -> AllocationClock | None:
        """None if the controller does not answer."""
        with log_failure("query Slurm", LaunchError, ValueError, IndexError):
            line = self._squeue(f"--Format={_CLOCK_FIELDS}", "-j", job)[-1]
            state, restarts, preempted, limit, left, reason = line.split(maxsplit=5)
            return AllocationClock(
                state=state,
                reason=reason,
                restarts=int(restarts),
                was_preempted=preempted[0].isdecimal(),
                time_limit=parse_duration(limit),
                seconds_left=parse_duration(left),
            )
        return None

    def details(self, job: str) -> str:
        return self._run("scontrol", "--details", "show", "job", job)

    def cancel(self, job: str) -> bool:
        with log_failure("cancel the Slurm job", LaunchError):
            self._run("scancel", job)
            return True
        return False

    def requeue(self, job: str) -> None:
        self._run("scontrol", "requeue", job)

    def accounted_state(self, job: str) -> str:
        with contextlib.suppress(LaunchError, IndexError):  # not every cluster keeps accounts
            return self._run("sacct", "-nXP", "--format=State", "-j", job).split()[0]
        return FORGOTTEN

    def _squeue(self, *flags: str) -> list[str]:
        return self._run("squeue", "--noheader", "--states=all", *flags).splitlines()

    def _run(self, *command: str) -> str:
        env = {k: v for k, v in self.environ.items() if not k.startswith(_USER_DEFAULTS)}
        try:
            done = subprocess.run(
                command,
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except FileNotFoundError:
            raise LaunchError(
                f"There is no {command[0]} on this machine. Run the notebook on a login node."
            ) from None
        except subprocess.TimeoutExpired:
            raise LaunchError(f"{command[0]} gave no answer in {_TIMEOUT:g} s.") from None
        if done.returncode:
            raise LaunchError(done.stderr.strip() or f"{command[0]} failed.")
        return done.stdout.strip()
