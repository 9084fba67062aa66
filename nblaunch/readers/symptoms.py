"""What the end of one process's output says went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nblaunch.readers.kinds import KINDS, Kind, classify
from nblaunch.readers.tracebacks import chains, frames, threads, users_frame

RECENT = 30  # lines; a process that went on for longer after an error had handled it
_FATAL = "Fatal Python error: "
_ROLES = ("cause", "wait", "echo", "noise")


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    message: str
    traceback: str = ""
    line: str = ""


def raised(message: str, traceback: str) -> Symptom:
    """The symptom of an exception that a rank reported itself."""
    found = chains(traceback.split("\n"))
    messages = found[0].messages if found else []
    if len(messages) < 2:
        messages = [message or "".join(messages)]
    return _exception(messages, traceback)


def printed(lines: Sequence[str], merged: bool = False) -> Symptom | None:
    """The error that some output ends with. Of several ranks' merged output, the first cause."""
    found = chains(lines)
    if not merged:
        found = [chain for chain in found[-1:] if chain.end > len(lines) - RECENT]
    symptoms = [_exception(c.messages, "\n".join(lines[c.start : c.end])) for c in found]
    if merged or not found:
        inside = {number for chain in found for number in range(chain.start, chain.end)}
        rest = [line for number, line in enumerate(lines) if number not in inside]
        symptoms += _remarks(rest if merged else rest[-RECENT:])
    return min(symptoms, key=lambda symptom: _ROLES.index(symptom.kind.role), default=None)


def crashed(lines: Sequence[str]) -> Symptom | None:
    """The crash that faulthandler reported, by its cause if the lines before it give one."""
    start = next((n for n, line in enumerate(lines) if _FATAL in line), None)
    if start is None:
        return None
    dump = "\n".join(line for line in lines[start:] if not line.startswith("Extension modules"))
    parts = sorted(threads(dump), key=lambda part: part.startswith("Current"))[::-1]
    frame = users_frame(frame for part in parts for frame in frames(part))
    what = lines[start].partition(_FATAL)[2]
    kind, message = KINDS["signal"], f"Crashed: {what}."
    if what == "Segmentation fault":
        kind, message = KINDS["segfault"], "Crashed with a segmentation fault (SIGSEGV)."
    elif what == "Aborted":
        message = "Aborted (SIGABRT)."
        for remark in _remarks(lines[max(0, start - 3 * RECENT) : start]):  # C++ stacks are long
            if remark.kind.role != "noise":
                kind, message = remark.kind, remark.message
    return Symptom(kind, message, dump.strip(), str(frame or ""))


def _exception(messages: list[str], traceback: str) -> Symptom:
    known = [(kind, message) for message in messages if (kind := classify(message))]
    causes = [pair for pair in known if pair[0].role == "cause"]
    plain = [message for message in messages if not classify(message)]
    if causes:
        kind, message = min(causes, key=lambda pair: list(KINDS).index(pair[0].slug))
    elif plain and plain[0] is messages[0]:
        kind, message = KINDS["exception"], plain[-1]
    else:
        kind, message = known[0]
        if kind.role == "noise":  # a warning that merely followed the message
            kind = KINDS["exception"]
    if kind.slug == "exception":
        message = message.partition("\nOriginal Traceback")[0]
    # The frames that led to this message, not to a later one of the chain.
    before = traceback.rpartition("\n" + message.partition("\n")[0])[0] or traceback
    frame = users_frame(frames(before)[::-1]) or users_frame(frames(traceback)[::-1])
    return Symptom(kind, message.strip(), traceback.strip("\n"), str(frame or ""))


def _remarks(lines: Sequence[str]) -> list[Symptom]:
    """A known failure among lines that are no Python exception, if there is one."""
    text = "\n".join(line for line in lines if "Warning: " not in line or "destroy_" in line)
    if (kind := classify(text)) and (match := kind.search(text)):
        line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
        return [Symptom(kind, line.strip(), "\n".join(lines[-RECENT:]))]
    return []
