"""Tab completion of options and their values on a launch line."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from nblaunch.spec.options import MAGICS, lookup, table_for

_LAUNCH_LINE = re.compile(r"(?:\A\s*%%|^[ \t]*%)launch[ \t](?:.*\\\n)*.*\Z", re.MULTILINE)


def register(shell: Any) -> None:
    shell.Completer.custom_matchers.append(context_matcher(identifier="nblaunch")(_match))


def candidates(before_cursor: str) -> list[str]:
    """The whole words that the one at the cursor could become."""
    line = _LAUNCH_LINE.search(before_cursor)
    if line is None:
        return []
    *_, previous, word = re.split(r"[\s\\]+", line[0])
    table = table_for(MAGICS)
    flag, equals, value = word.partition("=")
    if word.startswith("-") and not equals:
        return [f for option in table for f in option.flags if f.startswith(word.replace("_", "-"))]
    owner = flag if equals else previous
    option = lookup(owner, table) if owner.startswith("-") else None
    choices = option.kind.choices if option else ()
    lead, start = (f"{flag}=", value) if equals else ("", word)
    return [lead + choice for choice in choices if choice.startswith(start)]


def _match(context: Any) -> dict[str, Any]:
    lines = context.full_text.split("\n")[: context.cursor_line]
    before = "\n".join([*lines, context.text_until_cursor])
    word = re.split(r"\s", before)[-1]
    found = [SimpleCompletion(text, type="param") for text in candidates(before)]
    return {"completions": found, "matched_fragment": word, "suppress": bool(found)}
