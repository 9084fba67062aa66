"""The launchers' own flags, as their own parsers have them.

Importing a launcher takes seconds, so its parser is asked once for each version and the answer is
kept on disk. `known_flags.json` is that answer for one version of each, and also stands in for a
launcher that is not installed.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nblaunch.engines.launchers import ACCELERATE, TORCHRUN, Launcher
from nblaunch.spec.codec import decode
from nblaunch.spec.options import nearest
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.settings import Argument, Arguments, key_of

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    arity: int
    choices: tuple[str, ...] = ()
    whole: bool = False  # it takes a whole number
    default: bool = False  # it has a default


@dataclass(frozen=True)
class Parser:
    version: str
    abbreviates: bool
    flags: dict[str, Flag]  # by argparse's `dest`

    def matches(self, word: str) -> list[str]:
        """The flags that a word is a spelling of, or else an abbreviation of."""
        pairs = [(name, key_of(s)) for name, flag in self.flags.items() for s in flag.spellings]
        key = key_of(word)
        short = self.abbreviates and len(word) > 2 and word.startswith("--")
        exact = [name for name, spelling in pairs if spelling == key]
        return exact[:1] or [name for name, spelling in pairs if short and spelling.startswith(key)]

    def name_of(self, word: str) -> str | None:
        names = set(self.matches(word))
        return names.pop() if len(names) == 1 else None

    def spelling(self, name: str) -> str:
        """How to write a flag that we add."""
        spellings = self.flags[name].spellings if name in self.flags else ()
        return next((s for s in spellings if s.startswith("--")), f"--{name}")

    def split(self, words: Sequence[str]) -> tuple[list[Argument], list[str]]:
        """The launcher's own arguments, and the words from the program on."""
        own, rest = [], list(words)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            typed, equals, value = rest.pop(0).partition("=")
            name = self.name_of(typed)
            key = key_of(self.spelling(name) if name else typed)
            if equals:
                own.append(Argument(key, typed, value, "="))
            elif rest and (self.flags[name].arity if name else _is_value(rest, own)):
                lacking = rest[0].startswith("--")
                own.append(Argument(key, typed, None if lacking else rest.pop(0)))
            else:
                own.append(Argument(key, typed))
        return own, rest

    def check(self, arguments: Arguments, title: str) -> Iterator[Problem]:
        for key in arguments.names():
            typed, value = arguments.label(key), arguments.get(key)
            if (name := self.name_of(key)) is None:
                near = nearest(typed, map(self.spelling, self.flags))
                hint = f" Did you mean {near}?" if near else ""
                yield warning(f"{title} {self.version} has no {typed}. It is passed on.{hint}")
            elif (flag := self.flags[name]).arity and value is True:
                yield error(f"{title}'s {typed} needs a value.")
            elif flag.whole and not value.lstrip("+-").replace("_", "").strip().isdigit():
                yield error(f"{title}'s {typed} takes a whole number, not {value!r}.")
            elif flag.choices and value.lower() not in map(str.lower, flag.choices):
                yield error(f"{title}'s {typed} takes {', '.join(flag.choices)}, not {value!r}.")


def _is_value(rest: list[str], before: list[Argument]) -> bool:
    """Whether the word after an unknown flag is its value, and not the program."""
    if rest[0].startswith("-") or rest[0].endswith(".py") or len(rest) == 1:
        return False
    module = any(argument.key == "--module" for argument in before)
    return not (module and rest[1].startswith("-"))


@functools.cache
def _known() -> dict[str, Any]:
    return dict(json.loads((_HERE / "known_flags.json").read_bytes()))


@functools.cache
def parser_of(launcher: Launcher, python: str | None = None, version: str | None = None) -> Parser:
    """The parser of the launcher's `version`, which `python` has. Without one, the known one."""
    module = launcher.parser or launcher.module
    described = _known()[module]
    if python and version and version.partition("+")[0] != described["version"]:
        described = _ask(module, python, version) or described
    return decode(Parser, described)


def _ask(module: str, python: str, version: str) -> Any:
    import platformdirs

    saved = platformdirs.user_cache_path("nblaunch") / "flags" / f"{module}-{version}.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads(saved.read_bytes())[module]
    try:
        command = [python, str(_HERE / "dump_flags.py"), module]
        text = subprocess.run(command, capture_output=True, timeout=300).stdout.splitlines()[-1]
        described = json.loads(text)[module]
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return None  # a launcher that cannot be imported says why itself, when it is started
    with contextlib.suppress(OSError):
        saved.parent.mkdir(parents=True, exist_ok=True)
        aside = saved.with_suffix(f".{os.getpid()}")
        aside.write_bytes(text)
        aside.replace(saved)
    return described


def _exact(parser: Parser, flag: str) -> Flag | None:
    spelled = (f for f in parser.flags.values() if key_of(flag) in map(key_of, f.spellings))
    return next(spelled, None)


def _installed(launcher: Launcher) -> Parser:
    from importlib import metadata

    try:
        return parser_of(launcher, sys.executable, metadata.version(launcher.package))
    except metadata.PackageNotFoundError:
        return parser_of(launcher)


def owners(flag: str) -> dict[Launcher, Flag]:
    """Which of torchrun and Accelerate have this very flag."""
    for parser in (parser_of, _installed):
        found = {each: _exact(parser(each), flag) for each in (TORCHRUN, ACCELERATE)}
        if owned := {launcher: own for launcher, own in found.items() if own}:
            return owned
    return {}


def launcher_arity(flag: str) -> int | None:
    """How many values torchrun or Accelerate gives this flag; None if neither has it."""
    return next((own.arity for own in owners(flag).values()), None)
