"""The top of a job's view: its state, its progress, its failure and its messages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from nblaunch.diagnosis.stacks import name_ranks
from nblaunch.errors import Failure
from nblaunch.spec.line import option_words
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Change
from nblaunch.spec.problems import count
from nblaunch.store.events import TrackerPage
from nblaunch.store.records import ENDED
from nblaunch.store.requests import STOP
from nblaunch.views import units
from nblaunch.views.markup import Content, Html, button, fold, join, message, notice, tag
from nblaunch.views.snapshot import JobSnapshot

MAX_MESSAGES = 12
MAX_CHANGES = 60
MAX_STACKS = 8


def badge(state: str, live: bool = True) -> Html:
    is_final = state in (*ENDED, "pruned")
    return tag(f"span.state.{state}", state if live or is_final else f"was {state}")


# The spaces between elements are for an untrusted notebook, which drops our styles.
def title_row(state: Content, name: Html, subtitle: Content, buttons: Content = None) -> Html:
    return tag("div.row.title", state, " ", name, " ", tag("span.muted.grow", subtitle), buttons)


def figure(label: str, value: str) -> Html:
    return join(tag("span.figure", tag("span.muted", label), " ", tag("b", value)), " ")


def head(snapshot: JobSnapshot, buttons: Content = None, live: bool = True) -> Html:
    """The job's title, its progress bar and its main numbers."""
    as_of = not live and snapshot.alive and f" · as of {units.full_date(time.time())}"
    name = tag("b.name", snapshot.name, title=snapshot.job.id)
    subtitle = snapshot.subtitle(), _tracker_links(snapshot), as_of
    title = title_row(badge(snapshot.shown_state, live), name, subtitle, buttons)
    figures = [figure(label, value) for label, value in snapshot.figures(clock=live)]
    observed = snapshot.observed.describe()
    return join(
        title,
        _progress_bar(snapshot),
        figures and tag("div.figures", figures),
        observed and tag("p.observed", tag("span.muted", "observed"), " ", observed),
    )


def _tracker_links(snapshot: JobSnapshot) -> Iterator[Content]:
    pages = {page.tracker: page.url for _, page in snapshot.job.ranks().every(TrackerPage)}
    for tracker, url in pages.items():
        if url.startswith(("http://", "https://")):
            yield " · ", tag("a", tracker, href=url, target="_blank", rel="noopener noreferrer")


def _progress_bar(snapshot: JobSnapshot) -> Html:
    step, total, state = snapshot.summary.step, snapshot.total_steps, snapshot.state
    if state == "succeeded":
        return progress_bar(state, 100.0)
    if total and step is not None and step <= total:
        return progress_bar(state, round(100 * step / total, 1))
    return tag(f"div.bar.{state}", tag("div"))


def progress_bar(state: str, percent: float) -> Html:
    filled = tag("div", style=f"width: {percent}%")
    return tag(
        f"div.bar.{state}", filled, role="progressbar", aria_label="Progress", aria_valuenow=percent
    )


def notices(snapshot: JobSnapshot, failure_buttons: Content = None) -> Html:
    """The job's failure, its messages, and the flags that were changed for it."""
    failure = snapshot.status.failure
    messages = [message(level, text) for level, text in snapshot.messages()]
    if extra := messages[MAX_MESSAGES:]:
        messages[MAX_MESSAGES:] = [fold(count(len(extra), "more message"), extra[:100])]
    return join(
        _failure_card(snapshot, failure, failure_buttons) if failure else None,
        messages,
        changes(snapshot.job.changes(), snapshot.safe_text),
    )


def changes(
    made: Sequence[Change], mask: Callable[[str], str], title: str = "Changed for this run:"
) -> Html:
    """A notice that lists what was changed in the user's command, files or program."""
    items = [tag("div", tag("code", mask(str(change)))) for change in made[:MAX_CHANGES]]
    return notice("info", tag("p", title), items) if items else Html()


def _failure_card(snapshot: JobSnapshot, failure: Failure, buttons: Content) -> Html:
    who = "The job" if failure.rank is None else f"Rank {failure.rank}"
    host_matters = snapshot.plan.nnodes != 1 or failure.rank is None
    where = f" on {snapshot.safe_name(failure.host)}" if failure.host and host_matters else ""
    consequences = f"{name_ranks(failure.echoes)} failed only as a consequence."
    traceback = units.clip(snapshot.job.mask(failure.traceback), 20_000)
    return notice(
        "error",
        tag("p", tag("b", f"{who} failed{where}"), " ", tag("span.kind", failure.kind)),
        tag("pre.cause", snapshot.safe_text(failure.message)),
        failure.line and tag("pre", tag("span.muted", "at "), snapshot.safe_text(failure.line)),
        failure.advice and tag("p", snapshot.safe_text(failure.advice)),
        bool(failure.echoes) and tag("p.muted", consequences),
        traceback and fold("Traceback", tag("pre.scroll", traceback)),
        buttons and tag("div.row", buttons),
    )


def stop_button(snapshot: JobSnapshot) -> Html:
    if STOP.is_made(snapshot.job.run):
        return tag("span.muted", "Stopping…")
    return button("Stop", "stop", snapshot.job.id)


def retry_button(failure: Failure | None) -> Content:
    """A button that reruns the job with the options that its failure suggests, if any."""
    if not failure or not failure.retry:
        return None
    words = " ".join(option_words(Options().updated(failure.retry)))
    return button(f"Rerun with {words}" if words else "Rerun", "rerun", failure.retry, "primary")


def stacks(by_rank: Mapping[int, str]) -> Html:
    """Each distinct stack once. The rarest come first: their ranks are the ones that differ."""
    by_stack: dict[str, list[int]] = {}
    for rank, stack in sorted(by_rank.items()):
        by_stack.setdefault(stack, []).append(rank)
    ordered = sorted(by_stack.values(), key=len)
    parts = []
    for ranks in ordered[:MAX_STACKS]:
        text = tag("pre.scroll", units.clip(by_rank[ranks[0]], 8000))
        parts.append(fold(f"Stack of {name_ranks(ranks).lower()}", text, open=True))
    if rest := [rank for ranks in ordered[MAX_STACKS:] for rank in ranks]:
        parts.append(tag("p", f"job.stacks() also has those of {name_ranks(rest).lower()}."))
    return join(parts) or tag("p", "No rank is running, so there is no stack to show.")
