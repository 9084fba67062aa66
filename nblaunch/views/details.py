"""The collapsed sections under a job's view: its resources, its attempts and its plan."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from nblaunch.diagnosis.stacks import rank_ranges
from nblaunch.metrics.sources import attempts_in_order
from nblaunch.spec.options import PARALLEL_SIZES
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, mask_words
from nblaunch.spec.sizes import format_size
from nblaunch.store.events import Raised, RankEvents, RankProcess, Restored, SavedBeforeEnd
from nblaunch.store.records import NodeReport
from nblaunch.views import cards, units
from nblaunch.views.columns import option_text
from nblaunch.views.markup import Content, Html, fold, join, message, table, tag
from nblaunch.views.snapshot import JobSnapshot, placement

MAX_RANKS = 16  # with a row each; more are listed by node
MAX_ATTEMPTS = 20


def usage(nodes: Mapping[int, NodeReport]) -> Content:
    """A table of CPU, GPU and memory use. A node's row has its ranks' mean load and top memory."""
    reports = [report for report in nodes.values() if report.usage]
    uses = [use for report in reports for use in report.usage.values()]
    if not uses:
        return None
    if len(uses) > MAX_RANKS and len(reports) > 1:
        header = ["Ranks", "Host", "Mean CPU", "Most memory", "Mean GPU", "Most GPU memory"]
        rows = [_usage_row(report, report.usage) for report in reports]
    else:
        header = ["Rank", "Host", "CPU", "Memory", "GPU", "GPU memory"]
        rows = [_usage_row(report, [rank]) for report in reports for rank in sorted(report.usage)]
    columns = 6 if any(use.gpu_memory_bytes is not None for use in uses) else 4
    return fold("Resources", table(header[:columns], (row[:columns] for row in rows), range(2, 6)))


def _usage_row(node: NodeReport, ranks: Collection[int]) -> list[str]:
    uses = [node.usage[rank] for rank in ranks]
    loads = [use.gpu_percent for use in uses if use.gpu_percent is not None]
    memories = [use.gpu_memory_bytes for use in uses if use.gpu_memory_bytes is not None]
    return [
        rank_ranges(ranks),
        node.host,
        f"{fmean(use.cpu_percent for use in uses):.0f}%",
        format_size(max(use.memory_bytes for use in uses)),
        f"{fmean(loads):.0f}%" if loads else "",
        format_size(max(memories)) if memories else "",
    ]


def attempts(snapshot: JobSnapshot, ranks: RankEvents) -> Content:
    """Each start of the ranks, if there was more than one: a restart, or a script's next call."""
    starts = attempts_in_order(ranks)
    if len(starts) < 2:
        return None
    rows = []
    shown = list(starts)[-MAX_ATTEMPTS:]
    for (launch, attempt), following in zip(shown, [*shown[1:], None], strict=True):
        processes = starts[launch, attempt]
        restored = next(filter(None, (process.last(Restored) for process in processes)), None)
        errors = [(e.time, process.rank, e) for process in processes if (e := process.last(Raised))]
        if saved := _last_save(processes):
            outcome = units.clip(snapshot.safe_text(saved), 200)
        elif errors:
            _, rank, error = min(errors, key=lambda entry: entry[:2])
            outcome = f"Rank {rank}: {units.clip(snapshot.safe_text(error.message), 200)}"
        elif not following:
            outcome = "ended" if snapshot.state == "queued" else snapshot.state
        else:
            outcome = "restarted" if following[0] <= launch else "ended"
        started = units.date(min(process.time for process in processes))
        resumed = f"{restored.step:,}" if restored else ""
        rows.append([str(launch + 1), str(attempt + 1), started, resumed, outcome])
    first = 0 if max(starts)[0] else 1
    header = ["Launch", "Attempt", "Started", "From step", "Outcome"][first:]
    return fold("Attempts", table(header, (row[first:] for row in rows), numbers=[3 - first]))


def _last_save(processes: Sequence[RankProcess]) -> str:
    """What came of the checkpoint at an announced end. It is complete once every rank says so."""
    answers = [answer for process in processes if (answer := process.last(SavedBeforeEnd))]
    if failed := next((answer for answer in answers if answer.error), None):
        return f"end announced; saving step {failed.step:,} failed: {failed.error}"
    is_complete = len(answers) == len(processes)
    return f"end announced; saved step {answers[0].step:,}" if is_complete else ""


def plan_details(plan: Plan, *more: tuple[str, str]) -> Html:
    """A plan's numbers and command. `more` are further lines, each a label and a text."""
    figures = (
        cards.figure(name.replace("_", " "), option_text(name, value))
        for name, value in {"dp": plan.dp, **plan.numbers()}.items()
        if value is not None and not (value == 1 and name in PARALLEL_SIZES)
    )
    assumed = (
        cards.figure(name.replace("_", " "), f"{option_text(name, value)} (assumed)")
        for name, value in plan.assumed.items()
    )
    lines = (
        tag("p.fact", tag("span.muted", label), " ", tag("code", units.clip(text, 8000)))
        for label, text in [("command", shlex.join(mask_words(plan.command))), *more]
    )
    return join(tag("div.figures", figures, assumed), lines)


def plan_card(plan: Plan) -> Html:
    """What a dry run shows."""
    mask = Masker()
    badge = tag("span.state.failed", "cannot run") if plan.errors else tag("span.state", "plan")
    subtitle = " · ".join(filter(None, (placement(plan), plan.engine, plan.dialect)))
    return join(
        cards.title_row(badge, tag("b.name", mask(plan.entry or "")), subtitle),
        (message(problem.level, mask(problem.message)) for problem in plan.problems),
        plan.notice and message("info", plan.notice),
        cards.changes(plan.changes, mask),
        plan_details(plan),
    )
