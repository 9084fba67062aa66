"""Views as plain text, for terminals and for notebooks that are read as text."""

from __future__ import annotations

from typing import Any


def describe(thing: object) -> str:
    return repr(thing)


def stream(job: Any) -> None:
    print(describe(job.wait()))
