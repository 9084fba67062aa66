"""Writes masked text for bash, with a variable in the place of each secret."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from nblaunch.spec.secrets import MASK, is_secret

_NAME_BEFORE = re.compile(r"""([A-Za-z_][\w.-]*)["']?(?:=|:? +)["']?[^\s"'=]*$""")
_SLOT = "\0"  # no word can hold it


def variable_for(name: str) -> str:
    """The variable for the secret of a flag or key. It is never one that has another use."""
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_").upper().lstrip("0123456789")
    return plain if is_secret(plain, "x") else f"{plain}_SECRET".lstrip("_")


class Quoter:
    """`places` maps paths to the variables that stand for them. `needed` collects the secrets'."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._places = places
        self.needed: list[str] = []

    def need(self, name: str) -> str:
        if name not in self.needed:
            self.needed.append(name)
        return name

    def word(self, text: str, before: str = "") -> str:
        """`before` is the text that precedes it, which may name its secret."""
        for path, name in self._places.items():
            text = text.replace(path, f"{_SLOT}{name}{_SLOT}")
        parts = self._slotted(text, before).split(_SLOT)
        quoted = (
            f'"${{{part}}}"' if index % 2 else part and shlex.quote(part)
            for index, part in enumerate(parts)
        )
        return "".join(quoted) or "''"

    def command(self, words: Sequence[str]) -> str:
        """One flag and its values to a line."""
        text = ""
        for before, word in zip(["", *words], words, strict=False):
            breaks = word.startswith("--") or (before.startswith("--") and "=" in before)
            text += (" \\\n    " if breaks else " ") + self.word(word, f"{before} ")
        return text.lstrip()

    def script(self, text: str) -> str:
        """A script's own text, in which a secret may stand within single quotes."""
        lines = []
        for line in text.split("\n"):
            done = ""
            for index, part in enumerate(self._slotted(line, "").split(_SLOT)):
                if index % 2:
                    part = f"'\"${{{part}}}\"'" if _in_single_quotes(done) else f"${{{part}}}"
                done += part
            lines.append(done)
        return "\n".join(lines)

    def _slotted(self, text: str, before: str) -> str:
        done, *rest = text.split(MASK)
        for part in rest:
            named = _NAME_BEFORE.search((before + done)[-200:])
            done += f"{_SLOT}{self.need(variable_for(named[1] if named else ''))}{_SLOT}{part}"
        return done


def _in_single_quotes(start: str) -> bool:
    quote = ""
    for mark in re.findall(r"""\\.|['"]""", start):
        if mark == quote or (not quote and len(mark) == 1):
            quote = "" if quote else mark
    return quote == "'"
