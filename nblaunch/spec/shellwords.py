"""Quotes masked text for bash, with a variable in the place of each secret."""

import re
import shlex
from collections.abc import Mapping, Sequence

from nblaunch.spec.secrets import MASK, is_secret

_NAME_BEFORE = re.compile(r"""([A-Za-z_][\w.-]*)["']?(?: *[=:] *| +)["']?[^\s"'=]*$""")
_MARKER = "\0"  # surrounds the name of a variable; no word can contain it


def variable_for(name: str) -> str:
    """Returns a variable name for the secret of a flag or key. The name has no other use."""
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_").upper().lstrip("0123456789")
    return plain if is_secret(plain, "x") else f"{plain}_SECRET".lstrip("_")


class Quoter:
    """Quotes words, commands and scripts.

    `paths` maps each path to the variable that replaces it. `needed` collects the variables that
    must hold secrets.
    """

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths
        self.needed: list[str] = []

    def need(self, name: str) -> str:
        """Adds a variable to `needed`, and returns its name."""
        if name not in self.needed:
            self.needed.append(name)
        return name

    def word(self, text: str, before: str = "") -> str:
        """Quotes one word. `before` is the text that precedes it, which may name its secret."""
        for path, name in self._paths.items():
            text = text.replace(path, f"{_MARKER}{name}{_MARKER}")
        parts = self._mark_secrets(text, before).split(_MARKER)
        quoted = (
            f'"${{{part}}}"' if index % 2 else part and shlex.quote(part)
            for index, part in enumerate(parts)
        )
        return "".join(quoted) or "''"

    def command(self, words: Sequence[str]) -> str:
        """Quotes a command, with each flag and its values on a line of their own."""
        text = ""
        for before, word in zip(["", *words], words, strict=False):
            breaks = word.startswith("--") or (before.startswith("--") and "=" in before)
            text += (" \\\n    " if breaks else " ") + self.word(word, f"{before} ")
        return text.lstrip()

    def script(self, text: str) -> str:
        """Puts variables in a script's text, where a secret may be inside single quotes."""
        lines = []
        for line in text.split("\n"):
            done = ""
            for index, part in enumerate(self._mark_secrets(line, "").split(_MARKER)):
                if index % 2:
                    part = f"'\"${{{part}}}\"'" if _in_single_quotes(done) else f"${{{part}}}"
                done += part
            lines.append(done)
        return "\n".join(lines)

    def template(self, text: str) -> tuple[str, list[str]]:
        """Puts `${VARIABLE}` in the place of each secret, and also returns those variables."""
        parts = self._mark_secrets(text, "").split(_MARKER)
        filled = (f"${{{part}}}" if index % 2 else part for index, part in enumerate(parts))
        return "".join(filled), parts[1::2]

    def _mark_secrets(self, text: str, before: str) -> str:
        done, *rest = text.split(MASK)
        for part in rest:
            named = _NAME_BEFORE.search((before + done)[-200:])
            done += f"{_MARKER}{self.need(variable_for(named[1] if named else ''))}{_MARKER}{part}"
        return done


def _in_single_quotes(start: str) -> bool:
    quote = ""
    for mark in re.findall(r"""\\.|['"]""", start):
        if mark == quote or (not quote and len(mark) == 1):
            quote = "" if quote else mark
    return quote == "'"
