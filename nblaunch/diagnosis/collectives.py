"""The line below a rank's stack that names its unfinished collective, and its use in a hang."""

import math
import re
from collections.abc import Mapping

from nblaunch.compat.flight_recorder import Collective
from nblaunch.diagnosis.stacks import explain, name_ranks
from nblaunch.diagnosis.tracebacks import StackFrame, first_user_frame
from nblaunch.spec.problems import count

PREFIX = "Unfinished collective: "
NONE, UNKNOWN = "none", "not known"
_LINE = re.compile(rf"^{PREFIX}(.*)\n", re.MULTILINE)
_MAX_SENTENCES = 4
_TYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
}


def describe(collective: Collective) -> str:
    """As in `all_reduce of 1,024 float32 values (number 7), begun at train.py:20: …`."""
    text = collective.name
    if inputs := collective.inputs:
        types = {_TYPES.get(name, name.lower()) for name, _ in inputs}
        noun = f"{types.pop() if len(types) == 1 else ''} value".strip()
        text += f" of {count(sum(math.prod(shape) for _, shape in inputs), noun)}"
    group = collective.group != "0" and f"process group {collective.group}"
    number = collective.number is not None and f"number {collective.number:,}"
    if place := " in ".join(part for part in (number, group) if part):
        text += f" ({place})"
    line = first_user_frame(StackFrame(*frame) for frame in collective.frames)
    return f"{text}, begun at {line}" if line else text


def answer_in(dump: str) -> str | None:
    """What the rank has said: a collective's description, NONE or UNKNOWN."""
    answers = _LINE.findall(dump)
    return answers[-1] if answers else None


def awaits_answer(dump: str) -> bool:
    """A rank that will add the line has the thread which does so in its dump."""
    return "/nblaunch/rank/flight_recorder.py" in dump and answer_in(dump) is None


def collective_in(dump: str) -> str:
    """Empty if there is none, or if that is not known."""
    answer = answer_in(dump)
    return "" if answer is None or answer in (NONE, UNKNOWN) else answer


def explain_hang(stacks: Mapping[int, str]) -> str:
    """Where the ranks are, and then the collective that each is in, if any rank is in one."""
    answers: dict[str, list[int]] = {}
    for rank in sorted(stacks):
        if (answer := answer_in(stacks[rank])) not in (None, UNKNOWN):
            answers.setdefault(str(answer), []).append(rank)
    if answers.keys() <= {NONE}:
        return explain(stacks)
    ordered = sorted(answers, key=lambda answer: (answer == NONE, -len(answers[answer])))
    shown = ordered[:1] + ordered[1:][1 - _MAX_SENTENCES :]  # the most common, and the rarest
    sentences = [_sentence(answer, answers[answer]) for answer in shown]
    if others := [rank for answer in ordered if answer not in shown for rank in answers[answer]]:
        sentences.append(_sentence("another collective", others))
    # Ranks at one line of the program may be in different collectives.
    where = explain(stacks, may_agree=len(answers) == 1)
    return f"{where}\n{' '.join(sentences)}"


def _sentence(answer: str, ranks: list[int]) -> str:
    verb = "is" if len(ranks) == 1 else "are"
    return f"{name_ranks(ranks)} {verb} in {'no collective' if answer == NONE else answer}."
