"""Charts: as data for charts.js, and as SVG images that need no JavaScript."""

from __future__ import annotations

import base64
import bisect
import itertools
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nblaunch.metrics.curves import kept_indexes, smoothed
from nblaunch.store.records import Mark
from nblaunch.views import units
from nblaunch.views.markup import Html, join, tag

# Each can be seen on white and on black, since an image cannot follow the theme.
COLOURS = (
    *("#2196f3", "#f57c00", "#43a047", "#e53950", "#9c6ade"),
    *("#00acc1", "#c0a000", "#e060b0", "#a1786a", "#78909c"),
)
GREY = "#888"
_ARRAYS = ("steps", "values", "smoothed", "positions")
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 8, 16, 22


@dataclass(frozen=True)
class ChartCurve:
    steps: Sequence[int]
    values: Sequence[float]
    label: str = ""
    colour: str = COLOURS[0]
    bold: bool = False
    whole: bool = True  # these are all of its points, and so the page can smooth them itself
    smoothed: Sequence[float] = ()  # otherwise the smoothing of all points, at these steps
    positions: Sequence[float] = ()  # on the x axis, if that is not of steps

    def downsampled(
        self, limit: int, smoothing: float = 0.0, zoom: Sequence[float] = ()
    ) -> ChartCurve:
        """At most `limit` real points between the ends of `zoom`, with its lows and highs."""
        if len(self.steps) <= limit:
            return self
        start, end = 0, len(self.steps)
        if zoom:  # with a point beyond each end, so that the line reaches the frame
            start = max(0, bisect.bisect_left(self.positions or self.steps, zoom[0]) - 1)
            end = min(end, bisect.bisect_right(self.positions or self.steps, zoom[1]) + 1)
        smooth = smoothed(self.values[:end], smoothing) if smoothing and self.whole else ()
        steps, lines = self.steps[start:end], [v[start:end] for v in (self.values, smooth) if v]
        share = limit if len(steps) <= limit else limit // len(lines)
        kept = sorted({start + i for line in lines for i in kept_indexes(steps, line, share)})
        arrays = {name: getattr(self, name) for name in _ARRAYS} | {"smoothed": smooth}
        picked: Any = {name: [full[i] for i in kept] for name, full in arrays.items() if full}
        return replace(self, whole=False, **picked)


@dataclass(frozen=True)
class Chart:
    title: str
    curves: Sequence[ChartCurve]
    latest: str = ""  # shown beside the title
    marks: Sequence[Mark] = ()
    group: str = ""
    note: str = ""
    axis: str = "step"
    smoothing: float = 0.0  # the weight in its curves' `smoothed`


class UnknownAxis(Exception):
    """A curve cannot be put on an axis of time or tokens. The message says why."""


def is_noisy(metric: str) -> bool:
    """Smoothing would only make the others lag."""
    return metric not in ("lr", "epoch")


def chart_data(charts: Sequence[Chart]) -> list[dict[str, object]]:
    """What charts.js draws. Points go as bytes, which cost nothing to encode and can hold NaN."""
    return [
        {
            "title": join(chart.title),
            "latest": chart.latest,
            "group": join(chart.group),
            "note": chart.note,
            "axis": chart.axis,
            "noisy": is_noisy(chart.title),
            "smoothing": chart.smoothing,
            "marks": [{"step": mark.step, "label": join(mark.label)} for mark in chart.marks],
            "curves": [
                {
                    "label": join(curve.label),
                    "colour": curve.colour,
                    "bold": curve.bold,
                    "whole": curve.whole,
                    **{name: array("d", getattr(curve, name)).tobytes() for name in _ARRAYS},
                }
                for curve in chart.curves
            ],
        }
        for chart in charts
    ]


def chart_images(charts: Sequence[Chart]) -> Html:
    """The first chart large, and the others small. An untrusted notebook strips inline SVG."""
    figures = []
    for index, chart in enumerate(charts):
        width, height = (292, 120) if index else (900, 210)
        image = svg(chart, width, height)
        figures.append(chart_figure(chart.title, chart.latest, image, f"Chart of {chart.title}"))
    return tag("div.charts", figures) if figures else Html()


def chart_figure(title: str, beside: str, image: str, alt: str) -> Html:
    data = base64.b64encode(image.encode()).decode()
    caption = tag("div.caption", tag("b", _breakable(title)), " ", tag("span", beside))
    return tag("div.chart", caption, tag("img", src=f"data:image/svg+xml;base64,{data}", alt=alt))


def _breakable(name: str) -> Html:
    return Html(re.sub(r"[/_.]", r"\g<0><wbr>", join(name)))


@dataclass(frozen=True)
class ChartAxis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float) -> ChartAxis:
        low, high = min(values, default=0), max(values, default=1)
        pad = 0 if high - low > abs(high) * 1e-9 + 1e-300 else abs(high) / 10 + 1e-300 * bool(high)
        return cls(low - pad, high + pad, start, end) if high or low else cls(0, 1, start, end)

    def pixel(self, value: float) -> float:
        fraction = (value - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self, spacing: int, min_step: float = 0) -> list[float]:
        """Round values, about `spacing` pixels apart."""
        rough = (self.high - self.low) * (spacing / abs(self.end - self.start))
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(min_step, next(power * n for n in (1, 2, 5, 10, 20) if power * n >= rough))
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [n * step for n in range(first, last + 1)]


def svg(chart: Chart, width: int, height: int) -> str:
    lines = [(curve, _segments(curve.downsampled(width))) for curve in chart.curves]
    points = [point for _, segments in lines for segment in segments for point in segment]
    steps = [step for curve in chart.curves for step in curve.steps]
    x = ChartAxis.covering(steps, _LEFT, width - _RIGHT)
    y = ChartAxis.covering([value for _, value in points], height - _BOTTOM, _TOP)
    parts = [*_grid(x, y), *_marks(chart.marks, x, y)]
    for curve, segments in lines:
        path = "".join(
            "M" + " ".join(f"{x.pixel(s):g},{y.pixel(v):g}" for s, v in segment) + "h0"
            for segment in segments
        )
        thickness = 5 if len(curve.steps) == 1 else 2.5 if curve.bold else 1.5
        parts.append(tag("path", d=path, fill="none", stroke=curve.colour, stroke_width=thickness))
    return svg_image(parts, width, height)


def svg_image(parts: Sequence[Html], width: int, height: int) -> str:
    return tag(
        "svg",
        parts,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        fill=GREY,
        font_family="system-ui, sans-serif",
        font_size=11,
        stroke_linecap="round",
        stroke_linejoin="round",
    )


def _segments(curve: ChartCurve) -> list[list[tuple[int, float]]]:
    """The runs of points between NaNs, infinities and values too large to take a difference of."""
    points = zip(curve.steps, curve.values, strict=True)
    runs = itertools.groupby(points, lambda point: abs(point[1]) < 1e300)
    return [list(run) for drawable, run in runs if drawable]


def _grid(x: ChartAxis, y: ChartAxis) -> Iterator[Html]:
    for value in y.ticks(30):
        at = y.pixel(value)
        yield tag("path", d=f"M{x.start},{at}H{x.end}", stroke=GREY, opacity=0.2)
        yield tag("text", units.number(value), x=x.start - 6, y=at + 4, text_anchor="end")
    for step in x.ticks(60, min_step=1):
        yield tag("text", f"{step:,.0f}", x=x.pixel(step), y=y.start + 16, text_anchor="middle")


def _marks(marks: Sequence[Mark], x: ChartAxis, y: ChartAxis) -> Iterator[Html]:
    for mark in marks:
        if x.low <= mark.step <= x.high:
            at = x.pixel(mark.step)
            yield tag("path", d=f"M{at},{y.start}V{y.end}", stroke=GREY, stroke_dasharray="3 4")
            label = units.printable(mark.label)  # XML has no control characters
            yield tag("text", label, x=at + 4, y=y.end + 9)
