"""Every point of a few metrics of a job, after those of the jobs that it resumed from."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from nblaunch.metrics.exact import ExactCurve, ExactMetrics
from nblaunch.metrics.history import EarlierSteps, kept_counts
from nblaunch.metrics.names import find_name


class ExactHistory:
    """It answers as `ExactMetrics` does. The newest of the `earlier` jobs is first."""

    def __init__(
        self, own: ExactMetrics, earlier: Sequence[tuple[ExactMetrics, EarlierSteps, bool]]
    ) -> None:
        """Each earlier job comes with whether it has ended."""
        self._own, self._earlier = own, earlier
        self._all = [own, *(exact for exact, _, _ in earlier)]

    @property
    def is_behind(self) -> bool:
        return any(exact.is_behind for exact in self._all)

    def has(self, names: Iterable[str]) -> bool:
        return self._own.has(names)

    def advance(self, ended: bool, seconds: float = math.inf) -> None:
        """An earlier job is read only once: what it writes from now on is after the checkpoint."""
        unread = [(exact, over) for exact, _, over in self._earlier if exact.is_behind]
        for exact, over in [(self._own, ended), *unread]:
            exact.advance(over, seconds / (1 + len(unread)))

    def ranks(self, name: str) -> list[int]:
        return sorted({rank for exact in self._all for rank in exact.ranks(_spelt(name, exact))})

    def curve(self, name: str, rank: int | None = None) -> ExactCurve | None:
        """Its times leave out those between the jobs."""
        own, *others = (exact.curve(_spelt(name, exact), rank) for exact in self._all)
        parts = [part for _, part, _ in self._earlier]
        steps = [curve.steps.data if curve else () for curve in (own, *others)]
        counts = kept_counts(name, steps[0], list(zip(steps[1:], parts, strict=True)))
        kept = [c.at(slice(count)) for c, count in zip(others, counts, strict=True) if c and count]
        pieces, elapsed = [], 0.0
        for piece in [*reversed(kept), *filter(None, [own])]:
            pieces.append(piece._replace(seconds=piece.seconds + elapsed) if elapsed else piece)
            elapsed = float(np.fmax.reduce(pieces[-1].seconds))
        if not pieces[1:]:
            return pieces[0] if pieces else None
        return ExactCurve(*map(np.concatenate, zip(*pieces, strict=True)))


def _spelt(name: str, exact: ExactMetrics) -> str:
    return find_name(name, exact.names) or name
