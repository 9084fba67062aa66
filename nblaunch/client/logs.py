"""A job's logs as a terminal would show them, with the streams in the order they were written."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from nblaunch.readers.terminal import Terminal
from nblaunch.store.files import CHUNK, Tail, size_of
from nblaunch.store.folder import RunFolder

_BUDGET = 1 << 20  # bytes that one refresh of a window reads, over all streams
_BYTES_A_LINE = 400


@dataclass
class _Stream:
    tail: Tail
    terminal: Terminal


class _Interleaved:
    """Terminals for some streams, and whose turn each run of lines was."""

    def __init__(self, run: RunFolder, streams: Sequence[str] | None, lines: int | None) -> None:
        self._run, self._chosen, self._lines = run, streams, lines
        self._streams: dict[str, _Stream] = {}
        self._turns: deque[tuple[_Stream, str, int, int]] = deque(maxlen=lines)

    def lines(self, colour: bool = False) -> list[tuple[str, str]]:
        """Pairs of a stream and a line."""
        return list(islice(self._backwards(colour), self._lines))[::-1]

    def _backwards(self, colour: bool) -> Iterator[tuple[str, str]]:
        shown: dict[str, list[str]] = {}
        for stream, name, start, end in reversed(self._turns):
            if stream is self._streams[name]:
                if name not in shown:
                    shown[name] = stream.terminal.lines(colour)
                dropped = stream.terminal.rows - len(shown[name])
                rows = shown[name][max(0, start - dropped) : max(0, end - dropped)]
                yield from ((name, row) for row in reversed(rows))

    def _names(self) -> Sequence[str]:
        return self._run.streams() if self._chosen is None else self._chosen

    def _open(self, name: str, offset: int) -> None:
        tail = Tail(self._run.log(name), max(0, offset - 1))
        if offset:  # begin at a whole line, or at a redraw of a bar, if one is near
            ahead = tail.read(4 * _BYTES_A_LINE)
            tail.offset = offset + max(0, ahead.find(b"\n" if b"\n" in ahead[:-1] else b"\r"))
        self._streams[name] = _Stream(tail, Terminal(self._lines))

    def _replay(self, since: int) -> None:
        for turn in Tail(self._run.log_order, since).records():
            if turn.get("stream") in self._streams:
                self._feed(turn["stream"], turn["size"])

    def _feed(self, name: str, size: int) -> bool:
        stream = self._streams[name]
        start, offset = stream.terminal.rows, stream.tail.offset
        while stream.tail.offset < size and (
            data := stream.tail.read(min(CHUNK, size - stream.tail.offset))
        ):
            stream.terminal.feed(data)
        if stream.terminal.rows > start:
            self._turns.append((stream, name, start, stream.terminal.rows))
        return stream.tail.offset > offset

    def _unfinished_last(self, names: Sequence[str]) -> list[str]:
        """The record lacks the turn that is still going on: that of the newest file."""
        paths = {name: self._run.log(name) for name in names}
        return sorted(names, key=lambda n: paths[n].stat().st_mtime_ns if paths[n].exists() else 0)


class LogWindow(_Interleaved):
    """The last lines, kept current at a cost that does not grow with the logs."""

    def __init__(self, run: RunFolder, streams: Sequence[str] | None = None, lines: int = 200):
        super().__init__(run, streams, lines)
        self._most = lines * _BYTES_A_LINE

    def refresh(self) -> bool:
        """Whether anything is new."""
        first = not self._streams
        sizes = {name: size_of(self._run.log(name)) for name in self._names()}
        behind = {
            name: size
            for name, size in sizes.items()
            if size > (self._streams[name].tail.offset if name in self._streams else 0)
        }
        share = max(4 * _BYTES_A_LINE, min(self._most, _BUDGET // max(1, len(behind))))
        for name, size in behind.items():
            if name not in self._streams or size - self._streams[name].tail.offset > share:
                self._open(name, max(0, size - share))
        if first and len(behind) > 1:
            self._replay(max(0, size_of(self._run.log_order) - CHUNK // 8))
        for name in self._unfinished_last(list(behind)):
            self._feed(name, behind[name])
        return bool(behind)


class _Text(_Interleaved):
    """All that lies in the last `reach` bytes of each stream, with no line cut short."""

    def __init__(self, run: RunFolder, streams: Sequence[str], reach: int) -> None:
        super().__init__(run, streams, None)
        for name in streams:
            self._open(name, max(0, size_of(run.log(name)) - reach))
        if len(streams) > 1:
            self._replay(0)
        for name in self._unfinished_last(streams):
            self._feed(name, size_of(run.log(name)))


def read_logs(run: RunFolder, rank: int | None, tail: int | None) -> str:
    """One rank's own text, or every stream's lines, each behind its stream's name."""
    streams = run.streams() if rank is None else [f"rank-{rank}"]
    largest = max((size_of(run.log(name)) for name in streams), default=0)
    reach = largest if tail is None else (tail + 1) * _BYTES_A_LINE
    lines = _Text(run, streams, reach).lines()
    while tail is not None and len(lines) <= tail and reach < largest:
        reach *= 8
        lines = _Text(run, streams, reach).lines()
    if tail is not None:
        lines = lines[-tail:] if tail else []
    if rank is None:
        return "".join(f"[{label(stream)}] {line}\n" for stream, line in lines)
    finished = Tail(run.log(streams[0]), max(0, largest - 1)).read(1) == b"\n"
    return "\n".join(line for _, line in lines) + ("\n" if lines and finished else "")


def label(stream: str) -> str:
    """`rank 3`; `launcher` and `script` on node 0, and `launcher 1` on node 1."""
    return (stream if stream.startswith("rank") else stream.removesuffix("-0")).replace("-", " ")
