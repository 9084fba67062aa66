"""What the end of one process's output says went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nblaunch.readers.kinds import KINDS, Kind, classify
from nblaunch.readers.tracebacks import chains, frames, threads, users_frame

RECENT = 30  # lines; a process that went on for longer after an error had handled it
_MESSAGE_LINES = 8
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
        found = [c for c in found[-1:] if c.end - c.messages[-1].count("\n") > len(lines) - RECENT]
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
    """The most telling of a chain of exceptions, the latest of equals.

    An echo that is raised while handling an error leaves that error the cause, and an error that
    is raised while handling an echo is an echo too.
    """
    chain = [(_kind_of(message), message) for message in messages]
    order = list(KINDS.values())
    causes = [link for link in reversed(chain) if link[0].role == "cause"]
    kind, message = min(causes, key=lambda link: order.index(link[0]), default=chain[0])
    if kind.slug == "exception" and chain[0][0].role != "cause":
        kind, message = chain[0]
    # The frames that led to this message, not to a later one of the chain.
    before = traceback.rpartition("\n" + message.partition("\n")[0])[0] or traceback
    frame = users_frame(frames(before)[::-1]) or users_frame(frames(traceback)[::-1])
    message = "\n".join(message.strip().split("\n")[:_MESSAGE_LINES])
    return Symptom(kind, message, traceback.strip("\n"), str(frame or ""))


def _kind_of(message: str) -> Kind:
    kind = classify(message)
    if kind and kind.role != "cause":  # its later lines may be another process's
        kind = classify(message.partition("\n")[0])
    return kind or KINDS["exception"]


def _remarks(lines: Sequence[str]) -> list[Symptom]:
    """A known failure among lines that are no Python exception, if there is one."""
    text = "\n".join(line for line in lines if "Warning: " not in line or "destroy_" in line)
    if (kind := classify(text)) and (match := kind.search(text)):
        line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
        return [Symptom(kind, line.strip(), "\n".join(lines[-RECENT:]))]
    return []
