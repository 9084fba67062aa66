"""The numbers that a job's flags and config files give together, and where they disagree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nblaunch.dialects.dialect import OTHER, Context, Dialect, Unreadable
from nblaunch.spec.arithmetic import Numbers, warmup_steps
from nblaunch.spec.options import OPTIONS, Training
from nblaunch.spec.problems import Problem, error, use, warning
from nblaunch.spec.settings import Settings

BATCH = ("batch_size", "grad_accum", "global_batch_size")


@dataclass(frozen=True)
class Source:
    """One place that gives numbers. In a list of sources, a later one wins."""

    title: str
    dialect: Dialect
    settings: Settings
    yields: tuple[str, ...] = ()  # the options in which it loses even to an earlier one
    insists: tuple[str, ...] = ()  # those in which it fails at start-up rather than lose

    def stated(self, option: str) -> Any:
        field = self.dialect.fields.get(option)
        try:
            return field.read(self.settings) if field else None
        except Unreadable:
            return OTHER  # `problems` reports it

    def claim(self, option: str) -> Any:
        """The value that must change with the option: where it insists, even its default."""
        stated = self.stated(option)
        by_default = stated is None and option in self.insists
        return self.dialect.defaults.get(option) if by_default else stated


def read(sources: Sequence[Source], world: int | None = None) -> Numbers:
    """The numbers that are stated, and then the frameworks' defaults for the rest."""
    numbers: Numbers = {}
    for source in sources:
        for option in source.dialect.fields:
            loses = option in source.yields and option in numbers
            if not loses and (stated := source.stated(option)) is not None:
                numbers[option] = stated
    for source in sources:
        for option, default in source.dialect.defaults.items():
            derived = option in BATCH and len(numbers.keys() & BATCH) > 1
            if not derived and not (option == "epochs" and "steps" in numbers):
                numbers.setdefault(option, default)
    numbers = {option: value for option, value in numbers.items() if value is not OTHER}
    if any(s.dialect.rounds_batch and s.settings.on(s.dialect.rounds_batch) for s in sources):
        unit = numbers.get("batch_size", 0) * (data_parallel(numbers, world) or 0)
        if 0 < unit < numbers.get("global_batch_size", 0):
            numbers["global_batch_size"] -= numbers["global_batch_size"] % unit
    return numbers


def data_parallel(numbers: Numbers, world: int | None) -> int | None:
    model: int = math.prod(numbers.get(axis, 1) for axis in ("tp", "pp", "cp"))
    return world // model if world and world % model == 0 else None


def same(option: str, one: Any, other: Any, training: Training) -> bool:
    """Whether two values of an option come to the same in this run."""
    if one is OTHER or other is OTHER:
        return False
    if option == "warmup" and None not in (one, other):
        tokens = (training.global_batch_size or 0) * (training.seq_len or 0)
        steps = [warmup_steps(length, training.steps, tokens) for length in (one, other)]
        one, other = (one, other) if None in steps else steps
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other)
    return bool(one == other)


def problems(sources: Sequence[Source], context: Context) -> list[Problem]:
    """Values that cannot be read, each dialect's own rules, and sources that disagree."""
    found: dict[str, Problem] = {}
    for source in sources:
        for option, field in source.dialect.fields.items():
            try:
                field.read(source.settings)
            except Unreadable as cause:
                found.setdefault(str(cause), error(str(cause), option))
        try:
            found |= {p.message: p for p in source.dialect.rules(source.settings, context)}
        except Unreadable as cause:
            found.setdefault(str(cause), error(str(cause)))
    return [*found.values(), *_conflicts(sources, context.training)]


def _conflicts(sources: Sequence[Source], training: Training) -> Iterator[Problem]:
    for index, source in enumerate(sources[:-1]):
        for option in source.dialect.fields.keys() - source.yields:
            own, used = source.claim(option), getattr(training, option)
            if own is None or own is OTHER or used is None or same(option, own, used, training):
                continue
            if option == "warmup" and isinstance(used, str):
                continue
            rivals = BATCH if option in BATCH else (option,)
            later = [
                s
                for s in sources[index + 1 :]
                if option not in s.yields and any(s.stated(rival) is not None for rival in rivals)
            ]
            if later:
                yield _conflict(option, source, own, later[-1], used)


def _conflict(option: str, loser: Source, own: Any, winner: Source, used: Any) -> Problem:
    row = OPTIONS[option]
    values = [row.kind.write(value) for value in (own, used)]
    what = option.replace("_", " ").replace("grad accum", "accumulation")
    message = f"{loser.title} has {what} {values[0]}, but {winner.title} makes it {values[1]}"
    fixes = use(option, *values)
    if option not in loser.insists:
        return warning(f"{message}, and wins. Give {row.flag} to set both.", option, *fixes)
    level = error if loser.stated(option) is not None else warning  # a script may change a default
    advice = f'Give {row.flag} to set both, or write "auto" in the file.'
    return level(f"{message}, and the two must agree. {advice}", option, *fixes)
