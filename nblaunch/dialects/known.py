"""The dialects that a program's arguments may be in, and which one they are in."""

from __future__ import annotations

import functools

from nblaunch.dialects.dialect import Dialect
from nblaunch.dialects.diffusers import DIFFUSERS
from nblaunch.dialects.megatron import MEGATRON
from nblaunch.dialects.openrlhf import OPENRLHF
from nblaunch.dialects.plain import PLAIN, speaks
from nblaunch.dialects.timm import TIMM
from nblaunch.dialects.torchvision import TORCHVISION
from nblaunch.dialects.trainer import TRAINER
from nblaunch.errors import LaunchError
from nblaunch.spec.settings import Arguments

DIALECTS = (OPENRLHF, MEGATRON, TRAINER, DIFFUSERS, TIMM, TORCHVISION)  # the first to fit wins
ENTRY_POINTS = "nblaunch.dialects"


def recognise(entry: str, arguments: Arguments) -> Dialect | None:
    """The dialect of the program `entry`, a script's path or a module's name."""
    name = entry.rpartition("/")[2]
    if not arguments.names():
        return None
    for dialect in (*_installed(), *DIALECTS):
        marked = arguments.find(*dialect.marks) or any(part in name for part in dialect.entries)
        backed = not dialect.needs or arguments.find(*dialect.needs)
        if marked and backed and not arguments.find(*dialect.unless):
            return dialect
    return PLAIN if speaks(arguments) else None


@functools.cache
def _installed() -> tuple[Dialect, ...]:
    from importlib.metadata import entry_points

    dialects = []
    for point in entry_points(group=ENTRY_POINTS):
        try:
            dialects.append(point.load())
        except Exception as error:
            message = f"The dialect {point.value} cannot be loaded: {error!r}."
            raise LaunchError(f"{message} Mend or uninstall its package.") from error
    return tuple(dialects)
