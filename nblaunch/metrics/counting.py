"""Gives each value that one process logs a step, so that it takes no earlier value's place."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nblaunch.metrics.names import identity

Values = Mapping[str, Any]
Record = Mapping[str, Any]  # a line of a metrics file

_MAX_REMEMBERED = 2000  # ranges of steps, or sets of names


class _Count:
    """The steps that one metric has, and how the program's own count maps to them."""

    def __init__(self) -> None:
        self.offset = 0  # added to the count
        self.count: int | None = None  # the latest that was given
        self.epoch: int | None = None  # that came with it
        self.first: int | None = None  # the count with which that epoch began
        self.follows = True  # each count so far was that of the call before, as in the same loop
        self.highest = -(2**63)
        # Evenly spaced steps are kept as ranges, so a long run needs no more memory.
        self._ranges: list[range] = []
        self._start, self.stride = self.highest, 0

    def add(self, step: int) -> None:
        stride = step - self.highest
        if stride < 0:
            self._keep(range(step, step + 1))
            return
        if stride and stride != self.stride:
            if self.stride:
                self._keep(self._latest_range())
            self._start, self.stride = step, stride
        self.highest = step

    def has(self, step: int) -> bool:
        if step >= self.highest:
            return step == self.highest
        return step in self._latest_range() or any(step in steps for steps in self._ranges)

    def starts_again(self, count: int, epoch: int | None) -> bool:
        """A count that only falls does not, since steps may be logged in any order."""
        is_new_epoch = epoch is not None and self.epoch is not None and epoch > self.epoch
        if count == self.count:  # under gradient accumulation, one step can span two epochs
            return is_new_epoch and count == self.first
        fell = self.count is not None and count < self.count
        return (fell and is_new_epoch) or self.has(count + self.offset)

    def _keep(self, steps: range) -> None:
        """Of too many uneven steps, those between count as taken too."""
        self._ranges.append(steps)
        if len(self._ranges) > _MAX_REMEMBERED:
            lowest, highest = min(r[0] for r in self._ranges), max(r[-1] for r in self._ranges)
            self._ranges = [range(lowest, highest + 1)]

    def _latest_range(self) -> range:
        return range(self._start, self.highest + 1, self.stride or 1)


@dataclass(slots=True)
class _LoggedCall:
    step: int
    values: Values
    count: _Count
    form: tuple[object, ...]  # whether it gave no step, its epoch, and its names


@dataclass
class _EarlierCount:
    """How one metric was counted before a restart."""

    offsets: dict[int, int] = field(default_factory=dict)  # by epoch
    step: int = 0  # the last

    def offset_for(self, count: int, epoch: int) -> int:
        last = max(self.offsets)
        if epoch <= last:
            return self.offsets.get(epoch, 0)
        offset = self.offsets[last]
        return offset if count + offset > self.step else _offset_after(self.step, count)


class StepCounter:
    """`earlier` has the records of the process's earlier attempts. It is read only if needed."""

    def __init__(self, earlier: Iterable[Record] = ()) -> None:
        self.step = 0  # of the latest call
        self.offset = 0  # what was added to the step that it gave
        self.replaced: Collection[str] = ()  # its names that had another value at that step
        self._records = earlier
        self._count: int | None = None  # the latest step that was given, and its offset
        self._count_offset = 0
        self._highest = -math.inf
        self._counts: dict[str, _Count] = {}  # by the main metric of a call
        self._by_names: dict[tuple[str, ...], _Count] = {}  # a cache of those
        self._counts_with: dict[str, set[_Count]] = {}  # by any name of a call
        self._last_calls: dict[str, _LoggedCall] = {}  # at each name's highest step
        self._rising: _LoggedCall | None = None  # the latest call, if it went beyond all others

    def place(self, count: int | None, values: Values, outputs: Collection[str] = ()) -> int:
        """Returns the step of one call. `outputs` are the names of its values that are no numbers.

        A `count` is the step, plus the earlier steps if it has started again. Without one, the
        latest step is used, or else the next one that none of these names has.
        """
        form = (count is None, values.get("epoch"), *values)
        call = self._rising
        if call and call.form == form and not outputs:
            # Almost every call of `log()` is like the one before it, and must be quick.
            own, step = call.count, self.step + 1 if count is None else count + self.offset
            if step == call.step + own.stride:
                self.step = self._highest = call.step = own.highest = step
                call.values = values
                if count is not None:
                    self._count = own.count = count
                    own.follows = False
                return step
        return self._place(count, values, outputs, form)

    def _place(
        self, count: int | None, values: Values, outputs: Collection[str], form: tuple[object, ...]
    ) -> int:
        own = self._by_names.get(tuple(values)) or self._count_of(tuple(values))
        names: Iterable[str] = (*values, *outputs) if outputs else values
        if count is None:
            step, self.offset = self._next_step(names), 0
        else:
            self.offset = self._count_offset = self._offset_for(own, count, values)
            step, self._count = count + self.offset, count
        call, last_calls = _LoggedCall(step, values, own, form), self._last_calls
        self._rising = call if step > self._highest and values and not outputs else None
        if step > self._highest:
            self._highest, self.replaced = step, ()
        else:
            self.replaced = [name for name in values if self._replaces(name, step, values)]
            names = [name for name in names if last_calls.get(name, call).step <= step]
        for name in names:
            last_calls[name] = call
        own.add(step)
        self.step = step
        return step

    def _count_of(self, names: tuple[str, ...]) -> _Count:
        if len(self._by_names) > _MAX_REMEMBERED:
            self._by_names.clear()
        count = self._by_names[names] = self._counts.setdefault(_main_name(names), _Count())
        for name in names:
            self._counts_with.setdefault(name, set()).add(count)
        return count

    def _next_step(self, names: Iterable[str]) -> int:
        step = self.step
        for name in names:
            if (call := self._last_calls.get(name)) and call.step >= step:
                step = call.step + 1
        return step

    def _offset_for(self, own: _Count, count: int, values: Values) -> int:
        if not values:  # outputs replace nothing
            return self._count_offset if count == self._count else 0
        epoch = _epoch(values) if "epoch" in values else None
        own.follows = own.follows and count == self._count
        if own.follows and count + self._count_offset >= own.highest + (count != own.count):
            own.offset = max(own.offset, self._count_offset)
        elif own.count is None and epoch is not None:
            if earlier := self._earlier.get(_main_name(tuple(values))):
                own.offset = earlier.offset_for(count, epoch)
        elif count + own.offset <= own.highest and own.starts_again(count, epoch):
            own.offset = _offset_after(own.highest, count)
        if epoch != own.epoch:
            own.epoch, own.first = epoch, count
        own.count = count
        return own.offset

    def _replaces(self, name: str, step: int, values: Values) -> bool:
        if not (last := self._last_calls.get(name)) or step > last.step:
            return False
        if step == last.step:
            return repr(last.values.get(name)) != repr(values[name])  # NaN is unequal to itself
        return any(count.has(step) for count in self._counts_with[name])

    @functools.cached_property
    def _earlier(self) -> dict[str, _EarlierCount]:
        counts: dict[str, _EarlierCount] = {}
        for record in self._records:
            if (epoch := _epoch(values := record.get("values", {}))) is not None:
                count = counts.setdefault(_main_name(tuple(values)), _EarlierCount())
                count.offsets[epoch], count.step = record.get("offset", 0), record["step"]
        return counts


def _offset_after(step: int, count: int) -> int:
    """As for printed lines: 0, 1, 0, 1 become 0, 1, 2, 3, and 10, 20, 10 become 10, 20, 30."""
    return step + max(0, 1 - count)


def _epoch(values: Values) -> int | None:
    epoch = values.get("epoch")
    return int(epoch) if isinstance(epoch, float) and math.isfinite(epoch) else None


@functools.lru_cache(maxsize=1024)
def _main_name(names: tuple[str, ...]) -> str:
    """The loss, or else the first name that a training and an evaluation are unlikely to share."""
    order = {"loss": 0, "lr": 2, "epoch": 3}
    return min(names, key=lambda name: order.get(identity(name), 1), default="")
