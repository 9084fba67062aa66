"""Formats numbers, times, sizes and text for display."""

import itertools
import math
import time

from nblaunch.spec.values import SECONDS


def number(value: float) -> str:
    """Four significant digits, with an exponent for what is very small or very large."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.4g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def duration(seconds: float) -> str:
    """The two largest units: `42s`, `3m 07s`, `2d 04h`."""
    seconds = max(0, int(seconds))
    for (unit, size), (next_unit, next_size) in itertools.pairwise(SECONDS.items()):
        if seconds >= size:
            return f"{seconds // size}{unit} {seconds % size // next_size:02}{next_unit}"
    return f"{seconds}s"


def age(seconds: float) -> str:
    """The largest unit only: `3m`."""
    return duration(seconds).split()[0]


def date(timestamp: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(timestamp))


def full_date(timestamp: float) -> str:
    """To the minute, and with the time zone, for what may be read years later and elsewhere."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timestamp))


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def clip(text: str, limit: int) -> str:
    """Text with its middle cut out, if it is too long: the end often matters most."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2) :]}"
