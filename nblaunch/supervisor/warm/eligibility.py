"""What a job's own command and code say about starting it warm."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from nblaunch.shipping.contents import Contents, imported_packages, shipped_text
from nblaunch.spec.variables import WARM_IDLE, seconds
from nblaunch.supervisor import environment
from nblaunch.supervisor.order import Order

_IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t(]+([\w., \t]*)", re.M)
_MOST_FILES = 500


def no_helper(environ: Mapping[str, str]) -> str:
    """Why there can be no helper at all; empty if there can."""
    if sys.platform != "linux":
        return "forking a process that has loaded torch is safe on Linux only"
    return "" if seconds(environ, WARM_IDLE) > 0 else f"{WARM_IDLE} is 0"


def never_warm(order: Order) -> str:
    """Why this job starts cold whatever the helper holds; empty if it need not."""
    options, command = order.spec.options, order.plan.command
    if options.cold:
        return "--cold was given"
    if options.hosts or options.slurm:
        return "the ranks run on other machines"
    if order.spec.target.form == "shell":
        return "a shell script chooses its own Python and environment"
    if options.debug_rank is not None:
        return "a debugger needs a fresh interpreter"
    if command[0] != sys.executable:
        return f"the job runs {command[0]}, not this Python"
    if not order.plan.loopback and command[1:3] != ["-m", "torch.distributed.run"]:
        return f"the {order.plan.engine} launcher starts its own interpreters"
    if {"--no-python", "--no_python", "--run-path", "--run_path"} & set(command):
        return "torchrun is told to start the program in another way"
    return no_helper(order.environ)


def search_path(order: Order) -> list[Path]:
    """The folders in which the job's ranks look for modules before the installed ones."""
    cwd = Path(order.plan.cwd)
    script = cwd / (order.plan.entry or "")
    entries = environment.python_path({**order.environ, **order.plan.env})
    added = Contents.read(order.run.code).path if order.spec.target.shipped else []
    first = script.resolve().parent if script.is_file() else cwd
    return list(dict.fromkeys([first, *(cwd / entry for entry in entries), *added]))


def own_code(order: Order) -> str:
    """The text of the program and of the user's modules that it imports, as far as text tells."""
    if order.group:  # its ranks are running already, so only its supervisor starts
        return ""
    entry = order.plan.entry or ""
    roots = [root for root in search_path(order) if root.name != "site-packages"]
    if order.spec.target.shipped:
        imports = "".join(f"\nimport {name}" for name in imported_packages(order.run.code))
        texts = [shipped_text(order.run.code) + imports]
        pending = list(_imported_files(texts[0], roots))
    else:
        texts, pending = [], [Path(order.plan.cwd, entry), *_module_files(entry, roots)]
    seen: set[Path] = set()
    while pending and len(seen) < _MOST_FILES:
        if (path := pending.pop()) not in seen and os.path.isfile(path):
            seen.add(path)
            texts.append(path.read_text(errors="replace"))
            pending += _imported_files(texts[-1], [*roots, path.parent, path.parent.parent])
    return "\n".join(texts)


def imported_names(text: str) -> Iterator[str]:
    for origin, names in _IMPORT.findall(text):
        yield origin.strip(".")
        for name in names.split(","):
            yield f"{origin}.{name.strip().partition(' ')[0]}".strip(".")


def _imported_files(text: str, roots: list[Path]) -> Iterator[Path]:
    for name in set(imported_names(text)):
        if not name.startswith("nblaunch"):
            yield from _module_files(name, roots)


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    parts = name.split(".")
    for root in roots if all(map(str.isidentifier, parts)) else ():
        for depth in range(1, len(parts) + 1):
            stem = root.joinpath(*parts[:depth])
            yield stem.with_suffix(".py")
            if not os.path.isdir(stem):
                break
            yield from (stem / "__init__.py", stem / "__main__.py")
