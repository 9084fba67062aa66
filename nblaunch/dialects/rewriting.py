"""Writes the options that were chosen into the flags and config files that carry them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.dialects.dialect import Context, Refused, Unreadable
from nblaunch.dialects.sources import BATCH, Source, data_parallel, read, same
from nblaunch.spec.arithmetic import Numbers, resolve
from nblaunch.spec.options import Training

_LAYOUT = ("strategy", "tp", "pp", "cp", "ep", "precision")
_REST = ("seq_len", "epochs", "tokens", "steps", "lr", "schedule", "min_lr", "warmup")
_LENGTHS = ("steps", "tokens", "epochs")
_UNSET = {"strategy": "ddp", "precision": "fp32", "warmup": 0, "min_lr": 0, "grad_accum": 1}


@dataclass(frozen=True)
class Rewritten:
    numbers: Numbers  # what the sources now say, with the options that none of them carries
    left: dict[str, str]  # those options, each with the reason if a dialect gave one
    typed_batch: int | None  # the global batch that the command had, if it should have been kept


def rewrite(
    sources: Callable[[], list[Source]], asked: Numbers, context: Context, typed_world: int | None
) -> Rewritten:
    """`sources` is a function because an edit can bring a config file in, or take one out.

    Writers do what they can. Only reading the result back says whether an option was carried.
    """
    if not sources():
        return Rewritten(asked, dict.fromkeys(asked, ""), None)
    edit = _Edit(sources, dict(asked), context)
    typed = read(sources(), typed_world)
    for option in _LAYOUT:
        edit.carry(option)
    dp = data_parallel(edit.wanted(), context.world)
    typed_dp = data_parallel(typed, typed_world or context.world)
    moved = bool(typed_world and typed_dp and dp and typed_dp != dp)
    before = resolve(Training(**typed), typed_world or context.world or 1).training
    edit.carry_batch(list(_batch_choices(asked, typed, before, typed_dp if moved else None, dp)))
    if dp and "tokens" in asked and "steps" not in asked and (steps := edit.resolved().steps):
        edit.carry("tokens")
        edit.asked["steps"] = steps
    for option in _REST:
        edit.carry(option)
    left = {option: edit.reasons.get(option, "") for option in asked if not edit.holds(option)}
    numbers = edit.wanted(only={**{option: asked[option] for option in left}, **edit.stuck})
    numbers = {**asked, **numbers, **{k: n for k, n in asked.items() if k in _LENGTHS}}
    if "tokens" in asked or isinstance(asked.get("warmup"), str):
        left.pop("seq_len", None)  # it has served, to turn tokens into steps
    if isinstance(edit.resolved().warmup, str):
        left.pop("warmup", None)  # the plan says what is lacking to turn tokens into steps
    if edit.stuck or not dp:  # the plan has the real cause to give
        left = {option: reason for option, reason in left.items() if option not in BATCH}
    kept = moved and not asked.keys() & {"grad_accum", "global_batch_size"}
    return Rewritten(numbers, left, before.global_batch_size if kept else None)


def _batch_choices(
    asked: Numbers, typed: Numbers, before: Training, typed_dp: int | None, dp: int | None
) -> Iterator[Numbers]:
    """The batch numbers to aim for, best first. `typed_dp` is set if dp is no longer that."""
    given = {option: asked[option] for option in BATCH if option in asked}
    size, accum, total = (given.get(option, getattr(before, option)) for option in BATCH)
    pinned = "global_batch_size" in typed

    def pair(**numbers: int | None) -> Numbers:
        return {**{option: n for option, n in numbers.items() if n}, **given}

    if len(given) > 1 or not dp or not (given or typed_dp):
        yield given
    elif "global_batch_size" in given:
        yield pair(batch_size=size) if size else pair(grad_accum=accum)
        if "grad_accum" not in typed and not pinned and (not size or total % (size * dp) == 0):
            yield pair(grad_accum=1)  # for a program that cannot accumulate
    elif "grad_accum" in given:
        yield pair(batch_size=size) if size else pair(global_batch_size=total)
    elif total and size and (pinned or typed_dp):
        if total % (size * dp) == 0 or (pinned and "grad_accum" not in typed):
            yield pair(batch_size=size, global_batch_size=total)
        if not pinned or "grad_accum" in typed:
            yield pair(batch_size=size, grad_accum=accum)
    elif typed_dp and not given and accum and accum * typed_dp % dp == 0:
        yield {"grad_accum": accum * typed_dp // dp}  # right whatever the batch size is
    else:
        yield pair(grad_accum=accum)


class _Edit:
    def __init__(self, sources: Callable[[], list[Source]], asked: Numbers, context: Context):
        self.sources, self.asked, self.context = sources, asked, context
        self.reasons: dict[str, str] = {}
        self.stuck: Numbers = {}  # batch numbers that do not fit together, for the plan to refuse

    def wanted(self, only: Numbers | None = None) -> Numbers:
        """What the sources say now, under the options, or under `only` these."""
        over = self.asked if only is None else only
        numbers = read(self.sources(), self.context.world)
        if over.keys() & _LENGTHS:
            numbers = {k: n for k, n in numbers.items() if k not in _LENGTHS}
        if len(over.keys() & BATCH) > 1:
            numbers = {k: n for k, n in numbers.items() if k not in BATCH}
        return {**numbers, **over}

    def resolved(self, only: Numbers | None = None) -> Training:
        numbers = self.wanted(only)
        return resolve(Training(**numbers), self.context.world or 1).training

    def holds(self, option: str) -> bool:
        """Whether the sources now come to the value that was asked for."""
        now, want = self.resolved({}), self.resolved()
        if option == "tokens":
            return want.steps is None or now.steps == want.steps
        value = getattr(now, option)
        if value is None and all(source.stated(option) is None for source in self.sources()):
            value = _UNSET.get(option)
        return same(option, value, self.asked[option], want)

    def carry(self, option: str, add: bool = True) -> None:
        """Change the option wherever it is set; if that is not enough, add it where it fits."""
        if option not in self.asked:
            return
        for title in [source.title for source in self.sources()]:
            for source in self.sources():
                if source.title == title and (own := source.claim(option)) is not None:
                    self._write(source, option, own)
        # A strategy is the launcher's to apply, where it can; all else is first the program's.
        launcher_first = sorted(self.sources(), key=lambda source: option not in source.yields)
        for source in launcher_first if option == "strategy" else self.sources():
            if add and source.stated(option) is None and not self.holds(option):
                self._write(source, option, None)

    def carry_batch(self, choices: list[Numbers]) -> None:
        chosen = {option: self.asked[option] for option in BATCH if option in self.asked}
        for choice in filter(None, choices):
            self.asked = {k: n for k, n in self.asked.items() if k not in BATCH} | choice
            batch = {k: n for k, n in self.wanted().items() if k in choice or k in _LAYOUT}
            outcome = resolve(Training(**batch), self.context.world or 1)
            if self.context.world is None or outcome.dp is None:
                outcome = replace(outcome, training=Training(**choice), problems=())
            if any(problem.option in BATCH for problem in outcome.problems):
                self.stuck = choice
                return
            full = outcome.training.numbers() if len(choice) > 1 else choice
            self.asked |= {option: full[option] for option in BATCH if option in full}
            for add in (False, True):
                for option in BATCH:
                    self.carry(option, add)
            if all(self.holds(option) for option in choice):
                break
        self.asked = {k: n for k, n in self.asked.items() if k not in BATCH} | chosen

    def _write(self, source: Source, option: str, own: Any) -> None:
        want, asked = self.resolved(), self.asked[option]
        if option not in source.dialect.fields or same(option, own, asked, want):
            return
        if isinstance(ratio := self.wanted().get("warmup"), float):
            want = replace(want, warmup=ratio)
        if isinstance(value := getattr(want, option), str) and option == "warmup":
            return  # tokens that cannot be turned into steps, which the plan refuses
        try:
            context = replace(self.context, training=want)
            source.dialect.fields[option].write(source.settings, value, context)
        except (Refused, Unreadable) as reason:
            self.reasons[option] = str(reason).rstrip(".")
