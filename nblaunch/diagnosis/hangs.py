"""Says what a hang was: as a job's failure, or as a note after a restart."""

from nblaunch.diagnosis.stacks import name_ranks, users_stack
from nblaunch.errors import Failure
from nblaunch.store.hangs import Hang

_MAX_STACKS = 8
_ADVICE = (
    "Look at the rank that differs, if one does. If the job was only busy, as with a long "
    "evaluation, raise --hang-timeout."
)


def hang_failure(hang: Hang) -> Failure:
    """Its traceback has each distinct stack once, the rarest first."""
    by_stack: dict[str, list[int]] = {}
    for rank, dump in sorted(hang.stacks.items()):
        by_stack.setdefault(users_stack(dump), []).append(rank)
    shown = sorted(by_stack, key=lambda stack: len(by_stack[stack]))[:_MAX_STACKS]
    traceback = "\n\n".join(f"{name_ranks(by_stack[stack])}:\n{stack}" for stack in shown)
    return Failure("hang", f"The job {_silence(hang)}.\n{hang.diagnosis}", _ADVICE, traceback)


def restart_note(hang: Hang) -> str:
    attempt = f"Attempt {hang.attempt + 1}"
    return f"{attempt} hung: it {_silence(hang)}, so the ranks were restarted.\n{hang.diagnosis}"


def _silence(hang: Hang) -> str:
    after = "" if hang.step is None else f" after step {hang.step:,}"
    return f"made no progress for {hang.seconds:g} s{after}"
