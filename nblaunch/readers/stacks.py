"""Says, from every rank's stack, which ranks wait and which one differs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nblaunch.readers.tracebacks import Frame, frames, threads, users_frame

_MOST_PLACES = 4
_MOST_RANGES = 8
# A file in which a rank waits for others, and what to call the wait, if not by its function.
_WAITS = (
    (re.compile(r"/torch/distributed/(?:distributed_c10d|rendezvous)\.py$"), ""),
    (re.compile(r"/torch/distributed/(?!elastic/|launcher/|run\.py|c10d_logger)"), "a collective"),
    (re.compile(r"/torch/nn/parallel/distributed\.py$"), "DDP"),
    (re.compile(r"/torch/autograd/"), "the backward pass"),
)


@dataclass(frozen=True)
class _Place:
    line: Frame  # the user's, if the stack has one
    wait: str  # the collective, if the rank is in one
    inside: str  # otherwise the library function that the user's line has led to


def rank_ranges(ranks: Iterable[int]) -> str:
    """Write ranks as "0-3, 7"."""
    runs = itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])
    ends = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def name_ranks(ranks: Iterable[int]) -> str:
    """Write "Rank 1" or "Ranks 0-3, 7", in a few words however many they are."""
    ranks = set(ranks)
    ranges = rank_ranges(ranks).split(", ")
    more = f", … ({len(ranks):,} in all)" if len(ranges) > _MOST_RANGES else ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(ranges[:_MOST_RANGES])}{more}"


def explain(stacks: Mapping[int, str]) -> str:
    """A sentence for each place that ranks are at: first the waiting or the many, then the odd."""
    groups: dict[_Place | None, list[int]] = {}
    for rank in sorted(stacks):
        groups.setdefault(_place(stacks[rank]), []).append(rank)
    silent = groups.pop(None, [])
    places = [(place, ranks) for place, ranks in groups.items() if place]
    places.sort(key=lambda group: (not group[0].wait, -len(group[1])))
    shown = places if len(places) <= _MOST_PLACES else [places[0], *places[1 - _MOST_PLACES :]]
    sentences = [
        _sentence(place, ranks, differs=index > 0) for index, (place, ranks) in enumerate(shown)
    ]
    if others := [rank for group in places if group not in shown for rank in group[1]]:
        sentences.append(f"{name_ranks(others)} {'are' if others[1:] else 'is'} elsewhere.")
    if silent:
        sentences.append(f"{name_ranks(silent)} gave no stack.")
    elif len(places) == 1 and len(stacks) > 1:
        sentences.append("No rank differs.")
    return " ".join(sentences)


def _place(dump: str) -> _Place | None:
    stack = frames((threads(dump) or [dump])[-1])
    if not stack:
        return None
    line = users_frame(stack) or stack[0]
    wait = ""
    for pattern, name in _WAITS:
        if pattern.search(stack[0].path):
            run = itertools.takewhile(lambda frame: "/torch/distributed/" in frame.path, stack)
            wait = name or [f.function for f in run if pattern.search(f.path)][-1]
            break
    inner = f"{stack[0].function} ({stack[0].path.rpartition('/')[2]})"
    return _Place(line, wait, "" if wait or line is stack[0] else inner)


def _sentence(place: _Place, ranks: list[int], differs: bool) -> str:
    one = len(ranks) == 1
    subject = name_ranks(ranks)
    if differs:
        subject += " differs: it" if one else " differ: they"
    if place.wait:
        verb = f"wait{'s' * one} in {place.wait}"
    else:
        verb = ("is" if one else "are") + (place.inside and f" in {place.inside}")
    return f"{subject} {verb} at {place.line}."
