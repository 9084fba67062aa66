"""Charts: as data for the front end, and as SVG images that need no front end."""

from __future__ import annotations

import base64
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nblaunch.store.records import Mark
from nblaunch.views import units
from nblaunch.views.markup import Html, join, tag

# Each can be seen on white and on black, since an image cannot follow the theme.
COLOURS = (
    *("#2196f3", "#f57c00", "#43a047", "#e53950", "#9c6ade"),
    *("#00acc1", "#c0a000", "#e060b0", "#a1786a", "#78909c"),
)
_GREY = "#888"
_NOISELESS = ("lr", "epoch")  # smoothing would only make these lag
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 8, 16, 22


@dataclass(frozen=True)
class Curve:
    steps: Sequence[int]
    values: Sequence[float]
    label: str = ""
    colour: str = COLOURS[0]
    bold: bool = False

    def thinned(self, most: int) -> Curve:
        """At most about `most` points, with the low and the high of each stretch."""
        count = len(self.steps)
        if count <= most:
            return self
        kept, stride = {0, count - 1}, math.ceil(2 * count / most)
        for start in range(0, count, stride):
            stretch = range(start, min(start + stride, count))
            kept |= {pick(stretch, key=self.values.__getitem__) for pick in (min, max)}
        order = sorted(kept)
        return replace(
            self, steps=[self.steps[i] for i in order], values=[self.values[i] for i in order]
        )


@dataclass(frozen=True)
class Chart:
    title: str
    curves: Sequence[Curve]
    latest: str = ""
    marks: Sequence[Mark] = ()


def chart_data(charts: Sequence[Chart]) -> list[dict[str, object]]:
    """What charts.js draws. Points go as bytes, which cost nothing to encode and can hold NaN."""
    return [
        {
            "title": join(chart.title),
            "latest": chart.latest,
            "noisy": chart.title not in _NOISELESS,
            "marks": [{"step": mark.step, "label": join(mark.label)} for mark in chart.marks],
            "curves": [
                {
                    "label": join(curve.label),
                    "colour": curve.colour,
                    "bold": curve.bold,
                    "steps": array("d", curve.steps).tobytes(),
                    "values": array("d", curve.values).tobytes(),
                }
                for curve in chart.curves
            ],
        }
        for chart in charts
    ]


def chart_images(charts: Sequence[Chart]) -> Html:
    """The first chart large, and the others small. An untrusted notebook strips inline SVG."""
    sizes = itertools.chain([(900, 210)], itertools.repeat((292, 120)))
    figures = []
    for chart, (width, height) in zip(charts, sizes, strict=False):
        data = base64.b64encode(svg(chart, width, height).encode()).decode()
        caption = tag("div.caption", tag("b", chart.title), " ", tag("span", chart.latest))
        image = tag("img", src=f"data:image/svg+xml;base64,{data}", alt=f"Chart of {chart.title}")
        figures.append(tag("div.chart", caption, image))
    return tag("div.charts", figures) if figures else Html()


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # in pixels, as `end` is
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float) -> _Axis:
        low, high = min(values, default=0), max(values, default=1)
        room = 0 if high - low > abs(high) * 1e-9 + 1e-300 else abs(high) / 10 + 1e-300 * bool(high)
        return cls(low - room, high + room, start, end) if high or low else cls(0, 1, start, end)

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, spacing: int, least: float = 0) -> list[float]:
        """Round values, about `spacing` pixels apart."""
        rough = (self.high - self.low) * (spacing / abs(self.end - self.start))
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(least, next(power * n for n in (1, 2, 5, 10, 20) if power * n >= rough))
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [n * step for n in range(first, last + 1)]


def svg(chart: Chart, width: int, height: int) -> str:
    lines = [(curve, _stretches(curve.thinned(width))) for curve in chart.curves]
    points = [point for _, stretches in lines for stretch in stretches for point in stretch]
    x = _Axis.over([step for curve in chart.curves for step in curve.steps], _LEFT, width - _RIGHT)
    y = _Axis.over([value for _, value in points], height - _BOTTOM, _TOP)
    parts = [*_grid(x, y), *_marks(chart.marks, x, y)]
    for curve, stretches in lines:
        path = "".join(
            "M" + " ".join(f"{x.place(s):g},{y.place(v):g}" for s, v in stretch) + "h0"
            for stretch in stretches
        )
        thickness = 5 if len(curve.steps) == 1 else 2.5 if curve.bold else 1.5
        parts.append(tag("path", d=path, fill="none", stroke=curve.colour, stroke_width=thickness))
    return tag(
        "svg",
        parts,
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        fill=_GREY,
        font_family="system-ui, sans-serif",
        font_size=11,
        stroke_linecap="round",
        stroke_linejoin="round",
    )


def _stretches(curve: Curve) -> list[list[tuple[int, float]]]:
    """The runs of points between NaNs, infinities and values too large to take a difference of."""
    points = zip(curve.steps, curve.values, strict=True)
    runs = itertools.groupby(points, lambda point: abs(point[1]) < 1e300)
    return [list(run) for drawable, run in runs if drawable]


def _grid(x: _Axis, y: _Axis) -> Iterator[Html]:
    for value in y.ticks(30):
        at = y.place(value)
        yield tag("path", d=f"M{x.start},{at}H{x.end}", stroke=_GREY, opacity=0.2)
        yield tag("text", units.number(value), x=x.start - 6, y=at + 4, text_anchor="end")
    for step in x.ticks(60, least=1):
        yield tag("text", f"{step:,.0f}", x=x.place(step), y=y.start + 16, text_anchor="middle")


def _marks(marks: Sequence[Mark], x: _Axis, y: _Axis) -> Iterator[Html]:
    for mark in marks:
        if x.low <= mark.step <= x.high:
            at = x.place(mark.step)
            yield tag("path", d=f"M{at},{y.start}V{y.end}", stroke=_GREY, stroke_dasharray="3 4")
            label = "".join(filter(str.isprintable, mark.label))  # XML has no control characters
            yield tag("text", label, x=at + 4, y=y.end + 9)
