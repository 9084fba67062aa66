"""Builds HTML in which every string is text, unless this module made it."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

_EMPTY = ("img", "input")


class Html(str):
    """Markup that is safe to show."""


# What is false is left out, so that `condition and tag(...)` works.
Content: TypeAlias = "str | bool | Iterable[Content] | None"


def tag(selector: str, *content: Content, **attributes: object) -> Html:
    """An element. `tag("p.note", text, aria_label="x")` has the class `nbl-note`."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(f"nbl-{c}" for c in classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else html.escape(sendable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{written}>" + ("" if name in _EMPTY else f"{join(*content)}</{name}>"))


def join(*content: Content) -> Html:
    parts: list[str] = []
    for item in content:
        if isinstance(item, str):
            parts.append(item if isinstance(item, Html) else html.escape(sendable(item), False))
        elif item and item is not True:
            parts.append(join(*item))
    return Html("".join(parts))


def sendable(text: str) -> str:
    """Text that UTF-8 can hold: a file name or a JSON string may have lone surrogates."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def button(label: str, action: str, value: Any = None, look: str = "plain") -> Html:
    """A button that calls its view's `do_<action>(value)`."""
    return tag(f"button.button.{look}", label, data_action=action, data_value=json.dumps(value))


def fold(title: str, *content: Content, open: bool = False) -> Html:
    return tag("details.fold", tag("summary", title), *content, open=open, data_key=title)


def notice(level: str, *content: Content) -> Html:
    """A boxed message. The levels are `error`, `warning` and `info`."""
    return tag(f"div.notice.{level}", *content, role="alert" if level == "error" else None)


def table(header: Iterable[str], rows: Iterable[Iterable[Content]], numbers: Iterable[int]) -> Html:
    """A table whose columns at the places in `numbers` are aligned to the right."""
    right = set(numbers)

    def row(name: str, cells: Iterable[Content]) -> Html:
        return tag("tr", (tag(name + ".number" * (i in right), c) for i, c in enumerate(cells)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div.scroll", tag("table.table", tag("thead", row("th", header)), body))
