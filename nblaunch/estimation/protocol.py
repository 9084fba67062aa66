"""What an estimate's process is given, and what it reports. This module imports no torch."""

import os
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import NoReturn

from nblaunch.compat.stdlib import callers
from nblaunch.diagnosis.tracebacks import StackFrame, first_user_frame
from nblaunch.spec.variables import RUN
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import write_record
from nblaunch.system.processes import ProcessId


@dataclass(frozen=True, kw_only=True)
class EstimateRequest:
    entry: str  # a script, or the name of a module
    is_module: bool
    args: list[str]
    accelerate: list[str] | None  # the words after `accelerate launch`, if that starts the ranks
    gpus: int  # on the node. With none, the ranks run on the CPU
    device_memory: int | None
    parent: ProcessId  # the process that waits for the report


@dataclass(frozen=True, kw_only=True)
class EstimateReport:
    """Either the figures, or the reason why there are none."""

    parts: dict[str, int] | None = None
    flops_per_step: int | None = None
    zero_stage: int | None = None  # if DeepSpeed's share was calculated
    notes: tuple[str, ...] = ()
    refusal: str = ""
    line: str = ""  # of the user's code, for a refusal


_notes: dict[str, None] = {}


def report_file(run: RunFolder) -> Path:
    return run.path / "report.json"


def note(text: str) -> None:
    """Adds something that the figures assume or leave out to the report, once."""
    _notes[text] = None


def finish(report: EstimateReport) -> NoReturn:
    """Ends the process at once, so that no handler of the program goes on, or saves anything."""
    run = RunFolder(Path(os.environ[RUN]))
    write_record(report_file(run), replace(report, notes=tuple(_notes)))
    os._exit(0)


def refuse(reason: str) -> NoReturn:
    finish(
        EstimateReport(refusal=reason, line=str(first_user_frame(map(describe, callers())) or ""))
    )


def describe(frame: FrameType) -> StackFrame:
    code = frame.f_code
    source = traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name).line
    return StackFrame(code.co_filename, frame.f_lineno, code.co_name, source or "")
