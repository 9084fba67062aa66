"""Puts a view under the running cell."""

from __future__ import annotations

from nblaunch.views.text import describe, stream


def show(thing: object) -> None:
    print(describe(thing))


show_until_settled = stream
