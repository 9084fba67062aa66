"""Keeps a bounded summary of a job's metrics and progress, from the files that the job writes."""

import collections
import itertools
import math
import time
from collections.abc import Iterator, Sequence

from nblaunch.metrics.axis import MetricPoint
from nblaunch.metrics.curves import MAX_POINTS, thin
from nblaunch.metrics.merging import MAX_NAMES, MergedMetric, MetricMerger
from nblaunch.metrics.names import identity
from nblaunch.metrics.sources import MetricSource, SourceKind, SourceSet, TextRules
from nblaunch.spec.options import Options
from nblaunch.store.events import Changed
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Mark, Series, Summary

POINT_BUDGET = 3600  # in one summary, whose JSON is then about 100 KB
_MAX_NAME_LENGTH = 256
_MAX_OTHER_NAMES = 1000
_MAX_MARKS = 100
_RATE_WINDOW = 30.0  # seconds
# TensorBoard comes last: it is written late, and DeepSpeed counts samples there.
_PROGRESS_ORDER = (
    SourceKind.STEPS,
    SourceKind.LOG,
    SourceKind.FRAMEWORK,
    SourceKind.RANK_OUTPUT,
    SourceKind.OTHER_OUTPUT,
    SourceKind.WANDB,
    SourceKind.MLFLOW,
    SourceKind.TENSORBOARD,
)


class MetricsAggregator:
    """`patterns` are the user's `--metric` expressions, and `total` is the planned steps."""

    def __init__(
        self,
        run: RunFolder,
        patterns: Sequence[str] = (),
        total: int | None = None,
        only_patterns: bool = False,
    ) -> None:
        self.total = total
        self._rules = TextRules(patterns, only_patterns)
        self._sources = SourceSet(run, self._rules)
        self._merger = MetricMerger(bounded=True)
        # The first step of each kind of source, by launcher call and attempt.
        self._first_steps: dict[tuple[int, int], dict[SourceKind, int]] = {}
        self._rates = {kind: _StepRate() for kind in SourceKind}
        self._charts: dict[bool, tuple[tuple[Series, ...], list[str]]] = {}  # cached by `complete`

    @classmethod
    def of_job(cls, run: RunFolder, options: Options, total: int | None) -> "MetricsAggregator":
        return cls(run, options.metric, total, options.no_log_parsing)

    def advance(self, seconds: float) -> bool:
        """Reads new data for about this long at most. Returns True if none is left."""
        for source, points in self._sources.read(time.monotonic() + seconds):
            self._add(source, points)
        return not any(source.has_unread for source in self._sources)

    def finish(self) -> None:
        """Reads all that an ended job wrote, including unfinished lines."""
        for source, points in self._sources.read_to_the_end():
            self._add(source, points)
        self._sources.count_last_steps(self.total)

    def summary(self, complete: bool = False) -> Summary:
        """`complete` says that the job has ended, so that no more values will come."""
        if complete not in self._charts:
            metrics = self._merger.merged(complete, observed=True)
            charted = dict(itertools.islice(metrics.items(), MAX_NAMES))
            merged = set(map(identity, metrics))
            others = [name for key, name in self._merger.uncharted.items() if key not in merged]
            self._charts[complete] = tuple(_thinned(charted)), [*metrics][MAX_NAMES:] + others
        series, other_names = self._charts[complete]
        leader = self._leading_source(*_PROGRESS_ORDER)
        step, total = self._progress(leader, series) if leader else (None, self.total)
        return Summary(
            series=series,
            more_names=len(other_names),
            other_names=tuple(name[:_MAX_NAME_LENGTH] for name in other_names[:_MAX_OTHER_NAMES]),
            step=step,
            total=total,
            rate=self._rates[leader.kind].rate if leader else None,
            stepped=self._rates[leader.kind].latest_time if leader else None,
            marks=tuple(sorted(set(self._marks()), key=lambda m: (m.step, m.label))[-_MAX_MARKS:]),
            complete=complete,
        )

    def slow_patterns(self) -> list[int]:
        """The indexes of the patterns that took too long on some line."""
        return [index for index, pattern in enumerate(self._rules.patterns) if pattern.has_skipped]

    def printed_position(self) -> tuple[int, int] | None:
        """The launcher call and the step that printed text has reached, once all is read."""
        source = self._leading_source(SourceKind.RANK_OUTPUT, SourceKind.OTHER_OUTPUT)
        return (source.launch, source.step or 0) if source and not source.has_unread else None

    def _add(self, source: MetricSource, points: list[MetricPoint]) -> None:
        if points:
            self._charts.clear()
            self._merger.add(source, points)
            first = self._first_steps.setdefault((source.launch, source.attempt), {})
            first.setdefault(source.kind, points[0].step)
        rate, turn = self._rates[source.kind], self._sources.turn_of(source)
        if source.first:
            rate.add(turn, *source.first)
        if source.step is not None and (source.time or not source.has_unread):
            rate.add(turn, source.step, source.time or time.time())

    def _leading_source(self, *kinds: SourceKind) -> MetricSource | None:
        """Returns the source that shows the progress: by attempt, then by kind, then by step."""
        counting = [s for s in self._sources if s.kind in kinds and s.step is not None]
        return max(
            counting,
            key=lambda s: (self._sources.turn_of(s), s.from_start, -kinds.index(s.kind), s.step),
            default=None,
        )

    def _progress(self, leader: MetricSource, series: Sequence[Series]) -> tuple[int, int | None]:
        step = leader.step or 0
        is_observed = leader.kind is SourceKind.STEPS
        total = (is_observed and leader.total) or self.total or leader.total
        if total is None and (output := self._leading_source(SourceKind.RANK_OUTPUT)):
            same_count = abs((output.step or 0) - step) <= 10 + step / 4
            total = output.total if same_count else None
        from_zero = series and series[0].steps[0] == 0
        if from_zero and step != total and not leader.counts_done:
            step += 1
        return step, total if total and step <= total else self.total

    def _marks(self) -> Iterator[Mark]:
        shifts = self._merger.shifts()
        for (launch, attempt), first in self._first_steps.items():
            again = any(start[0] == launch and start[1] < attempt for start in self._sources.starts)
            if again or launch > min(self._first_steps)[0]:
                label = f"restart {attempt}" if again else f"launch {launch + 1}"
                yield Mark(first[min(first)] + shifts.get(launch, 0), label)
        for process, change in self._sources.ranks.every(Changed):
            label = ", ".join(f"{k} {v}" for k, v in change.values.items())
            yield Mark(change.step + shifts.get(process.launch, 0), label[:_MAX_NAME_LENGTH])


def all_points(
    run: RunFolder,
    patterns: Sequence[str] = (),
    only_patterns: bool = False,
    observed: bool = False,
) -> dict[str, dict[int, float]]:
    """Returns every value of every metric, by name and then by step."""
    merger = MetricMerger(bounded=False)
    sources = SourceSet(run, TextRules(patterns, only_patterns))
    ended = (status := run.status()) is None or status.state not in ("starting", "running")
    for source, points in sources.read_to_the_end() if ended else sources.read():
        merger.add(source, points)
    merged = merger.merged(ended, observed, sources.launches_with_other_rate())
    return {name: dict(sorted(metric.points.items())) for name, metric in merged.items()}


class _StepRate:
    """Measures steps a second, over the last half minute or the last two steps."""

    def __init__(self) -> None:
        self._attempt = -1  # in the order of their starts
        self._samples: collections.deque[tuple[int, float]] = collections.deque(maxlen=1000)

    def add(self, attempt: int, step: int, when: float) -> None:
        samples = self._samples
        if attempt > self._attempt:
            self._attempt = attempt
            samples.clear()
        if attempt == self._attempt and (not samples or step > samples[-1][0]):
            samples.append((step, when))
        while len(samples) > 2 and when - samples[1][1] > _RATE_WINDOW:
            samples.popleft()

    @property
    def latest_time(self) -> float | None:
        return self._samples[-1][1] if self._samples else None

    @property
    def rate(self) -> float | None:
        if len(self._samples) < 2:
            return None
        (first, start), (last, end) = self._samples[0], self._samples[-1]
        return (last - first) / (end - start) if end > start else None


def _thinned(metrics: dict[str, MergedMetric]) -> Iterator[Series]:
    """Divides the point budget: the first metric gets what it can use, and the others share."""
    shares, left = {}, POINT_BUDGET
    first = next(iter(metrics), "")
    queue = sorted(metrics, key=lambda name: (name != first, len(metrics[name].points)))
    for index, name in enumerate(queue):
        share = min(MAX_POINTS, left // (len(queue) - index) if index else left)
        shares[name] = thin(metrics[name].points, share)
        left -= len(shares[name])
    for name, metric in metrics.items():
        points = shares[name]
        yield Series(
            name=name[:_MAX_NAME_LENGTH],
            steps=list(points),
            values=list(points.values()),
            last=metric.last,
            first_bad_step=next((s for s, v in points.items() if not math.isfinite(v)), None),
            thinned=metric.thinned or len(points) < len(metric.points),
        )
