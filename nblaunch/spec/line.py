"""Options as words on a line: reading them, and writing the line that gives them back."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.spec.options import (
    DOOR_OPTIONS,
    OPTIONS,
    DoorOptions,
    Option,
    Options,
    find,
    lookup,
    table_for,
)
from nblaunch.spec.spec import Spec
from nblaunch.spec.values import SWITCH

# What a magic expands even between single quotes. A second pair of braces keeps it as text.
PLACEHOLDER = r"\{[A-Za-z_][^{}']*\}"

# For a flag that is not ours: how many values a launcher gives it, or None if none knows it.
Arity = Callable[[str], int | None]


@dataclass(frozen=True)
class Line:
    options: Options
    door: DoorOptions
    rest: tuple[str, ...]  # the target and its arguments, or a cell's argv


def read_line(words: Sequence[str], door: str, launcher_arity: Arity) -> Line:
    """Read options up to the first word that is not one: from there all is the program's."""
    table = table_for(door)
    chosen: dict[str, Any] = {}
    passed: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--module"):
        word = rest.pop(0)
        if word == "--":
            break
        if word[:2] == "-n" and word[2:].isdigit():
            word = f"-n={word[2:]}"
        flag, equals, value = word.partition("=")
        option = lookup(flag, table)
        if option is None and (arity := launcher_arity(flag)) is not None:
            passed += [word, *(_value(flag, rest, table) for _ in range(0 if equals else arity))]
            continue
        option = option or find(flag, table)
        if not equals:
            value = "true" if option.kind is SWITCH else _value(flag, rest, table)
        chosen[option.name] = (
            [*chosen.get(option.name, ()), value] if option.kind.repeats else value
        )
    own = {
        name: DOOR_OPTIONS[name].read(chosen.pop(name)) for name in DOOR_OPTIONS if name in chosen
    }
    options = replace(Options().updated(chosen), launcher_flags=tuple(passed))
    return Line(options, DoorOptions(**own), tuple(rest))


def _value(flag: str, rest: list[str], table: Iterable[Option]) -> str:
    # --sbatch's value is itself flags, some of which we have too.
    if not rest or (flag != "--sbatch" and rest[0].startswith("--")) or rest[0] == "-n":
        option = lookup(flag, table)
        raise OptionError(f"{flag} needs a value{f': {option.kind.expects}' if option else ''}.")
    return rest.pop(0)


def option_words(options: Options) -> list[str]:
    """The words that `read_line` reads as these options."""
    words = []
    for name, value in options.chosen().items():
        option = OPTIONS[name]
        write = option.kind.write
        if isinstance(value, dict):
            texts = [f"{key}={write(item)}" for key, item in value.items()]
        else:
            texts = list(value) if option.kind.repeats else [write(value)]
        for text in texts:
            if option.kind is SWITCH:
                words.append(option.flag)
            else:
                words += [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]
    return [*words, *options.launcher_flags]


def magic_words(spec: Spec) -> list[str]:
    """The magic that launches this spec. A function is written as a cell, which is to call it."""
    target, options = spec.target, option_words(spec.options)
    if target.shipped or target.source is not None:
        shell = ["--shell"] if target.form == "shell" else []
        return ["%%launch", *shell, *options, *(["--", *target.args] if target.args else [])]
    module = ["-m"] if target.form == "module" else []
    return ["%launch", *options, *module, target.entry, *target.args]


def magic_line(words: Sequence[str]) -> str:
    """Join words for a magic, so that nothing in them is expanded."""
    return shlex.join(re.sub(PLACEHOLDER, r"{\g<0>}", word) for word in words)
