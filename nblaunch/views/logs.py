"""The last lines of a job's output: by rank, in colour, with identical lines folded."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nblaunch.client.job import Job
from nblaunch.client.logs import LogWindow
from nblaunch.readers.stacks import rank_ranges
from nblaunch.readers.terminal import Span, spans
from nblaunch.store.events import Life
from nblaunch.views.markup import Html, join, tag

ROWS = 200
CHARACTERS = 40_000  # in all rows together
ALL, LAUNCHER = "all", "launcher"
_EFFECTS = ("bold", "dim", "italic", "underline")


@dataclass
class Row:
    text: str
    streams: list[str]

    @property
    def source(self) -> str:
        """`0-7` for ranks, else `launcher` or `script`."""
        kind = self.streams[0].rpartition("-")[0]
        if kind != "rank":
            return kind
        if len(self.streams) == 1:
            return self.streams[0].removeprefix("rank-")
        label = rank_ranges(int(stream.removeprefix("rank-")) for stream in self.streams)
        return label if len(label) <= 11 else f"{len(self.streams):,} ranks"


def folded(lines: Iterable[tuple[str, str]]) -> list[Row]:
    """One row for a line that several ranks wrote. Each rank's own lines stay in their order."""
    rows: list[Row] = []
    places: dict[tuple[str, str], list[int]] = {}  # of the rows with some kind of stream and text
    reached: dict[str, int] = {}
    for stream, text in lines:
        alike = places.setdefault((stream.rpartition("-")[0], text), [])
        index = bisect.bisect_right(alike, reached.get(stream, -1))
        if index == len(alike):
            alike.append(len(rows))
            rows.append(Row(text, []))
        reached[stream] = alike[index]
        rows[alike[index]].streams.append(stream)
    return rows


class LogPane:
    """Follows the streams that the user picked: `all`, `launcher`, `node-N` or `rank-N`."""

    def __init__(self, job: Job, choice: str = ALL, lives: Sequence[Life] = ()) -> None:
        self.choice = choice
        self._mask = job.mask
        streams = _streams(choice, lives)
        writers = len(streams) if streams else job.plan.world_size or 1
        # Many ranks that say the same are one row, so more lines are read than are shown.
        self._window = LogWindow(job.run, streams, lines=min(max(ROWS, 8 * writers), 8192))
        self._line = functools.lru_cache(2 * ROWS)(functools.partial(_line, mask=job.mask))
        self._rows: list[Row] = []
        self._hidden: tuple[str, ...] = ()

    def refresh(self, with_launcher: bool = True) -> bool:
        """Whether the rows have changed. `with_launcher` matters only when all are shown."""
        hidden = () if with_launcher or self.choice != ALL else (LAUNCHER,)
        if changed := self._window.refresh() or hidden != self._hidden:
            lines = self._window.lines(colour=True)
            self._rows = _last(folded(line for line in lines if not line[0].startswith(hidden)))
            self._hidden = hidden
        return changed

    def html(self, rows: int = ROWS) -> Html:
        shown = self._rows[-rows:]
        sources = [row.source for row in shown]
        width = max(map(len, sources), default=0)
        lines = (
            _gutter(source.rjust(width)) + self._line(row.text)
            for source, row in zip(sources, shown, strict=True)
        )
        markup = Html("".join(f"<span>{line}\n</span>" for line in lines))
        return tag("pre.lines", markup, style=f"--nbl-gutter: {width + 3}ch") if shown else Html()

    def text(self, rows: int) -> list[str]:
        return [
            f"[{row.source}] {self._mask(''.join(span.text for span in spans(row.text)))}"
            for row in self._rows[-rows:]
        ]


def picker(lives: Sequence[Life], choice: str) -> Html:
    """The list to pick streams from, with the ranks grouped by node."""

    def option(value: str, label: str) -> Html:
        return tag("option", label, value=value, selected=value == choice)

    nodes = by_node(lives)
    groups = []
    for node, members in nodes.items():
        ranks = [option(f"rank-{life.rank}", f"Rank {life.rank}") for life in members]
        whole = option(f"node-{node}", f"Node {node}")
        group = tag("optgroup", whole, ranks, label=members[0].host)
        groups.append(group if len(nodes) > 1 else join(ranks))
    options = option(ALL, "All ranks"), groups, option(LAUNCHER, "Launcher")
    select = tag("select", options, data_action="logs", aria_label="Whose output to show")
    return tag("div.row", tag("b.grow", "Output"), select)


def by_node(lives: Iterable[Life]) -> Mapping[int, list[Life]]:
    nodes: dict[int, list[Life]] = {}
    for life in lives:
        nodes.setdefault(life.node, []).append(life)
    return nodes


def _streams(choice: str, lives: Sequence[Life]) -> list[str] | None:
    if choice == ALL:
        return None
    if choice == LAUNCHER:
        nodes = by_node(lives) or (0,)
        return [f"{kind}-{node}" for kind in ("script", "launcher") for node in nodes]
    kind, _, number = choice.partition("-")
    return [f"rank-{life.rank}" for life in lives if getattr(life, kind) == int(number)]


def _last(rows: list[Row]) -> list[Row]:
    sizes = itertools.accumulate(len(row.text) for row in reversed(rows[-ROWS:]))
    return rows[-max(1, sum(size <= CHARACTERS for size in sizes)) :]


@functools.lru_cache(ROWS)
def _gutter(source: str) -> Html:
    return tag("span.source", f"{source} │ ")


def _line(line: str, mask: Callable[[str], str]) -> Html:
    if "\x1b" not in line:
        return join(mask(line))
    parts = spans(line)
    plain = "".join(part.text for part in parts)
    masked = mask(plain)  # as a whole, since a change of colour may lie within a secret
    return join(map(_span, parts)) if masked == plain else join(masked)


def _span(span: Span) -> Html:
    classes = [effect for effect in _EFFECTS if getattr(span, effect)]
    colours = {"color": span.colour, "background": span.background}
    style = ";".join(f"{name}:{_css(colour)}" for name, colour in colours.items() if colour)
    return tag(".".join(["span", *classes]), span.text, style=style or None)


def _css(colour: str) -> str:
    return colour if colour[0] == "#" else f"var(--nbl-{colour.removeprefix('bright-')})"
