"""Named values that can be read and edited in place, such as the flags of a command."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nblaunch.spec.plan import Change

_TRUE, _FALSE = ("true", "yes", "t", "y", "1"), ("false", "no", "f", "n", "0")
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z][A-Za-z_-]*)(?:(=|(?=\d))(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"(\+{0,2}[A-Za-z_][\w./-]*)=(.*)", re.DOTALL)
_BEFORE_OVERRIDES = ("--cfg_options", "--options", "--opts", "--overrides", "--multirun")


class Settings(ABC):
    """It remembers each edit, so that the view can show what changed."""

    def __init__(self) -> None:
        self._changes: dict[str, Change] = {}

    @abstractmethod
    def get(self, key: str) -> Any:
        """The value; True for a bare flag, and None if the key is absent."""

    @abstractmethod
    def set(self, key: str, value: Any) -> None:
        """Change or add a value. None removes it."""

    @abstractmethod
    def label(self, key: str) -> str:
        """The key as the user wrote it, and where, for a message."""

    def find(self, *keys: str) -> str | None:
        """The first of these keys that is present."""
        return next((key for key in keys if self.get(key) is not None), None)

    def on(self, key: str) -> bool:
        """Whether a switch is on, be it bare or followed by True or False."""
        return str(self.get(key)).lower() not in ("none", *_FALSE)

    def note(self, what: str, old: Any, new: Any) -> None:
        first = self._changes[what].old if what in self._changes else _shown(old)
        self._changes[what] = Change(what, first, _shown(new))

    @property
    def changes(self) -> list[Change]:
        return [change for change in self._changes.values() if change.old != change.new]


def _shown(value: Any) -> str | None:
    return None if value is None else "on" if value is True else str(value)


@dataclass
class Argument:
    """A flag and its value, a `key=value` override, or (with no key) any other word."""

    key: str | None
    typed: str
    value: str | None = None
    joint: str = " "

    def words(self) -> list[str]:
        if self.value is None:
            return [self.typed]
        if self.joint == " ":
            return [self.typed, self.value]
        return [self.typed + self.joint + self.value]


def key_of(flag: str) -> str:
    """One name for `--a-b` and `--a_b`. A key with no leading dash is an override's."""
    name = flag.lstrip("-+")
    return "-" * (len(flag) - len(flag.lstrip("-"))) + name.replace("-", "_")


class Arguments(Settings):
    """A command's words. What is not edited keeps its spelling and its place."""

    def __init__(self, arguments: Iterable[Argument] = (), joint: str = " ") -> None:
        super().__init__()
        self._all = list(arguments)
        self._joint = joint  # between a flag that is added and its value

    @classmethod
    def of(cls, words: Sequence[str]) -> Arguments:
        """Read a program's words. Its parser is unknown, so a flag takes the word after it."""
        end = words.index("--") if "--" in words else len(words)
        found: list[Argument] = []
        for word in words[:end]:
            last = found[-1] if found else Argument(None, "")
            if flag := _FLAG.fullmatch(word):
                joint = " " if flag[2] is None else flag[2]
                found.append(Argument(key_of(flag[1]), flag[1], flag[3], joint))
            elif last.key and last.value is None and last.key not in _BEFORE_OVERRIDES:
                last.value = word
            elif override := _OVERRIDE.fullmatch(word):
                found.append(Argument(key_of(override[1]), override[1], override[2], "="))
            else:
                found.append(Argument(None, word))
        return cls([*found, *(Argument(None, word) for word in words[end:])])

    def words(self) -> list[str]:
        return [word for argument in self._all for word in argument.words()]

    def names(self) -> list[str]:
        """The keys that are present, each once."""
        return list(dict.fromkeys(argument.key for argument in self._all if argument.key))

    def _named(self, key: str) -> list[Argument]:
        key = key_of(key)
        return [argument for argument in self._all if argument.key == key]

    def get(self, key: str) -> Any:
        if not (named := self._named(key)):
            return None
        return True if named[-1].value is None else named[-1].value  # the last wins, as in argparse

    def following(self, key: str, count: int) -> list[str]:
        """The values of a flag that takes several."""
        start = self._all.index(self._named(key)[-1])
        return Arguments(self._all[start:]).words()[1 : count + 1]

    def label(self, key: str) -> str:
        return next((argument.typed for argument in reversed(self._named(key))), key)

    def set(self, key: str, value: Any) -> None:
        named = self._named(key)
        self.note(self.label(key), self.get(key), value)
        text = None if value is True else str(value)
        if value is None:
            self._all = [argument for argument in self._all if argument not in named]
        elif not named:
            end = next((i for i, a in enumerate(self._all) if a.typed == "--"), len(self._all))
            self._all.insert(end, Argument(key_of(key), key, text, self._joint))
        for argument in named:
            argument.value = text

    def switch(self, key: str, on: bool) -> None:
        """Turn a switch on or off, in the form in which it was typed."""
        value = self.get(key)
        if self.on(key) == on:
            return
        if isinstance(value, str) and value.lower() in (*_TRUE, *_FALSE):
            self.set(key, str(on))
        elif isinstance(value, str):  # the word after it was a positional one, and stays
            self.note(self.label(key), True, None)
            for argument in self._named(key):
                argument.key, argument.typed, argument.value = None, value, None
        else:
            self.set(key, on or None)
