"""Announces a job's end to its ranks, and follows the checkpoint that they then save."""

import time

from nblaunch.store.events import CanSave, RankEvents, SavedBeforeEnd
from nblaunch.store.folder import RunFolder
from nblaunch.store.requests import END, EndRequest


def announce_end(run: RunFolder) -> None:
    if not END.is_made(run):
        END.write(run, EndRequest(serial=time.time_ns() // 1000))


def can_save(ranks: RankEvents) -> bool:
    return bool(ranks.last(CanSave))


def last_save(ranks: RankEvents) -> SavedBeforeEnd | None:
    """None until every rank has answered the announcement. An answer with an error comes first."""
    answers = ranks.last(SavedBeforeEnd)
    if not answers or len(answers) < len(ranks.latest()):
        return None
    return max(answers.values(), key=lambda answer: bool(answer.error))


def describe_save(ranks: RankEvents) -> str:
    """A sentence for the message of a job whose end was announced. Empty if it cannot save."""
    if save := last_save(ranks):
        failed = f"Its checkpoint of step {save.step} failed: {save.error}"
        return failed if save.error else f"It saved a checkpoint at step {save.step}."
    return "It could not save a last checkpoint in time." if can_save(ranks) else ""
