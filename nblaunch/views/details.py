"""What folds away under a job's view: what its ranks use, its attempts, and its plan."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from statistics import fmean

from nblaunch.readers.stacks import rank_ranges
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, mask_words
from nblaunch.store.events import Life, Ranks
from nblaunch.store.records import NodeReport, Usage
from nblaunch.views import cards, units
from nblaunch.views.markup import Content, Html, fold, join, notice, table, tag
from nblaunch.views.scene import Scene, placement

MOST_RANKS = 16  # with a row each; more are grouped by node
MOST_ATTEMPTS = 20


def usage(nodes: Mapping[int, NodeReport]) -> Content:
    """A node's row has its ranks' mean load and their greatest memory."""
    reports = [report for report in nodes.values() if report.usage]
    uses = [use for report in reports for use in report.usage.values()]
    if not uses:
        return None
    by_node = len(uses) > MOST_RANKS and len(reports) > 1
    if by_node:
        groups = [(report.host, report.usage) for report in reports]
    else:
        groups = [(r.host, {rank: r.usage[rank]}) for r in reports for rank in sorted(r.usage)]
    header = ["Rank", "Host", "CPU", "Memory", "GPU", "GPU memory"]
    if by_node:
        header = ["Ranks", "Host", "Mean CPU", "Most memory", "Mean GPU", "Most GPU memory"]
    columns = 6 if any(use.gpu_memory_bytes is not None for use in uses) else 4
    rows = (
        [rank_ranges(group), host, *_use(list(group.values()))][:columns] for host, group in groups
    )
    return fold("Resources", table(header[:columns], rows, numbers=range(2, 6)))


def _use(uses: Sequence[Usage]) -> list[str]:
    loads = [use.gpu_percent for use in uses if use.gpu_percent is not None]
    held = [use.gpu_memory_bytes for use in uses if use.gpu_memory_bytes is not None]
    return [
        f"{fmean(use.cpu_percent for use in uses):.0f}%",
        units.size(max(use.memory_bytes for use in uses)),
        f"{fmean(loads):.0f}%" if loads else "",
        units.size(max(held)) if held else "",
    ]


def attempts(scene: Scene, ranks: Ranks) -> Content:
    """Each start of the ranks, if there was more than one: a restart, or a script's next call."""
    starts: dict[tuple[int, int], list[Life]] = {}
    for lives in ranks.lives.values():
        for life in lives:
            starts.setdefault((life.launch, life.attempt), []).append(life)
    if len(starts) < 2:
        return None
    rows = []
    for launch, attempt in sorted(starts)[-MOST_ATTEMPTS:]:
        lives = starts[launch, attempt]
        restored = next(filter(None, (life.last("restored") for life in lives)), None)
        errors = [(e["time"], life.rank, e) for life in lives if (e := life.last("raised"))]
        if errors:
            _, rank, error = min(errors, key=lambda entry: entry[:2])
            ending = f"Rank {rank}: {units.clip(scene.safe(error['message']), 200)}"
        elif (launch, attempt) == max(starts):
            ending = scene.status.state
        else:
            ending = "cut short" if (launch, attempt + 1) in starts else "ended"
        started = units.date(min(life.time for life in lives))
        resumed = f"{restored['step']:,}" if restored else ""
        rows.append([str(launch + 1), str(attempt + 1), started, resumed, ending])
    first = 0 if max(starts)[0] else 1
    header = ["Launch", "Attempt", "Started", "From step", "Outcome"][first:]
    return fold("Attempts", table(header, (row[first:] for row in rows), numbers=[3 - first]))


def facts(plan: Plan, *more: tuple[str, str]) -> Html:
    """A plan's command and numbers."""
    numbers = {"dp": plan.dp, **plan.numbers()}
    figures = [
        join(tag("span.figure", tag("span.muted", _label(name)), " ", _value(name, value)), " ")
        for name, value in numbers.items()
        if value is not None and not (value == 1 and name in ("tp", "pp", "cp", "ep"))
    ]
    lines = [("command", shlex.join(mask_words(plan.command))), *more]
    return join(
        tag("div.figures", figures),
        (
            tag("p.fact", tag("span.muted", label), " ", tag("code", units.clip(text, 8000)))
            for label, text in lines
        ),
    )


def _label(name: str) -> str:
    return name.replace("_", " ")


def _value(name: str, value: object) -> Html:
    return tag("b", OPTIONS[name].kind.write(value) if name in OPTIONS else str(value))


def plan_card(plan: Plan) -> Html:
    """What a dry run shows."""
    mask = Masker()
    verdict = tag("span.state.failed", "cannot run") if plan.errors else tag("span.state", "plan")
    where = " · ".join(filter(None, (placement(plan), plan.engine, plan.dialect)))
    return join(
        tag(
            "div.row.title",
            verdict,
            " ",
            tag("b.name", mask(plan.entry or "")),
            " ",
            tag("span.muted.grow", where),
        ),
        (notice(problem.level, tag("p", mask(problem.message))) for problem in plan.problems),
        plan.notice and notice("info", tag("p", plan.notice)),
        cards.changes(mask(str(change)) for change in plan.changes),
        facts(plan),
    )
