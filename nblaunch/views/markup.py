"""Builds HTML, and escapes every string that this module did not make."""

import html
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

_VOID_TAGS = ("img", "input")  # these have no content and no end tag


class Html(str):
    """Markup that is safe to show."""


# False values are left out, so that `condition and tag(...)` works.
Content: TypeAlias = "str | bool | Iterable[Content] | None"


def tag(selector: str, *content: Content, **attributes: object) -> Html:
    """An element. `tag("p.note", text, aria_label="x")` has the class `nbl-note`."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(f"nbl-{c}" for c in classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else html.escape(utf8_safe(str(value)))}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{written}>" + ("" if name in _VOID_TAGS else f"{join(*content)}</{name}>"))


def join(*content: Content) -> Html:
    """Several pieces of content as one piece of markup."""
    parts: list[str] = []
    for item in content:
        if isinstance(item, str):
            parts.append(item if isinstance(item, Html) else html.escape(utf8_safe(item), False))
        elif item and item is not True:
            parts.append(join(*item))
    return Html("".join(parts))


def utf8_safe(text: str) -> str:
    """Text that UTF-8 can hold: a file name or a JSON string may have lone surrogates."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def button(
    label: str, action: str, value: Any = None, style: str = "plain", **more: object
) -> Html:
    """A button that runs one of its view's actions with `value`."""
    data = {"data_action": action, "data_value": json.dumps(value)}
    return tag(f"button.button.{style}", label, **data, **more)


def fold(title: str, *content: Content, open: bool = False) -> Html:
    """A section that the user can expand and collapse."""
    return tag("details.fold", tag("summary", title), *content, open=open, data_key=title)


def notice(level: str, *content: Content) -> Html:
    """A boxed message. The levels are `error`, `warning` and `info`."""
    return tag(f"div.notice.{level}", *content, role="alert" if level == "error" else None)


def message(level: str, *text: Content) -> Html:
    """A notice with one paragraph."""
    return notice(level, tag("p", *text))


def table(
    header: Iterable[Content], rows: Iterable[Iterable[Content]], numbers: Iterable[int]
) -> Html:
    """A table whose columns at the indexes in `numbers` are aligned to the right."""
    right = set(numbers)

    def row(name: str, cells: Iterable[Content]) -> Html:
        return tag("tr", (tag(name + ".number" * (i in right), c) for i, c in enumerate(cells)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div.scroll", tag("table.table", tag("thead", row("th", header)), body))
