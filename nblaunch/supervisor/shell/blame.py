"""Names the line at which a script failed, and what it said there."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from pathlib import Path

from nblaunch.errors import Failure
from nblaunch.supervisor.shell.stage import Stage

_OWN_WORDS = re.compile(r"(?P<file>[^:]+): (?:eval: )?line (?P<line>\d+): ")  # bash's
_TRACED = re.compile(r"\++ ")
_MESSAGE_LINES, _CONTEXT_LINES = 3, 30


def script_failure(stage: Stage, output: str, exit_code: int, cwd: str) -> Failure:
    lines = [line for line in output.splitlines() if line.strip()][-_CONTEXT_LINES:]
    file, number, *folders = _last_place(stage)
    said = _last_said(lines)
    if said and (own := _OWN_WORDS.match(said[-1])):  # a syntax error never starts a command
        file, number = own["file"], own["line"]
        said = [line for line in said if line.startswith(own[0])]
    how = (
        f"was killed by {signal.Signals(-exit_code).name}"
        if exit_code < 0
        else f"failed with exit code {exit_code}"
    )
    source = _source(stage, file, number, [*folders, cwd])
    return Failure(
        kind="script-error",
        message="\n".join([f"The script {how}{':' if said else '.'}", *said]).replace("\n", " ", 1),
        line=f"{os.path.basename(file)}:{number}: {source}".rstrip(": ") if file else "",
        traceback="\n".join(lines) if lines != said else "",
        advice="Mend that line of the script, or give it the arguments and variables it expects.",
    )


def _last_place(stage: Stage) -> list[str]:
    with contextlib.suppress(OSError):
        if len(fields := os.fsdecode(stage.line.read_bytes()).split("\0")) > 4:
            return fields[:4]
    return ["", ""]


def _last_said(lines: list[str]) -> list[str]:
    """The last few lines that stand together and are no trace of `set -x`."""
    said: list[str] = []
    for line in reversed(lines):
        if not _TRACED.match(line):
            said.insert(0, line)
        elif said:
            break
    return said[-_MESSAGE_LINES:]


def _source(stage: Stage, file: str, number: str, folders: list[str]) -> str:
    cell = [stage.cell] if os.path.basename(file) == stage.cell.name else []
    for path in (*cell, *(Path(folder, file) for folder in folders)):
        with contextlib.suppress(OSError, IndexError, ValueError):
            return path.read_text("utf-8-sig", "replace").split("\n")[int(number) - 1].strip()
    return ""
