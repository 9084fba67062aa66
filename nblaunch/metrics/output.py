"""Reads metrics and progress from one process's raw output, however its bytes are split."""

import re
from collections.abc import Sequence
from dataclasses import replace

from nblaunch.metrics import bars
from nblaunch.metrics.axis import MetricPoint, StepAxis
from nblaunch.metrics.lines import parse_bar_text, parse_line
from nblaunch.metrics.patterns import MetricPattern
from nblaunch.store.terminal import ESCAPE

MAX_LENGTH = 1 << 16  # bytes of a line that are read
_WRAPPED = " " * 20  # Rich wraps a bar's metrics within their column
# A line that has none of these is never decoded, which makes ordinary output nearly free.
_WORDS = ("loss", "step", "iter", "epoch", "batch", "update")
_HINTS = [hint.encode() for hint in (*_WORDS, "it/s", "s/it", "━", _WRAPPED, 'file "')]
_FRAME = re.compile(r'  File "[^"]{1,999}", line \d')
_SOURCE = re.compile(r"(?:\[\w{1,20}\]:)*    ")
_UP = "\x1b[A"  # tqdm moves back up after it draws a nested bar


class OutputReader:
    """`merged` says that the stream holds the output of several ranks."""

    def __init__(self, patterns: Sequence[MetricPattern] = (), merged: bool = False) -> None:
        self.axis = StepAxis(merged)
        self._patterns = patterns
        self._unfinished = bytearray()
        self._offset = 0  # of the first byte that `_unfinished` holds
        self._source_at = self._wrapped_at = -1  # where the line after a frame, or a bar, starts
        self._last_bar: bars.ParsedBar | None = None
        self._peeked_at = -1  # where a line starts whose bar has been read already

    def feed(self, data: bytes) -> list[MetricPoint]:
        lines, end, rest = data.replace(b"\r", b"\n").rpartition(b"\n")
        if end:
            first, _, others = (lines + end).partition(b"\n")
            self._read_lines(bytes(self._unfinished) + first[:MAX_LENGTH] + end + others)
            self._unfinished.clear()
        self._unfinished += rest[: MAX_LENGTH - len(self._unfinished)]
        may_be_bar = b"]" in rest and len(self._unfinished) < bars.MAX_LENGTH
        if may_be_bar and self._peeked_at != self._offset:
            self._peek()
        return self.axis.take_points()

    def finish(self) -> list[MetricPoint]:
        """Returns an ended process's last points. Later data is from the process that follows."""
        points = self.feed(b"\n")
        self.axis.restart()
        return points + self.axis.take_points()

    def _read_lines(self, data: bytes) -> None:
        for start, end in _candidate_lines(data, (b"\n",) if self._patterns else _HINTS):
            raw = data[start : min(end, start + MAX_LENGTH)].decode(errors="replace")
            if end - start >= MAX_LENGTH:
                raw = raw.rpartition(" ")[0]  # or a number could lose its last digits
            self._read_line(raw, self._offset + start, self._offset + end + 1)
        self._offset += len(data)

    def _read_line(self, raw: str, start: int, after: int) -> None:
        line = _without_escapes(raw)
        if 'File "' in line and _FRAME.search(line):
            self._source_at = after
        elif start == self._source_at and _SOURCE.match(line):
            return
        elif start == self._wrapped_at and self._last_bar and line.startswith(_WRAPPED):
            postfix = f"{self._last_bar.postfix.rstrip()} {line.strip()}"[: bars.MAX_LENGTH // 4]
            self._last_bar, self._wrapped_at = replace(self._last_bar, postfix=postfix), after
            self._read_bar(self._last_bar, nested=False)
        else:
            if bar := bars.find_bar(line):
                self._last_bar, self._wrapped_at = bar, after if "━" in line else -1
                if start != self._peeked_at:
                    self._read_bar(bar, nested=_UP in raw.rpartition("]")[2])
                line = line[bar.end :]
            if line and (parsed := parse_line(line, self._patterns)):
                self.axis.add_line(parsed)

    def _peek(self) -> None:
        """Reads a tqdm bar whose line has no end yet: its next redraw can be minutes away."""
        line = _without_escapes(self._unfinished.decode(errors="replace"))
        bar = bars.find_bar(line)
        if bar and "━" not in line and "/step" not in line and self.axis.is_training_bar(bar):
            self._read_bar(bar, nested=False)
            self._peeked_at = self._offset

    def _read_bar(self, bar: bars.ParsedBar, nested: bool) -> None:
        parsed = parse_bar_text(f"{bar.description} | {bar.postfix}", self._patterns)
        self.axis.add_bar(bar, parsed, nested)


def _without_escapes(raw: str) -> str:
    return ESCAPE.sub("", raw) if "\x1b" in raw else raw


def _candidate_lines(data: bytes, hints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Returns the start and end of each line that holds a hint."""
    lower, found = data.lower(), {}
    for hint in hints:
        position = lower.find(hint)
        while position >= 0:
            end = lower.find(b"\n", position)
            if end not in found:
                found[end] = lower.rfind(b"\n", 0, position) + 1
            position = lower.find(hint, end + 1)
    return sorted((start, end) for end, start in found.items())
