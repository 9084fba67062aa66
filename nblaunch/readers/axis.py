"""Puts one process's readings on one rising axis of steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nblaunch.readers import names
from nblaunch.readers.bars import Bar
from nblaunch.readers.lines import Reading

_REMEMBERED = 2000  # formats, names, bars or epochs; more than that are forgotten


class Point(NamedTuple):
    step: int
    values: dict[str, float]
    exact: bool = True  # the program named this step; otherwise it was worked out


@dataclass
class _Counter:
    """A count that may start again at each epoch."""

    offset: int = 0
    count: int | None = None
    of: int | None = None
    epoch: float | None = None
    offsets: dict[float, int] = field(default_factory=dict)  # by epoch, for a run that resumes
    restarted: bool = False
    is_bar: bool = False  # which shows one count again when its epoch is relabelled

    def step(self, count: int, of: int | None, epoch: float | None, trusts_order: bool) -> int:
        if self.count is not None:
            later = epoch is not None and self.epoch is not None and epoch > self.epoch
            fell = count < self.count and trusts_order and not self.restarted
            if fell or (later and count <= self.count - self.is_bar):
                self.offset += self.of or self.count + (count == 0)
            elif epoch in self.offsets and (self.restarted or not trusts_order):
                self.offset = self.offsets[epoch]
            elif self.restarted and epoch is None:
                self.offset = 0
        if epoch is not None and len(self.offsets) < _REMEMBERED:
            self.offsets[epoch] = self.offset
        self.count, self.of, self.epoch, self.restarted = count, of, epoch, False
        return self.offset + count

    def total(self, epochs: int | None) -> int | None:
        """The steps of the whole run, which a count within an epoch gives only with `epochs`."""
        last = (epochs or 0) if self.offset else 1
        if self.of and epochs and self.epoch is not None and 0 <= self.epoch <= last:
            return self.offset + self.of * (epochs - int(self.epoch) + 1)
        return None if self.offset else self.of


class Axis:
    """`merged` is for several ranks' output in one stream, where a count may fall by chance."""

    def __init__(self, merged: bool = False) -> None:
        self.step: int | None = None
        self.total: int | None = None
        self._merged = merged
        self._points: list[Point] = []
        self._counters: dict[tuple[str, str], _Counter] = {}  # one for each format of line
        self._trained = False  # some line or bar has given values of the training
        self._lines_count = False  # lines give the loss with its step, so a plain bar adds nothing
        self._latest = Point(0, {})  # of those that came with a step of their own
        self._placed: dict[str, int] = {}  # the last step of each name that came without one
        self._bar: Bar | None = None  # the training's bar, as last drawn
        self._bar_counter = _Counter(is_bar=True)
        self._bar_proven = False
        self._outer_bars: set[tuple[str, int | None]] = set()
        self._shown: dict[str, str] = {}
        self._waiting: Reading | None = None

    @property
    def has_bar(self) -> bool:
        """Whether a bar gives the step."""
        return self._bar is not None and not self._lines_count

    def take(self) -> list[Point]:
        points, self._points = self._points, []
        return points

    def restart(self) -> None:
        """The process has ended; another may go on from any earlier step."""
        self._place_waiting()
        for counter in (*self._counters.values(), self._bar_counter):
            counter.restarted = True
        if self._bar or self._lines_count:
            self._placed.clear()

    def follows(self, bar: Bar) -> bool:
        return self._bar is not None and self._bar.name == bar.name

    def line(self, reading: Reading) -> None:
        again = self._waiting and self._waiting.values.keys() == reading.values.keys()
        if again and self._bar and self._bar.count == self._bar.of and not self._bar_proven:
            self._bar, self.step, self.total = None, None, None  # it ended before the training
        self._place_waiting()
        if "train_step_timing_in_s" in reading.values:  # NeMo repeats old values as a bar does
            reading.values = self._fresh(reading.values)
        if reading.count is not None and not self._counts_batches(reading):
            self._counted(reading, reading.count)
        elif self.has_bar:
            self._waiting = reading  # the bar before a line can be stale; the one after is not
        else:
            self._place(reading)

    def bar(self, bar: Bar, reading: Reading, nested: bool) -> None:
        has_values = bool(reading.values.keys() - {"epoch"})
        if bar.is_chore:
            if has_values and reading.evaluation:
                reading.count = bar.count
                self._place(reading)
        elif reading.is_global and reading.count is not None and has_values:
            self._counted(reading, reading.count)
        elif self._lines_count and not has_values:
            if self.total is None and bar.count != bar.of and (self.follows(bar) or not nested):
                self.total = bar.of
        elif self.follows(bar) or self._takes_over(bar, has_values, nested):
            self._advance(bar, reading, has_values)
        elif has_values and self.step is not None:
            reading.values = self._fresh(reading.values, every=True)  # an outer bar's, of epochs
            self._place(reading)

    def _counts_batches(self, reading: Reading) -> bool:
        """Whether an evaluation's line counts its own batches, not the training's steps."""
        if not reading.evaluation or reading.is_global:
            return False
        if reading.of or reading.counter.startswith("batch"):
            return reading.of is None or reading.of != self.total
        return (reading.count or 0) < (self.step or 0) - 1

    def _counted(self, reading: Reading, count: int) -> None:
        if len(self._counters) > _REMEMBERED:
            self._counters.clear()
        key = (reading.counter, next((n for n in reading.values if n != "epoch"), ""))
        counter = self._counters.get(key) or self._counters.setdefault(key, _Counter())
        epoch = reading.values.get("epoch")
        if reading.is_global:
            counter.count = None
        step = counter.step(count, reading.of, epoch, not self._merged)
        self._lines_count |= "loss" in reading.values
        self._trained = True
        if not self.has_bar and ("loss" in reading.values or not self._lines_count):
            self.step = step
            if reading.of:  # on a line, "epoch 1/3 step 5/900" may well count through all epochs
                self.total = counter.total(reading.epochs if counter.offset else None)
        self._latest = Point(step, reading.values)
        self._emit(step, reading.values, exact=not counter.offset and bool(reading.counter))

    def _takes_over(self, bar: Bar, has_values: bool, nested: bool) -> bool:
        """Make this the training's bar, if it has the better claim."""
        old = self._bar
        announced = self._waiting is not None and "loss" in self._waiting.values and not nested
        is_over = old is None or old.count in (0, old.of)
        if self._bar_proven:
            wins = bar.name not in self._outer_bars and (has_values or (announced and is_over))
        else:
            wins = has_values or (is_over and not (nested and old))
        renamed = old and self._bar_proven and old.of == bar.of and 0 < old.count <= bar.count
        if wins and not renamed:
            if old and old.count != old.of and len(self._outer_bars) < _REMEMBERED:
                self._outer_bars.add(old.name)
            self._bar_counter = _Counter((self.step or 0) if self._bar_proven else 0, is_bar=True)
        return wins

    def _advance(self, bar: Bar, reading: Reading, has_values: bool) -> None:
        counter, epoch = self._bar_counter, reading.values.get("epoch")
        self.step = counter.step(bar.count, bar.of, epoch, not self._merged or not bar.count)
        self.total = counter.total(reading.epochs)
        self._bar = bar
        self._place_waiting()
        if has_values:
            self._bar_proven = self._trained = True
            values = self._fresh(reading.values)
            if counter.offset and not bar.count:  # only the last epoch's results can be news
                values = {name: value for name, value in values.items() if _lasts(name)}
            self._latest = Point(self.step, reading.values)
            self._emit(self.step, values, exact=False)

    def _fresh(self, values: dict[str, float], every: bool = False) -> dict[str, float]:
        """Without the results of an evaluation or an epoch that are merely shown again."""
        if len(self._shown) > _REMEMBERED:
            self._shown.clear()
        fresh = {}
        for name, value in values.items():
            lasts = every or _lasts(name)
            if not lasts or self._shown.get(name) != repr(value):
                fresh[name] = value
            if lasts:
                self._shown[name] = repr(value)
        return fresh

    def _place_waiting(self) -> None:
        if reading := self._waiting:
            self._waiting = None
            self._place(reading)
            self._bar_proven |= self._trained and self._bar is not None

    def _place(self, reading: Reading) -> None:
        """Give a step to values that name none: the latest, or the next if they have one there."""
        own = [name for name in reading.values if name != "epoch"]
        evaluation = all(map(names.is_evaluation, own))
        step, epoch = self.step, reading.values.get("epoch")
        if not (self._bar or self._lines_count) and epoch is not None and 0 <= epoch < 1e9:
            step = max(step or 0, int(epoch)) if epoch.is_integer() else step
        step = 1 if step is None else step
        if not (evaluation and (self._trained or reading.count is not None)):
            step = max([step, *(self._placed[name] + 1 for name in own if name in self._placed)])
        if len(self._placed) > _REMEMBERED:
            self._placed.clear()
        self._placed.update(dict.fromkeys(own, step))
        self._trained |= not evaluation
        if not (self._bar or self._lines_count):
            self.step = step
        taken = self._latest.values.keys() if step == self._latest.step else ()
        values = {name: value for name, value in reading.values.items() if name not in taken}
        if epoch is not None and "loss" in taken and "loss" in own:  # the epoch's mean
            values["loss_epoch"] = reading.values["loss"]
        self._emit(step, values, exact=False)

    def _emit(self, step: int, values: dict[str, float], exact: bool) -> None:
        if values:
            self._points.append(Point(step, values, exact))


def _lasts(name: str) -> bool:
    return names.is_evaluation(name) or name.endswith("_epoch")
