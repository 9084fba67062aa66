"""Where each rank's step goes: as the hooks time it all along, and as a profile shows it."""

import math
from collections.abc import Iterator, Mapping

from nblaunch.client.profiling import SHOWN_OPERATIONS, Profile
from nblaunch.spec.problems import count
from nblaunch.spec.sizes import format_size
from nblaunch.spec.times import format_seconds
from nblaunch.store.timing import RankTiming, StepTime
from nblaunch.views import cards, units
from nblaunch.views.markup import Content, Html, fold, join, table, tag
from nblaunch.views.snapshot import JobSnapshot, rounded

MAX_RANKS = 16  # with a row each
_PERFETTO = "https://ui.perfetto.dev"
_EXPOSED = "Communication is the part that no compute hides. It includes waiting for slower ranks."
_MEMORY = {
    "allocated": "Peak memory is that of a GPU's tensors.",
    "resident": "Peak memory is that of a rank's whole process.",
}

Parts = dict[str, float | None]  # seconds, by the title of their column


def timing_details(snapshot: JobSnapshot) -> Content:
    timings = snapshot.training.timings
    if not (means := {rank: t.mean for rank, t in timings.items() if t.mean}):
        return None
    parts = {rank: _timed_parts(mean, len(timings) > 1) for rank, mean in means.items()}
    peaks = {rank: format_size(t.memory.bytes) for rank, t in timings.items() if t.memory}
    figures = [cards.figure(label, value) for label, value in _rates(snapshot)]
    notes = tag("p.muted", " ".join(_timing_notes(snapshot, timings)))
    return fold("Speed", figures and tag("div.figures", figures), _by_rank(parts, peaks), notes)


def _timed_parts(mean: StepTime, has_peers: bool) -> Parts:
    parts: Parts = {"Data": mean.data, "Optimizer": mean.optimizer}
    if has_peers:
        parts["Communication"] = mean.communication or None
    return parts | {"Rest": max(0.0, mean.step - sum(filter(None, parts.values())))}


def _rates(snapshot: JobSnapshot) -> Iterator[tuple[str, str]]:
    throughput = snapshot.throughput
    teraflops = throughput.flops and throughput.flops / 1e12
    rates = {
        "samples/s": throughput.samples,
        "tokens/s": throughput.tokens,
        "TFLOP/s a rank": teraflops,
    }
    return ((label, rounded(rate)) for label, rate in rates.items() if rate)


def _timing_notes(snapshot: JobSnapshot, timings: Mapping[int, RankTiming]) -> Iterator[str]:
    steps = min(timing.steps for timing in timings.values() if timing.steps)
    yield f"The mean of {count(steps, 'recent step')}."
    if len(timings) > 1:
        yield "Communication includes waiting for slower ranks."
    if peak := snapshot.peak_memory:
        yield _MEMORY[peak.kind]
    if snapshot.throughput.utilisation:
        yield "FLOP utilisation compares the estimate's FLOPs with the card's peak in 16 bits."


def profile_card(profile: Profile) -> Html:
    parts = {
        rank: {
            "Data": None if math.isnan(times.data) else times.data,
            "Compute": times.compute,
            "Communication": times.communication,
        }
        | ({} if times.idle is None else {"Idle": times.idle})
        for rank, times in profile.ranks.items()
    }
    operations = (
        [tag("code", units.clip(name, 200), title=name), format_seconds(seconds), rounded(calls)]
        for name, seconds, calls, _ in profile.operations.head(SHOWN_OPERATIONS).itertuples()
    )
    perfetto = tag("a", "Perfetto", href=_PERFETTO, target="_blank", rel="noopener noreferrer")
    folder = tag("code", str(profile.traces[0].parent))
    return join(
        tag("p", tag("b", "Profile"), " ", tag("span.muted", _profile_subtitle(profile))),
        _by_rank(parts, {}),
        tag("p.muted", _EXPOSED),
        fold("Costliest operations", table(["Operation", "Time", "Calls"], operations, [1, 2])),
        tag("p", "Each rank's trace opens in ", perfetto, ". They are in ", folder),
    )


def _profile_subtitle(profile: Profile) -> str:
    return f"the mean of {count(profile.steps, 'step')} on {count(len(profile.ranks), 'rank')}"


def _by_rank(parts: Mapping[int, Parts], peaks: Mapping[int, str]) -> Html:
    """A row with a bar for each rank. The parts of a rank add up to its step."""
    steps = {rank: sum(filter(None, own.values())) for rank, own in parts.items()}
    titles = list(dict.fromkeys(title for own in parts.values() for title in own))
    header = ["Rank", "", "Step", *map(_legend, titles), *["Peak memory"] * bool(peaks)]
    shown, longest = _most_telling(parts), max(steps.values())
    rows = (
        [
            str(rank),
            _bar(parts[rank], longest),
            format_seconds(steps[rank]),
            *(_seconds(parts[rank].get(title)) for title in titles),
            *[peaks.get(rank, "–")] * bool(peaks),
        ]
        for rank in shown
    )
    more = len(shown) < len(parts) and tag(
        "p.muted", f"Of {len(parts):,} ranks, these wait least for the others, and most."
    )
    return tag("div.split", table(header, rows, range(2, len(header))), more)


def _most_telling(parts: Mapping[int, Parts]) -> list[int]:
    """The rank that waits least is the one that the others wait for."""

    def waiting(rank: int) -> float:
        return (parts[rank].get("Communication") or 0) - (parts[rank]["Data"] or 0)

    ordered = sorted(parts, key=waiting)
    return sorted({*ordered[: MAX_RANKS // 2], *ordered[-MAX_RANKS // 2 :]})


def _bar(parts: Parts, longest: float) -> Html:
    pieces = (
        tag(f"span.part-{title.lower()}", style=f"width: {seconds / longest:.1%}", title=title)
        for title, seconds in parts.items()
        if seconds
    )
    return tag("div.parts", pieces, aria_hidden="true")


def _legend(title: str) -> Html:
    return join(tag(f"span.key.part-{title.lower()}"), title)


def _seconds(seconds: float | None) -> str:
    return "–" if seconds is None else format_seconds(seconds)
