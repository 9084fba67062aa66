"""Reads metrics and progress from one process's raw output, however its bytes are split."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from nblaunch.readers import bars
from nblaunch.readers.axis import Axis, Point
from nblaunch.readers.lines import read_bar_text, read_line
from nblaunch.readers.terminal import ESCAPE

LONGEST = 1 << 16  # bytes of a line that are read
_WRAPPED = " " * 20  # Rich wraps a bar's metrics within their column
# A line that has none of these is never decoded, which makes ordinary output nearly free.
_WORDS = ("loss", "step", "iter", "epoch", "batch", "update")
_HINTS = [hint.encode() for hint in (*_WORDS, "it/s", "s/it", "━", _WRAPPED, 'file "')]
_FRAME = re.compile(r'  File "[^"]{1,999}", line \d')
_SOURCE = re.compile(r"(?:\[\w{1,20}\]:)*    ")
_UP = "\x1b[A"  # tqdm moves back up after it draws a nested bar


class OutputReader:
    def __init__(self, patterns: Sequence[str] = (), merged: bool = False) -> None:
        self.axis = Axis(merged)
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._unfinished = bytearray()
        self._offset = 0  # of the first byte that `_unfinished` holds
        self._source_at = self._wrapped_at = -1  # where the line after a frame, or a bar, starts
        self._last_bar: bars.Bar | None = None
        self._peeked_at = -1  # where a line starts whose bar has been read already

    def feed(self, data: bytes) -> list[Point]:
        whole, end, rest = data.replace(b"\r", b"\n").rpartition(b"\n")
        if end:
            first, _, others = (whole + end).partition(b"\n")
            self._lines(bytes(self._unfinished) + first[:LONGEST] + end + others)
            self._unfinished.clear()
        self._unfinished += rest[: LONGEST - len(self._unfinished)]
        if (
            b"]" in rest
            and len(self._unfinished) < bars.LONGEST
            and self._peeked_at != self._offset
        ):
            self._peek()
        return self.axis.take()

    def finish(self) -> list[Point]:
        """The process has ended. What is fed after this is from one that took its place."""
        points = self.feed(b"\n")
        self.axis.restart()
        return points + self.axis.take()

    def _lines(self, data: bytes) -> None:
        for start, end in _candidates(data, (b"\n",) if self._patterns else _HINTS):
            raw = data[start : min(end, start + LONGEST)].decode(errors="replace")
            if end - start >= LONGEST:
                raw = raw.rpartition(" ")[0]  # or a number could lose its last digits
            self._line(raw, self._offset + start, self._offset + end + 1)
        self._offset += len(data)

    def _line(self, raw: str, start: int, after: int) -> None:
        line = _visible(raw)
        if 'File "' in line and _FRAME.search(line):
            self._source_at = after
        elif start == self._source_at and _SOURCE.match(line):
            return
        elif start == self._wrapped_at and self._last_bar and line.startswith(_WRAPPED):
            postfix = f"{self._last_bar.postfix.rstrip()} {line.strip()}"[: bars.LONGEST // 4]
            self._last_bar, self._wrapped_at = replace(self._last_bar, postfix=postfix), after
            self._bar(self._last_bar, nested=False)
        else:
            if bar := bars.find_bar(line):
                self._last_bar, self._wrapped_at = bar, after if "━" in line else -1
                if start != self._peeked_at:
                    self._bar(bar, nested=_UP in raw.rpartition("]")[2])
                line = line[bar.end :]
            if line and (reading := read_line(line, self._patterns)):
                self.axis.line(reading)

    def _peek(self) -> None:
        """Nothing ends a tqdm bar's line until its next redraw, which can be minutes away."""
        line = _visible(self._unfinished.decode(errors="replace"))
        bar = bars.find_bar(line)
        if bar and "━" not in line and "/step" not in line and self.axis.follows(bar):
            self._bar(bar, nested=False)
            self._peeked_at = self._offset

    def _bar(self, bar: bars.Bar, nested: bool) -> None:
        reading = read_bar_text(f"{bar.description} | {bar.postfix}", self._patterns)
        self.axis.bar(bar, reading, nested)


def _visible(raw: str) -> str:
    return ESCAPE.sub("", raw) if "\x1b" in raw else raw


def _candidates(data: bytes, hints: Sequence[bytes]) -> list[tuple[int, int]]:
    """The start and end of each line that holds a hint."""
    lower, found = data.lower(), {}
    for hint in hints:
        position = lower.find(hint)
        while position >= 0:
            end = lower.find(b"\n", position)
            if end not in found:
                found[end] = lower.rfind(b"\n", 0, position) + 1
            position = lower.find(hint, end + 1)
    return sorted((start, end) for end, start in found.items())
