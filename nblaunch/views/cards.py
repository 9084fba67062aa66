"""The top of a job's view: how it stands, why it failed, and what else its user should know."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping

from nblaunch.errors import Failure
from nblaunch.readers.stacks import name_ranks
from nblaunch.spec.line import option_words
from nblaunch.spec.options import Options
from nblaunch.spec.problems import count
from nblaunch.views import units
from nblaunch.views.markup import Content, Html, button, fold, join, notice, tag
from nblaunch.views.scene import Scene

MOST_MESSAGES = 12
MOST_STACKS = 8
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def badge(state: str) -> Html:
    return tag(f"span.state.{state}", state)


def head(scene: Scene, buttons: Content = None, live: bool = True) -> Html:
    """The spaces between elements are for an untrusted notebook, which drops our styles."""
    as_of = not live and scene.alive and time.strftime(" · as of %H:%M")
    title = tag(
        "div.row.title",
        badge(scene.status.state),
        " ",
        tag("b.name", scene.name, title=scene.job.id),
        " ",
        tag("span.muted.grow", scene.circumstances(), as_of),
        buttons,
    )
    figures = [
        join(tag("span.figure", tag("span.muted", label), " ", tag("b", value)), " ")
        for label, value in scene.figures(clock=live)
    ]
    return join(title, _bar(scene), figures and tag("div.figures", figures))


def _bar(scene: Scene) -> Html:
    step, total, state = scene.summary.step, scene.total, scene.status.state
    if state == "succeeded":
        percent = 100.0
    elif total and step is not None and step <= total:
        percent = round(100 * step / total, 1)
    else:
        return tag(f"div.bar.{state}", tag("div"))
    filled = tag("div", style=f"width: {percent}%")
    return tag(
        f"div.bar.{state}", filled, role="progressbar", aria_label="Progress", aria_valuenow=percent
    )


def notices(scene: Scene, remedies: Content = None) -> Html:
    """`remedies` are the buttons of the failure's card."""
    status = scene.status
    messages = [notice(level, tag("p", text)) for level, text in scene.messages()]
    if extra := messages[MOST_MESSAGES:]:
        messages[MOST_MESSAGES:] = [fold(count(len(extra), "more message"), extra[:100])]
    return join(
        _failure(scene, status.failure, remedies) if status.failure else None,
        messages,
        changes(scene.safe(str(change)) for change in scene.plan.changes),
    )


def changes(lines: Iterable[str]) -> Html:
    items = [tag("div", tag("code", line)) for line in lines]
    return notice("info", tag("p", "Changed for this run:"), items) if items else Html()


def _failure(scene: Scene, failure: Failure, remedies: Content) -> Html:
    who = "The job" if failure.rank is None else f"Rank {failure.rank}"
    several = scene.plan.nnodes != 1 or failure.rank is None
    where = f" on {scene.label(failure.host)}" if failure.host and several else ""
    echoes = f"{name_ranks(failure.echoes)} failed only as a consequence."
    traceback = units.clip(scene.job.mask(failure.traceback), 20_000)
    return notice(
        "error",
        tag("p", tag("b", f"{who} failed{where}"), " ", tag("span.kind", failure.kind)),
        tag("pre.cause", scene.safe(failure.message)),
        failure.line and tag("pre", tag("span.muted", "at "), scene.safe(failure.line)),
        failure.advice and tag("p", scene.safe(failure.advice)),
        bool(failure.echoes) and tag("p.muted", echoes),
        traceback and fold("Traceback", tag("pre.scroll", traceback)),
        remedies and tag("div.row", remedies),
    )


def stop_button(scene: Scene) -> Html:
    if scene.job.run.asked("stop") is not None:
        return tag("span.muted", "Stopping…")
    return button("Stop", "stop", scene.job.id)


def retry_button(failure: Failure | None) -> Content:
    if not failure or not failure.retry:
        return None
    words = " ".join(option_words(Options().updated(failure.retry)))
    return button(f"Rerun with {words}" if words else "Rerun", "retry", look="primary")


def stacks(by_rank: Mapping[int, str]) -> Html:
    """Ranks with the same stack together. The fewest come first: they are the ones that differ."""
    groups: dict[str, list[int]] = {}
    for rank, stack in sorted(by_rank.items()):
        groups.setdefault(_ADDRESS.sub("", stack), []).append(rank)
    ordered = sorted(groups.values(), key=len)
    rest = [rank for ranks in ordered[MOST_STACKS:] for rank in ranks]
    return join(
        (
            fold(
                f"Stack of {name_ranks(ranks).lower()}",
                tag("pre.scroll", units.clip(by_rank[ranks[0]], 8000)),
                open=True,
            )
            for ranks in ordered[:MOST_STACKS]
        ),
        bool(rest) and tag("p", f"job.stacks() also has those of {name_ranks(rest).lower()}."),
        not by_rank and tag("p", "No rank is running, so there is no stack to show."),
    )
