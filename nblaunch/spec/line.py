"""Reads options from the words of a command line or a magic, and writes them back as words."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nblaunch.errors import OptionError
from nblaunch.spec.options import (
    FRONTEND_OPTIONS,
    OPTIONS,
    FrontendOptions,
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

PAIRS = ("env", "params")  # the options that hold names with values

# Returns how many values a launcher's flag takes, or None if no launcher has the flag.
Arity = Callable[[str], int | None]


@dataclass(frozen=True)
class Line:
    """A parsed command line or magic line."""

    options: Options
    frontend: FrontendOptions
    rest: tuple[str, ...]  # the target and its arguments, or a cell's argv
    # The key of each option that was typed, as in `option_texts`, and the indexes of its words.
    positions: tuple[tuple[str, range], ...] = field(default=(), compare=False)


def read_line(words: Sequence[str], frontend: str, launcher_arity: Arity) -> Line:
    """Reads options up to the first word that is not one. The rest belongs to the program."""
    table = table_for(frontend)
    chosen: dict[str, Any] = {}
    launcher_flags: list[str] = []
    rest, positions = list(words), []
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--module"):
        start, word = len(words) - len(rest), rest.pop(0)
        if word == "--":
            break
        if word[:2] == "-n" and word[2:].isdigit():
            word = f"-n={word[2:]}"
        flag, equals, value = word.partition("=")
        option = lookup(flag, table)
        if option is None and (arity := launcher_arity(flag)) is not None:
            values = [_pop_value(flag, rest, table) for _ in range(0 if equals else arity)]
            launcher_flags += [word, *values]
            continue
        option = option or find(flag, table)
        if not equals:
            value = "true" if option.kind is SWITCH else _pop_value(flag, rest, table)
        chosen[option.name] = (
            [*chosen.get(option.name, ()), value] if option.kind.repeats else value
        )
        key = f"{option.name}.{value.partition('=')[0]}" if option.name in PAIRS else option.name
        positions.append((key, range(start, len(words) - len(rest))))
    given = [option for name, option in FRONTEND_OPTIONS.items() if name in chosen]
    own = {option.name: option.read(chosen.pop(option.name)) for option in given}
    options = replace(Options().updated(chosen), launcher_flags=tuple(launcher_flags))
    return Line(options, FrontendOptions(**own), tuple(rest), tuple(positions))


def _pop_value(flag: str, rest: list[str], table: Iterable[Option]) -> str:
    # --sbatch's value is itself flags, some of which we have too.
    if not rest or (flag != "--sbatch" and rest[0].startswith("--")) or rest[0] == "-n":
        option = lookup(flag, table)
        raise OptionError(f"{flag} needs a value{f': {option.kind.expects}' if option else ''}.")
    return rest.pop(0)


def option_words(options: Options) -> list[str]:
    """Returns the words that `read_line` reads as these options."""
    words = []
    for name, value in options.chosen().items():
        option = OPTIONS[name]
        write = option.write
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
    """Returns the magic that launches this spec. A function becomes a cell that calls it."""
    target, options = spec.target, option_words(spec.options)
    if target.shipped or target.source is not None:
        shell = ["--shell"] if target.form == "shell" else []
        return ["%%launch", *shell, *options, *(["--", *target.args] if target.args else [])]
    module = ["-m"] if target.form == "module" else []
    return ["%launch", *options, *module, target.entry, *target.args]


def magic_line(words: Sequence[str]) -> str:
    """Joins words for a magic, so that nothing in them is expanded."""
    return shlex.join(re.sub(PLACEHOLDER, r"{\g<0>}", word) for word in words)
