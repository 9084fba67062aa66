"""A sweep's small plots: the best value so far, and the metric against each setting."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nblaunch.views import units
from nblaunch.views.charts import COLOURS, GREY, ChartAxis, chart_figure, svg_image
from nblaunch.views.columns import option_text
from nblaunch.views.markup import Html, join, tag

MAX_SETTINGS = 8
_WIDTH, _HEIGHT = 292, 140
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 10, 22, 22
_CHARACTER = 6.2  # pixels
_LOG_VALUES, _LOG_SETTINGS = 100, 8  # the ratio of the ends, above which an axis may be logarithmic


class PlottedPoint(NamedTuple):
    """A point that has ended. `value` is NaN if it has none."""

    settings: Mapping[str, Any]
    value: float
    is_finished: bool  # otherwise its value is of an earlier step
    is_best: bool = False


class _Scale(NamedTuple):
    """An axis with its labelled ticks."""

    axis: ChartAxis
    ticks: list[tuple[float, str]]  # each with its pixel
    is_log: bool = False

    def pixel(self, value: float) -> int:
        return round(self.axis.pixel(math.log10(value) if self.is_log else value))


def sweep_plots(
    points: Sequence[PlottedPoint],
    metric: str,
    mode: str,
    settings: Mapping[str, str],
    logarithmic: Sequence[str],
) -> Html:
    """`points` are in the order of their ends. `settings` has the title of each."""
    drawn = [point for point in points if abs(point.value) < 1e300]
    varying = [key for key in settings if len({_key(p.settings.get(key)) for p in drawn}) > 1]
    figures = [
        _against(key, settings[key], metric, drawn, key in logarithmic)
        for key in varying[:MAX_SETTINGS]
    ]
    if not (figures := [*_best_so_far(points, metric, mode), *figures]):
        return Html()
    keys = [
        any(p.is_best for p in drawn) and _legend("◉", COLOURS[2], "best"),
        any(p.is_finished for p in drawn) and _legend("●", COLOURS[0], "finished"),
        any(not p.is_finished for p in drawn)
        and _legend("○", GREY, "pruned or stopped: the value is of an earlier step"),
    ]
    left_out = ", ".join(settings[key] for key in varying[MAX_SETTINGS:])
    more = left_out and tag("span", f"Not plotted: {left_out}.")
    return join(tag("div.plots", figures), bool(varying) and tag("p.keys.muted", keys, more))


def _legend(symbol: str, colour: str, text: str) -> Html:
    return join(tag("span", tag("span", symbol, style=f"color: {colour}"), " ", text), " ")


def _best_so_far(points: Sequence[PlottedPoint], metric: str, mode: str) -> Iterator[Html]:
    sign, records = 1 if mode == "min" else -1, list[tuple[int, float]]()
    for number, (_, value, is_finished, _) in enumerate(points, 1):
        is_better = not records or sign * value < sign * records[-1][1]
        if is_finished and abs(value) < 1e300 and is_better:
            records.append((number, value))
    if not records or len(points) < 2:
        return
    x = ChartAxis.covering([1, len(points)], _LEFT + 8, _WIDTH - _RIGHT)
    across = _Scale(x, [(x.pixel(n), f"{n:,.0f}") for n in x.ticks(40, min_step=1)])
    up = _value_scale([value for _, value in records])
    corners = [(across.pixel(number), up.pixel(value)) for number, value in records]
    line = "M{},{}".format(*corners[0]) + "".join(f"H{x}V{y}" for x, y in corners[1:])
    marks = [
        tag("path", d=f"{line}H{x.end}", fill="none", stroke=COLOURS[0], stroke_width=1.5),
        _dots(corners, COLOURS[0], 5),
    ]
    yield _figure(f"Best {metric}", "by points ended", across, up, marks)


def _against(
    key: str, title: str, metric: str, points: Sequence[PlottedPoint], is_log: bool
) -> Html:
    given: list[Any] = [point.settings.get(key) for point in points]
    if all(type(value) in (int, float) and abs(value) < 1e300 for value in given):
        across, places = _number_scale(given, is_log), given
    else:
        across, places = _category_scale(key, given)
    up = _value_scale([point.value for point in points])
    dots = [(p, (across.pixel(x), up.pixel(p.value))) for p, x in zip(points, places, strict=True)]
    size = 7 if len(points) <= 100 else 4
    early, best = [at for p, at in dots if not p.is_finished], [at for p, at in dots if p.is_best]
    marks = [
        _rings(early, GREY, size / 2 - 0.5),
        _dots(
            [at for point, at in dots if point.is_finished and not point.is_best], COLOURS[0], size
        ),
        _dots(best, COLOURS[2], 7),
        _rings(best, COLOURS[2], 6),
    ]
    return _figure(metric, f"by {title}", across, up, marks)


def _value_scale(values: Sequence[float]) -> _Scale:
    """One point that has diverged must not flatten the others."""
    is_log = min(values) > 0 and max(values) / min(values) > _LOG_VALUES
    return _scale(values, is_log, _HEIGHT - _BOTTOM - 6, _TOP, spacing=24)


def _number_scale(values: Sequence[Any], is_log: bool) -> _Scale:
    """Logarithmic also if that spreads the values more evenly, as for 1e-4, 1e-3 and 1e-2."""
    distinct = sorted(set(values))
    if distinct[0] <= 0:
        is_log = False
    elif distinct[-1] / distinct[0] >= _LOG_SETTINGS and distinct[2:]:
        is_log |= _widest_gap(list(map(math.log, distinct))) < _widest_gap(distinct)
    is_whole = all(type(value) is int for value in distinct)
    scale = _scale(distinct, is_log, _LEFT + 8, _WIDTH - _RIGHT, spacing=45, min_step=is_whole)
    own = [(float(scale.pixel(value)), units.number(value)) for value in distinct[:8]]
    return scale._replace(ticks=own) if len(_apart(own)) == len(distinct) else scale


def _widest_gap(values: Sequence[float]) -> float:
    return max(b - a for a, b in itertools.pairwise(values)) / (values[-1] - values[0])


def _scale(
    values: Sequence[float], is_log: bool, start: int, end: int, spacing: int, min_step: int = 0
) -> _Scale:
    if is_log:
        axis = ChartAxis.covering([math.log10(value) for value in values], start, end)
        ticks = [(axis.pixel(n), units.number(10.0**n)) for n in axis.ticks(spacing, min_step=1)]
        ends = [(float(start), units.number(min(values))), (float(end), units.number(max(values)))]
        return _Scale(axis, ticks if ticks[1:] else ends, is_log=True)
    axis = ChartAxis.covering(values, start, end)
    return _Scale(axis, [(axis.pixel(v), units.number(v)) for v in axis.ticks(spacing, min_step)])


def _category_scale(key: str, values: Sequence[Any]) -> tuple[_Scale, list[Any]]:
    by_key = {_key(value): value for value in values}
    places = {each: place for place, each in enumerate(sorted(by_key))}
    axis = ChartAxis(-0.5, len(places) - 0.5, _LEFT, _WIDTH - _RIGHT + 8)
    room = max(5, int((axis.end - axis.start) / len(places) / _CHARACTER) - 1)
    labels = {each: units.clip(option_text(key, value), room) for each, value in by_key.items()}
    ticks = [(axis.pixel(place), labels[each]) for each, place in places.items()]
    return _Scale(axis, _apart(ticks)), [places[_key(value)] for value in values]


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _apart(ticks: Sequence[tuple[float, str]]) -> list[tuple[float, str]]:
    """Without the labels that would overlap."""
    kept, free = [], -math.inf
    for at, label in ticks:
        if at - (half := len(label) * _CHARACTER / 2) >= free:
            kept.append((at, label))
            free = at + half + 3
    return kept


def _dots(places: Sequence[tuple[int, int]], colour: str, size: float) -> Html:
    path = "".join(f"M{x},{y}h0" for x, y in dict.fromkeys(places))
    return tag("path", d=path, stroke=colour, stroke_width=size) if path else Html()


def _rings(places: Sequence[tuple[int, int]], colour: str, r: float) -> Html:
    path = "".join(f"M{x},{y - r:g}a{r:g},{r:g} 0 1 0 .1,0" for x, y in dict.fromkeys(places))
    return tag("path", d=path, stroke=colour, fill="none") if path else Html()


def _figure(title: str, by: str, across: _Scale, up: _Scale, marks: Sequence[Html]) -> Html:
    grid: list[Html] = []
    for y, label in up.ticks:
        grid.append(tag("path", d=f"M{_LEFT},{y}H{_WIDTH - _RIGHT + 8}", stroke=GREY, opacity=0.2))
        grid.append(tag("text", label, x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for x, label in across.ticks:
        grid.append(tag("text", units.printable(label), x=x, y=_HEIGHT - 6, text_anchor="middle"))
    logs = " and ".join(name for name, scale in (("x", across), ("y", up)) if scale.is_log)
    caption = join(by, logs and tag("span.muted", f" · log {logs}"))
    image = svg_image([*grid, *marks], _WIDTH, _HEIGHT)
    return chart_figure(title, caption, image, f"Plot of {title} {by}")
