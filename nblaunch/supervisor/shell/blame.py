"""Names the line at which a script failed, and what it said there."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nblaunch.errors import Failure
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.supervisor.shell.stage import Stage

BASH_SAYS = re.compile(r"^(?P<file>[^:\n+]+): (?:eval: )?line (?P<line>\d+): (?P<what>.*)", re.M)
_ARITHMETIC = "(error token is"
_TRACED = re.compile(r"\++ ")
_MESSAGE_LINES, _CONTEXT_LINES = 3, 30
_ADVICE = "Mend that line of the script, or give it the arguments and variables it expects."


@dataclass(frozen=True)
class _Place:
    """Where the script last was."""

    stage: Stage
    file: str = ""
    line: str = ""
    flags: str = ""
    folders: tuple[str, ...] = ()  # to which a file's name may be relative

    @staticmethod
    def read(stage: Stage, cwd: str) -> _Place:
        with contextlib.suppress(OSError, ValueError):
            file, line, flags, first, now, *_ = os.fsdecode(stage.line.read_bytes()).split("\0")
            return _Place(stage, file, line, flags, (first, now, cwd))
        return _Place(stage, folders=(cwd,))

    def quote(self, file: str, line: str) -> str:
        name = os.path.basename(file)
        cell = [self.stage.cell] if name == self.stage.cell.name else []
        for path in (*cell, *(Path(folder, file) for folder in self.folders)):
            with contextlib.suppress(OSError, IndexError, ValueError):
                text = path.read_text("utf-8-sig", "replace").split("\n")[int(line) - 1]
                return f"{name}:{line}: {text.strip()}"
        return f"{name}:{line}" if file else ""


def script_failure(stage: Stage, output: str, exit_code: int, cwd: str) -> Failure:
    lines = [line for line in output.splitlines() if line.strip()][-_CONTEXT_LINES:]
    place, said = _Place.read(stage, cwd), _last_said(lines)
    file, line = place.file, place.line
    if said and (own := BASH_SAYS.match(said[-1])):
        said = [text for text in said if text.startswith(own[0].removesuffix(own["what"]))]
        if any("syntax error" in text for text in said) or not file:  # no command has started
            file, line = own["file"], own["line"]
    how = (
        f"was killed by {signal.Signals(-exit_code).name}"
        if exit_code < 0
        else f"failed with exit code {exit_code}"
    )
    return Failure(
        kind="script-error",
        message="\n".join([f"The script {how}." + " Its last output:" * bool(said), *said]),
        line=place.quote(file, line),
        traceback="\n".join(lines) if lines != said else "",
        advice=_ADVICE,
    )


def slips(stage: Stage, complaints: Iterable[str], cwd: str) -> Iterator[tuple[Problem, Failure]]:
    """Lines that failed, and that bash has gone past.

    It goes past failed arithmetic even under `set -e`, and so hands the launcher an empty value.
    """
    place = _Place.read(stage, cwd)
    for own in filter(None, map(BASH_SAYS.match, complaints)):
        line = place.quote(own["file"], own["line"])
        failure = Failure(kind="script-error", message=own[0], line=line, advice=_ADVICE)
        text = f"A line of the script failed: {own['what']}\n  at {line}"
        fatal = _ARITHMETIC in own["what"] and "e" in place.flags
        yield (error(f"{text}\n{_ADVICE}") if fatal else warning(text)), failure


def _last_said(lines: list[str]) -> list[str]:
    """The last few lines that stand together and are no trace of `set -x`."""
    said: list[str] = []
    for line in reversed(lines):
        if not _TRACED.match(line):
            said.insert(0, line)
        elif said:
            break
    return said[-_MESSAGE_LINES:]
