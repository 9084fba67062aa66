"""Writes the option and API tables of docs/reference.md. A test keeps them current."""

from __future__ import annotations

import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nblaunch
from nblaunch.client.sweeps import Sweep
from nblaunch.rank.configuration import Config
from nblaunch.spec.options import FRONTEND_OPTIONS, OPTIONS

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

BEGIN, END = "<!-- `make reference` writes from here -->", "<!-- to here -->"
JOB = """id name dir state pruned failure observed notices provenance wait result results logs
metrics outputs timing profile stacks stop rerun set export"""
SWEEP = "id name dir state jobs best wait stop differences to_frame"


def options() -> Iterator[str]:
    table = [*OPTIONS.values(), *FRONTEND_OPTIONS.values()]
    for section, rows in itertools.groupby(table, lambda option: option.section):
        yield f"\n### {section}\n\n| Option | Value | Meaning |\n|---|---|---|"
        for option in rows:
            value = ", ".join(option.kind.choices) or option.kind.metavar
            yield f"| {', '.join(f'`{flag}`' for flag in option.flags)} | {value} | {option.help} |"


def members(title: str, owner: Any, names: list[str]) -> Iterator[str]:
    yield f"\n### {title}\n\n| Name | Meaning |\n|---|---|"
    for name in names:
        member = getattr(owner, name)
        usage = name + (signature(member) if inspect.isfunction(member) else "")
        text = " ".join((inspect.getdoc(member) or "").split())
        yield f"| `{usage}` | {text.replace('|', chr(92) + '|')} |"


def signature(function: Callable[..., Any]) -> str:
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    functions = [n for n in nblaunch.__all__ if inspect.isfunction(getattr(nblaunch, n))]
    public = {name: member for name, member in vars(Config).items() if name[0] != "_"}
    methods = [name for name, m in public.items() if inspect.isfunction(m) or type(m) is property]
    values = ", ".join(f"`{name}`" for name in [*public, "params"] if name not in methods)
    parts = [
        text[: text.index(BEGIN)] + BEGIN,
        "\n## Options",
        *options(),
        "\n## Python",
        *members("Functions", nblaunch, functions),
        *members("Classes", nblaunch, [n for n in nblaunch.__all__ if n not in functions]),
        *members("`Job`", nblaunch.Job, JOB.split()),
        *members("`Sweep`", Sweep, SWEEP.split()),
        *members("`config()`", Config, methods),
        "",
        textwrap.fill(f"Its values are {values}. {Config.__doc__}", 100),
        "",
        text[text.index(END) :],
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
