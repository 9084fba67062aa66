"""Amounts of memory, as options take them and as messages show them."""

import re
from decimal import Decimal
from typing import Any

from nblaunch.spec.values import ValueType

# GB is 10^9 bytes, as in Accelerate's `max_memory`. A card has at least the GB in its name by that
# measure, but often not as many GiB: a "16GB" T4 has 15 GiB.
_DECIMAL = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "KB": 10**3}
_BINARY = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_UNITS = {unit.lower(): size for unit, size in (_DECIMAL | _BINARY).items()} | {"b": 1}
_SMALLEST = 1000  # so that "80", which lacks its unit, is refused


def parse_size(value: Any) -> int:
    """Parses `80GB`, `80 GiB`, `512M` or a number of bytes."""
    found = re.fullmatch(r"([\d_.]+(?:e\+?\d\d?)?) *([kmgt]i?)?b?", str(value).strip().lower())
    try:
        size = int(Decimal(found[1]) * _UNITS[f"{found[2] or ''}b"]) if found else 0
    except ArithmeticError:
        size = 0
    if size < _SMALLEST:
        raise ValueError(value)
    return size


def write_size(size: int) -> str:
    """The shortest text that `parse_size` reads as exactly this size."""
    units = (_DECIMAL | _BINARY).items()
    texts = [f"{Decimal(size) / scale:f}{unit}" for unit, scale in units if size >= scale]
    return min([*texts, str(size)], key=len)


def format_size(size: float) -> str:
    """Three significant digits or more, in the units of nvidia-smi and of torch's messages."""
    for unit, scale in _BINARY.items():
        if (amount := size / scale) >= 1:
            return f"{amount:,.{2 if amount < 10 else 1 if amount < 100 else 0}f} {unit}"
    return f"{size:.0f} B"


SIZE = ValueType(
    "SIZE", "a size with its unit, such as 80GB, 24GiB or 512MB", parse_size, write_size
)
