"""Measurements taken in turn, and the rows of the table that they make."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import median

HEADER = (
    "| What | nblaunch | Against | Its figure | Result | Target | Met |\n"
    "|---|---|---|---|---|---|---|"
)
_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6, "a second": 1, "% of a core": 100}


def in_turn(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """One unmeasured round, then rounds in which each runs once, so that drift hits all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats + 1)]
    return {name: [each[name] for each in rounds[1:]] for name in contenders}


def spread(samples: Sequence[float], unit: str) -> str:
    low, middle, high = (f(samples) * _SCALES[unit] for f in (min, median, max))
    figures = [f"{value:.3g}" if value < 1000 else f"{value:.0f}" for value in (middle, low, high)]
    return f"{figures[0]} {unit}" + (f" ({figures[1]}–{figures[2]})" if len(samples) > 1 else "")


def ratio(
    what: str, ours: Sequence[float], peer: str, theirs: Sequence[float], unit: str, most: float
) -> str:
    result = median(ours) / median(theirs)
    cells = spread(ours, unit), peer, spread(theirs, unit), f"{result:.3f}×", f"≤ {most:g}×"
    return _row(what, *cells, met=result <= most)


def near(what: str, ours: float, peer: str, theirs: float, unit: str, tolerance: float) -> str:
    error, target = ours / theirs - 1, f"± {tolerance:.0%}"
    cells = spread([ours], unit), peer, spread([theirs], unit), f"{error:+.1%}", target
    return _row(what, *cells, met=abs(error) <= tolerance)


def bound(what: str, ours: Sequence[float], unit: str, most: float) -> str:
    met = median(ours) * _SCALES[unit] <= most
    return _row(what, spread(ours, unit), "", "", "", f"≤ {most:g} {unit}", met=met)


def _row(*cells: str, met: bool) -> str:
    return f"| {' | '.join(cells)} | {'yes' if met else '**no**'} |"
