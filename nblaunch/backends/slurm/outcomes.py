"""Tells the user why Slurm has cut a job's allocations short, and what was saved."""

from collections.abc import Sequence
from dataclasses import replace

from nblaunch.backends.notifying import notify_end
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.slurm.allocations import (
    MAX_WITHOUT_PROGRESS,
    SlurmAllocation,
    allocations,
    is_stopped,
    slurm_output,
)
from nblaunch.diagnosis.evidence import find_cause
from nblaunch.errors import Failure
from nblaunch.launchers import slurm
from nblaunch.store.announcing import describe_save
from nblaunch.store.events import RankEvents
from nblaunch.store.folder import RunFolder

_SENDING_TIME = 30.0  # seconds. The sender ends with the allocation
_NO_PROGRESS_ADVICE = (
    "The program must save a checkpoint in each allocation, and resume from it. Use Trainer, "
    "Lightning, or cfg.restore and cfg.save; save more often; or ask for more --time."
)


def slurm_failure(run: RunFolder, job: str, state: str) -> Failure | None:
    """The failure of a job that has ended in this state, if the program is not its cause."""
    every = allocations(run)
    if every and every[-1].gave_up:
        cause = every[-1].end or every[-2].end
        message = (
            f"Slurm job {job} {slurm.describe_end(cause)}, and is not run again: none of its last "
            f"{MAX_WITHOUT_PROGRESS} allocations has saved a later step, or has begun at one."
        )
        return Failure("no-progress", message, _NO_PROGRESS_ADVICE)
    if not (failure := slurm.failure(job, state)):
        return None
    sentences = [failure.message, describe_save(RankEvents(run).refresh())]
    sentences += [f"It could not be requeued: {e}" for a in every[-1:] if (e := a.requeue_error)]
    return replace(failure, message=" ".join(filter(None, sentences)))


def describe_requeues(job: str, ended: Sequence[SlurmAllocation]) -> tuple[str, ...]:
    """A note on the allocations after which the job was requeued, if there are any."""
    if not ended:
        return ()
    times = f"{len(ended)} times" if ended[1:] else "once"
    cause = f" The last time, it {slurm.describe_end(ended[-1].end)}."
    known = ended[-1].end in slurm.REQUEUED_AFTER
    return (f"Slurm job {job} has been requeued {times}.{cause * known}",)


def notify_outcome(payload: JobPayload, job: str, code: int) -> None:
    """On node 0, in place of a supervisor. Nothing is sent of a job that goes on."""
    run, last = payload.run, allocations(payload.run)[-1]
    requeued = last.end in (*slurm.REQUEUED_AFTER, slurm.REQUEUED) and payload.spec.options.requeue
    if requeued and not last.gave_up and not last.requeue_error:
        return
    state = last.end or slurm.state_in_output(slurm_output(run), "JOB") or ""
    nodes = run.nodes().values()
    code = code or next((node.exit_code for node in nodes if node.exit_code), 0)
    failure = slurm_failure(run, job, state) if code else None
    if code and not failure and (state == "CANCELLED" or is_stopped(run)):
        notify_end(payload, "stopped", wait=_SENDING_TIME)
        return
    failure = failure or next((node.failure for node in nodes if node.failure), None)
    if code and not failure:
        failure = find_cause(run, run.launched_plan() or payload.plan, code)
    notify_end(payload, "failed" if failure else "succeeded", failure, wait=_SENDING_TIME)
