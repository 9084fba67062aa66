"""Finds Python's tracebacks and faulthandler's stacks in text, and the user's own line in them."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

_MESSAGE_LINES = 30  # text alone does not show where a message of several lines ends
_START = "Traceback (most recent call last):"
_LINKS = ("During handling of the above exception", "The above exception was the direct cause")
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception|Interrupt)(?:: |:?$)")
_LOGGED = re.compile(r"\[?[WEI]\d{3,4} \d\d:|\[?\d{4}-\d\d-\d\d |Exception ignored")
_FRAME = re.compile(r'[ |]{0,40}File "([^"]{1,4096})", line (\d{1,9}),?(?: in (.*))?')
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x|Stack \(most recent call first)", re.M)
_NOT_THE_USERS = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python\d|^<(?:frozen|string)|/bin/[\w-]+$"
    r"|/nblaunch/(?:\w+/__\w+__|(?:client|engines|rank|shipping|spec|store|supervisor)/[\w/]+)\.py$"
    r"|/cloudpickle/|/nest_asyncio2|/torch/(?:_\w+|autograd|distributed|nn|optim|utils)/"
)


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str
    source: str = ""

    @property
    def is_users(self) -> bool:
        return not _NOT_THE_USERS.search(self.path)

    def __str__(self) -> str:
        source = self.source
        if not source and os.path.isfile(self.path):  # faulthandler prints no source
            source = linecache.getline(self.path, self.line).strip()
        return f"{os.path.basename(self.path)}:{self.line}" + (source and f": {source[:200]}")


@dataclass
class Chain:
    """An exception, after those that led to it."""

    start: int  # the lines of the text that it takes up
    end: int
    messages: list[str] = field(default_factory=list)


def chains(lines: Sequence[str]) -> list[Chain]:
    """The exceptions in some output, with a traceback or without."""
    found: list[Chain] = []
    in_frames = linked = False
    room = 0
    for number, line in enumerate(lines):
        starts = line.endswith(_START)
        if line.startswith(_LINKS):
            linked, room = True, 0
            continue
        if starts or (not in_frames and _EXCEPTION.match(line)):
            # A DataLoader quotes its worker's traceback inside its own message.
            if not (found and (linked or line.startswith("Original "))):
                found.append(Chain(number, number))
            in_frames, linked, room = True, False, 0
        if in_frames and not starts and line[:1].strip():
            found[-1].messages.append(line)
            in_frames, room = False, _MESSAGE_LINES
        elif room and not _LOGGED.match(line):
            found[-1].messages[-1] += "\n" + line
            room -= 1
        elif not in_frames:
            room = 0
            continue
        found[-1].end = number + 1
    ignored = {n + 1 for n, line in enumerate(lines) if line.startswith("Exception ignored")}
    return [chain for chain in found if chain.messages and chain.start not in ignored]


def frames(text: str) -> list[Frame]:
    """The frames of a traceback or a stack, in the order printed."""
    lines = text.split("\n")
    found = []
    for line, after in zip(lines, [*lines[1:], ""], strict=True):
        if match := _FRAME.match(line):
            is_source = after.lstrip("| ") != after and after.count("  ", 0, 12) > 1
            source = after.lstrip("| ") if is_source and not _FRAME.match(after) else ""
            found.append(Frame(match[1], int(match[2]), match[3] or "", source))
    return found


def threads(dump: str) -> list[str]:
    """Each thread's part of a faulthandler dump. The main thread comes last."""
    return _THREAD.split(dump)[1:]


def users_frame(innermost_first: Iterable[Frame]) -> Frame | None:
    return next((frame for frame in innermost_first if frame.is_users), None)
