"""Finds a failed job's first cause among all that its ranks and launchers said."""

from __future__ import annotations

import enum
import math
import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nblaunch.errors import Failure
from nblaunch.readers import symptoms
from nblaunch.readers.advice import tailored
from nblaunch.readers.exits import Exit, exits, signal_name, stopped_pids, without_exits
from nblaunch.readers.kinds import KINDS
from nblaunch.readers.stacks import name_ranks
from nblaunch.readers.symptoms import Symptom
from nblaunch.readers.terminal import ESCAPE, LONGEST
from nblaunch.spec.options import Training

__all__ = ["KINDS", "Report", "diagnose"]

_SIGNAL_KINDS: dict[int, str] = {signal.SIGKILL: "host-oom-kill", signal.SIGSEGV: "segfault"}
_LONGEST_TRACEBACK = 20_000
# What torchrun's --tee, and then torch.distributed, put before a line.
_PREFIX = re.compile(r"^(?:\[(?:default|rank)(\d{1,9})\]:)+")
_RANK_PREFIX = re.compile(r"\[rank\d+\]:$")


@dataclass(frozen=True, kw_only=True)
class Report:
    """The end of one stream of the last attempt, and what is known of the process behind it."""

    text: str
    rank: int | None  # None for a launcher's or a script's own stream
    host: str | None = None
    pid: int | None = None
    time: float | None = None  # when its uncaught exception was raised
    message: str = ""  # of that exception
    traceback: str = ""
    exited: bool = False  # its interpreter shut down in order
    exit_code: int | None = None
    culled: bool = False  # it was killed because another had failed, so its signal is no cause


class _Order(enum.IntEnum):
    """How likely something is to have come first."""

    KILLED = enum.auto()  # a killed rank prints nothing, and its peers complain at once
    ERROR = enum.auto()
    CRASH = enum.auto()  # a rank may crash on the way out after another has failed
    EXIT = enum.auto()
    HINT = enum.auto()  # an error in the log of a rank that is not known to have failed
    VAGUE = enum.auto()  # an exit code that may as well be a reaction
    WAIT = enum.auto()
    TERMINATED = enum.auto()  # SIGTERM is what a launcher sends to the survivors
    ECHO = enum.auto()
    LAUNCHER = enum.auto()  # it fails whenever a rank does
    NOISE = enum.auto()


_BY_SIGNAL: dict[int, _Order] = {signal.SIGKILL: _Order.KILLED, signal.SIGTERM: _Order.TERMINATED}
_BY_ROLE = {"wait": _Order.WAIT, "echo": _Order.ECHO, "noise": _Order.NOISE}


@dataclass(frozen=True)
class _Suspect:
    order: _Order
    symptom: Symptom
    report: Report


def diagnose(
    reports: Sequence[Report], numbers: Training, *, dp: int | None, oom_kills: int = 0
) -> Failure:
    """The first cause. `oom_kills` counts what the kernel's OOM killer ended during the job."""
    ranks, launchers = _separate(reports)
    ended = [end for launcher in launchers for end in exits(launcher.text)]
    ranks = _with_exits(ranks, ended, launchers)
    some_failed = any(report.exit_code for report in ranks)
    suspects = [s for report in ranks if (s := _rank_suspect(report, some_failed))]
    for launcher in launchers:
        suspects += _launcher_suspects(launcher, ranks, merged=not any(r.text for r in ranks))
    nothing = Symptom(KINDS["exit-code"], "The job failed, and its output gives no reason.")
    first = min(
        suspects,
        key=lambda suspect: (suspect.order, suspect.report.time or math.inf),
        default=_Suspect(_Order.NOISE, nothing, Report(text="", rank=None)),
    )
    symptom, culprit = first.symptom, first.report
    message = symptom.message
    if oom_kills and symptom.kind.slug in ("host-oom-kill", "dataloader-worker-killed"):
        message = f"{message.rstrip('. ')}. The machine ran out of RAM: the OOM killer ended it."
    advice, retry = tailored(symptom.kind.slug, message, numbers, dp)
    if symptom.kind.role != "cause":
        advice = _who_left(ranks, suspects)
    if symptom.kind.slug == "host-oom-kill":  # a guess, so the reason goes before the numbers
        advice = f"{symptom.kind.advice} {advice}"
    else:
        advice = f"{advice} {symptom.kind.advice}"
    echoes = {s.report.rank for s in suspects if s.order in (_Order.WAIT, _Order.ECHO)}
    return Failure(
        kind=symptom.kind.slug,
        message=message[:LONGEST],
        advice=advice.strip(),
        traceback=symptom.traceback[-_LONGEST_TRACEBACK:],
        rank=culprit.rank,
        host=culprit.host,
        line=symptom.line,
        echoes=tuple(sorted(rank for rank in echoes - {culprit.rank} if rank is not None)),
        retry=retry,
    )


def _separate(reports: Sequence[Report]) -> tuple[list[Report], list[Report]]:
    """Ranks and launchers, without prefixes. A rank that has no report gets its merged lines."""
    known = {report.rank for report in reports}
    ranks: list[Report] = []
    launchers: list[Report] = []
    for report in reports:
        texts: dict[int | None, list[str]] = {report.rank: []}
        for line in ESCAPE.sub("", report.text).rstrip().split("\n"):
            line, owner = line[:LONGEST], report.rank
            if prefix := _PREFIX.match(line):
                line = line[prefix.end() :]
                line = line.removeprefix(" ") if _RANK_PREFIX.search(prefix[0]) else line
                owner = int(prefix[1]) if owner is None else owner
            if owner == report.rank or owner not in known:
                texts.setdefault(owner, []).append(line)
        own = replace(report, text="\n".join(texts.pop(report.rank)))
        (launchers if report.rank is None else ranks).append(own)
        ranks += [Report(text="\n".join(lines), rank=rank) for rank, lines in texts.items()]
    return ranks, launchers


def _with_exits(ranks: list[Report], ended: list[Exit], launchers: list[Report]) -> list[Report]:
    """The ranks, with the exit codes that their launchers gave. The first to be seen leads."""
    stopped = {(r.host, pid) for r in launchers for pid in stopped_pids(r.text)}
    rest = [
        replace(r, culled=True) if {(r.host, r.pid), (None, r.pid)} & stopped else r for r in ranks
    ]
    failed = []
    for end in ended:
        report = _whose(end, rest)
        if report is None:
            rank = end.rank if end.rank is not None or ranks else end.local_rank
            report = Report(text="", rank=rank, host=end.host)
        else:
            rest.remove(report)
        failed.append(
            replace(
                report,
                text=report.text if end.traceback in report.text else end.traceback,
                exit_code=end.code,
                culled=report.culled or end.stopped,
            )
        )
    return failed + rest


def _whose(end: Exit, ranks: list[Report]) -> Report | None:
    same_pid = [r for r in ranks if end.pid and r.pid == end.pid]
    if len(same_pid) == 1:
        return same_pid[0]
    rank = end.local_rank if end.rank is None else end.rank
    if rank is not None:
        return next((r for r in ranks if r.rank == rank), None)
    # No name is given, so it is the one rank that fits, if only one does.
    spared = [r for r in ranks if not r.culled]
    silent = [r for r in spared if not r.message and not symptoms.printed(r.text.split("\n"))]
    tests = (
        ranks,
        [r for r in spared if symptoms.crashed(r.text.split("\n"))],
        [r for r in spared if r.message and end.code == 1 and not silent],
        [r for r in silent if r.exited and end.code > 0],
        [r for r in silent if end.code != 1],
    )
    return next((fits[0] for fits in tests if len(fits) == 1), None)


def _rank_suspect(report: Report, some_failed: bool) -> _Suspect | None:
    lines = report.text.split("\n")
    code = None if report.culled and (report.exit_code or 0) < 0 else report.exit_code
    if report.message or report.traceback:
        symptom = symptoms.raised(report.message, report.traceback)
        if symptom.kind.slug == "stdin-eof" and KINDS["wandb-login"].search(report.text):
            symptom = replace(symptom, kind=KINDS["wandb-login"])
        return _suspect(_Order.ERROR, symptom, report)
    if crash := symptoms.crashed(lines):
        named = crash.kind.slug not in ("segfault", "signal")
        return _suspect(_Order.ERROR if named else _Order.CRASH, crash, report)
    printed = symptoms.printed(lines)
    if not code:
        unsure = some_failed or report.culled or report.exit_code == 0
        order = _Order.HINT if unsure else _Order.ERROR
        return _suspect(order, printed, report) if printed else None
    if printed and _explains(printed, code):
        return _suspect(_Order.ERROR, printed, report)
    order = _BY_SIGNAL.get(-code, _Order.CRASH if code < 0 else _Order.EXIT)
    if report.culled or (printed and code == 1):
        order = _Order.VAGUE
    return _Suspect(order, _ending(report, code), report)


def _suspect(order: _Order, symptom: Symptom, report: Report) -> _Suspect:
    second_hand = "at least one rank that exhausted" in symptom.message
    return _Suspect(
        _Order.ECHO if second_hand else _BY_ROLE.get(symptom.kind.role, order), symptom, report
    )


def _explains(symptom: Symptom, code: int) -> bool:
    """Whether an error in a log is why the process ended, rather than one that it survived."""
    if symptom.kind.role == "noise":
        return False
    if code < 0:
        return code == -signal.SIGABRT or symptom.kind.role != "cause"
    return code == 1 or symptom.kind.slug != "exception" or "\n" not in symptom.message


def _ending(report: Report, code: int, subject: str = "") -> Symptom:
    """The symptom of a process that left only an exit code."""
    tail = "\n".join(report.text.split("\n")[-symptoms.RECENT :]).strip("\n")
    if code > 0:
        call = f" ({'sys.exit' if report.exited else 'os._exit'}({code}))" if report.pid else ""
        what = f"ended with exit code {code}{'' if subject else call}."
        slug = "exit-code"
    else:
        what = f"was killed by {signal_name(-code)}."
        slug = _SIGNAL_KINDS.get(-code, "signal")
    return Symptom(KINDS[slug], f"{subject or 'The process'} {what}", tail)


def _launcher_suspects(launcher: Report, ranks: list[Report], merged: bool) -> Iterator[_Suspect]:
    failed = [report for report in ranks if report.exit_code and not report.culled]
    text = without_exits(launcher.text) if any(r.exit_code for r in ranks) else launcher.text
    lines = text.split("\n")
    code = launcher.exit_code
    symptom = symptoms.crashed(lines) or symptoms.printed(lines, merged=bool(failed))
    if symptom and symptom.kind.slug == "launcher-sigterm" and "SignalException" in text:
        symptom = Symptom(KINDS["signal"], f"The launcher was told to stop. {symptom.message}")
    if symptom and symptom.kind.role != "cause":
        order = max(_BY_ROLE[symptom.kind.role], _Order.LAUNCHER if ranks else _Order.WAIT)
        yield _Suspect(order, symptom, launcher)
    elif symptom and failed:  # what ranks print goes here, unless they have logs of their own
        yield _Suspect(_Order.ERROR if merged else _Order.HINT, symptom, failed[0])
    elif symptom:
        yield _Suspect(_Order.HINT, symptom, launcher)
    if code:
        code = 128 - code if 128 < code < 160 else code  # how a shell reports a signal
        yield _Suspect(_Order.LAUNCHER, _ending(launcher, code, "The command"), launcher)
    elif not symptom and (remark := symptoms.printed(launcher.text.split("\n"))):
        yield _Suspect(_Order.NOISE, remark, launcher)


def _who_left(ranks: list[Report], suspects: list[_Suspect]) -> str:
    """When ranks only complain of others, those that ended with no error are the lead."""
    complained = {suspect.report.rank for suspect in suspects}
    left = [r.rank for r in ranks if r.exited and r.rank is not None and r.rank not in complained]
    if not left:
        return ""
    return (
        f"{name_ranks(left)} had ended with no error, so probably had fewer batches, returned "
        "early or skipped a collective."
    )
