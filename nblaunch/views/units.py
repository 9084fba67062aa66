"""Numbers, times and sizes, as people write them."""

from __future__ import annotations

import itertools
import math
import time

_SPANS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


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
    whole = max(0, int(seconds))
    for (unit, size), (next_unit, next_size) in itertools.pairwise(_SPANS):
        if whole >= size:
            return f"{whole // size}{unit} {whole % size // next_size:02}{next_unit}"
    return f"{whole}s"


def age(seconds: float) -> str:
    return duration(seconds).split()[0]


def date(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(moment))


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def clip(text: str, most: int) -> str:
    """Text with its middle cut out, if it is too long: the end often says the most."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"
