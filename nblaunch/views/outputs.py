"""What a job's ranks have displayed, a few at a time, and with nothing in it that could run."""

import base64
import functools
import itertools
import re
from collections import deque
from dataclasses import dataclass

import nh3

from nblaunch.client.job import Job
from nblaunch.diagnosis.stacks import name_ranks
from nblaunch.spec.sizes import format_size
from nblaunch.store.outputs import Bundle, EntryReader, OutputEntry
from nblaunch.views import units
from nblaunch.views.markup import Content, Html, button, join, tag, utf8_safe

PAGE_SIZE = 6
PAGE_BYTES = 1 << 21  # of bundles
MAX_TEXT = 4000  # characters
MAX_HTML = 100_000  # characters, inline images aside
MAX_KEPT = 1000  # the newest
_INDEX_BYTES = 1 << 18
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
# None of these can load a file, or lay an element over the page.
_STYLES = {
    *("background-color", "color", "font-family", "font-size", "font-style", "font-weight"),
    *("border", "padding", "text-align", "text-decoration", "white-space"),
}


@dataclass
class _Item:
    """An output, and the ranks that displayed the same at the same step."""

    entry: OutputEntry
    ranks: list[int]


class OutputPane:
    def __init__(self, job: Job) -> None:
        self._job, self._reader = job, EntryReader(job.run, _INDEX_BYTES)
        self._items: deque[_Item] = deque(maxlen=MAX_KEPT)
        self._count = 0  # with those that were dropped
        self._end: int | None = None  # of the page; None follows the newest
        self._content = functools.lru_cache(2 * PAGE_SIZE)(self._load)

    @property
    def has_older(self) -> bool:
        """Whether the newest page leaves any out."""
        return len(self._page(self._count)) < self._count or self._reader.has_skipped

    def refresh(self) -> None:
        for entry in self._reader.read():
            if same := self._same_from_another_rank(entry):
                same.ranks.append(entry.rank)
            else:
                self._items.append(_Item(entry, [entry.rank]))
                self._count += 1

    def turn(self, direction: int) -> None:
        end = self._page_end()
        if direction < 0:
            self._end = end - len(self._page(end))
        else:  # the furthest page that leaves no gap
            ends = range(end + 1, min(end + PAGE_SIZE, self._count) + 1)
            end = max((n for n in ends if n - len(self._page(n)) <= end), default=self._count)
            self._end = None if end == self._count else end

    def html(self, live: bool = True) -> Html:
        page = self._page(end := self._page_end() if live else self._count)
        figures = tag("div.gallery", map(self._figure, page))
        return join(self._title(end - len(page), end, live), figures) if page else Html()

    @property
    def _dropped(self) -> int:
        return self._count - len(self._items)

    def _page_end(self) -> int:
        return self._count if self._end is None else max(self._end, self._dropped + 1)

    def _same_from_another_rank(self, new: OutputEntry) -> _Item | None:
        for item in list(itertools.islice(reversed(self._items), 50))[::-1]:
            old = item.entry
            is_same = (old.step, old.name, old.checksum) == (new.step, new.name, new.checksum)
            if is_same and new.rank not in item.ranks:
                return item
        return None

    def _page(self, end: int) -> list[_Item]:
        page: list[_Item] = []
        size, index = 0, end - self._dropped
        while index > 0 and len(page) < PAGE_SIZE:
            index -= 1
            own = self._items[index].entry.size
            if (size := size + own * (own <= PAGE_BYTES)) > PAGE_BYTES:
                break
            page.insert(0, self._items[index])
        return page

    def _title(self, start: int, end: int, live: bool) -> Html:
        has_skipped, is_oldest = self._reader.has_skipped, start == self._dropped
        place = "" if has_skipped else f"{start + 1:,}–{end:,} of {self._count:,}"
        more = is_oldest and (has_skipped or start > 0) and " job.outputs() has older ones."
        older = button("Older", "outputs", -1, disabled=is_oldest)
        newer = button("Newer", "outputs", 1, disabled=end == self._count)
        buttons = live and end - start < self._count and (older, newer)
        title = tag("b", "Displayed"), " ", tag("span.muted.grow", place, more)
        return tag("div.row.heading", title, buttons)

    def _figure(self, item: _Item) -> Html:
        entry = item.entry
        step = "" if entry.step is None else f"step {entry.step:,}"
        parts = step, self._job.mask(entry.name), name_ranks(item.ranks).lower()
        caption = tag("div.muted", " · ".join(filter(None, parts)))
        content = tag("div.scroll", self._content(entry))
        return tag("div.displayed", caption, content, data_key=f"{entry.rank}-{entry.offset}")

    def _load(self, entry: OutputEntry) -> Html:
        if entry.size <= PAGE_BYTES:
            return join(_safe_html(self._job.output(entry).data))
        return tag(
            "p.muted", f"{format_size(entry.size)} is too much to show. job.outputs() has it."
        )


def _safe_html(data: Bundle) -> Content:
    """The richest form that can be shown."""
    texts = {kind: utf8_safe(text) for kind, text in data.items() if isinstance(text, str)}
    if svg := texts.get("image/svg+xml"):  # no script runs in an image
        texts["image/svg+xml"] = base64.b64encode(svg.encode()).decode()
    for kind in ("image/png", "image/jpeg", "image/svg+xml"):
        if _BASE64.fullmatch(texts.get(kind, "")):
            return tag("img", src=f"data:{kind};base64,{texts[kind]}", alt="An image from the job")
    cleaned = _cleaned(texts.get("text/html", ""))
    has_content = "src=" in cleaned or nh3.clean(cleaned, tags=set()).strip()
    if has_content and len(re.sub(r'"data:[^"]*"', "", cleaned)) <= MAX_HTML:
        return tag("div.html", Html(cleaned))
    text = texts.get("text/markdown") or texts.get("text/latex") or texts.get("text/plain", "")
    unshown = "text/html" in texts and tag("p.muted", "Its HTML needs scripts, or is too long.")
    return tag("pre", units.clip(text, MAX_TEXT)), unshown


def _cleaned(html: str) -> str:
    def keep(element: str, attribute: str, value: str) -> str | None:
        start = {"src": "data:image/", "href": "http"}.get(attribute, "")
        return value if value.startswith(start) else None

    return nh3.clean(
        html,
        attributes={**nh3.ALLOWED_ATTRIBUTES, "*": {"style", "title"}},
        attribute_filter=keep,
        filter_style_properties=_STYLES,
        url_schemes={"http", "https", "data"},
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )
