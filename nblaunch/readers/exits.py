"""Reads from a launcher's output how its ranks ended."""

from __future__ import annotations

import re
import signal
import textwrap
from dataclasses import dataclass

_CODE = r"(?P<code>-?\d{1,9})"
_PID = r"\(pid: (?P<pid>\d{1,9})\)"
# In order of how much each tells. Each starts with a word, which keeps the search linear.
_FORMS = tuple(
    re.compile(form)
    for form in (
        # torchrun's summary, and the line that it logs before it
        r"  host +: (?P<host>\S{1,255})\n  rank +: (?P<rank>\d{1,9}) \(local_rank: \d+\)\n"
        rf"  exitcode +: {_CODE} {_PID}.*(?:\n  error_file:.*)?"
        r"(?:\n  traceback : (?P<traceback>.*(?:\n  .*)*))?",
        rf"failed \(exitcode: {_CODE}\) local_rank: (?P<local_rank>\d{{1,9}}) {_PID}",
        # torch.multiprocessing
        rf"process (?P<local_rank>\d{{1,9}}) terminated with (?:exit code {_CODE}"
        r"|signal (?P<signal>SIG\w+))",
        # accelerate, with one process
        r"' died with <Signals\.(?P<signal>SIG\w+): \d+>",
        rf"' returned non-zero exit status {_CODE}",
        # deepspeed: the command that it prints is its last rank's, whichever rank failed
        rf"\] exits with return code = {_CODE}",
    )
)
_STOPPED = re.compile(r"Sending process (\d{1,9}) closing signal|Closing process (\d{1,9}) via")


@dataclass(frozen=True, kw_only=True)
class Exit:
    code: int  # below 0 for a signal
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    traceback: str = ""
    stopped: bool = False  # by the launcher, because another rank had failed


def exits(text: str) -> list[Exit]:
    """The failures that a launcher reports, the one that it saw first leading."""
    stopped = stopped_pids(text)
    for form in _FORMS:
        found = [_exit(match.groupdict(), stopped) for match in form.finditer(text)]
        if found and form is _FORMS[0]:
            return found[::-1]  # the summary ends with its root cause
        if found:
            return found[-1:]
    return []


def stopped_pids(text: str) -> set[int]:
    """The ranks that the launcher says it has ended itself."""
    return {int(match[1] or match[2]) for match in _STOPPED.finditer(text)}


def without_exits(text: str) -> str:
    """The text without torchrun's summary, whose exit codes `exits` reads more exactly."""
    return _FORMS[1].sub("", _FORMS[0].sub("", text))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _exit(found: dict[str, str | None], stopped: set[int]) -> Exit:
    numbers = {n: int(text) for n in ("rank", "local_rank", "pid") if (text := found.get(n))}
    name = found.get("signal")
    first, _, rest = (found.get("traceback") or "").partition("\n")
    return Exit(
        code=-getattr(signal, name, signal.SIGTERM) if name else int(found["code"] or 1),
        rank=numbers.get("rank"),
        local_rank=numbers.get("local_rank"),
        pid=numbers.get("pid"),
        host=found.get("host"),
        traceback=f"{first}\n{textwrap.dedent(rest)}" if rest.strip() else "",
        stopped=numbers.get("pid") in stopped,
    )
