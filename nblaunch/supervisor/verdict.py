"""Gathers what a failed job left behind, and names the cause."""

from __future__ import annotations

import shutil

from nblaunch.errors import Failure
from nblaunch.readers.failures import Report, diagnose
from nblaunch.readers.terminal import Terminal
from nblaunch.spec.plan import Plan
from nblaunch.store.events import Ranks
from nblaunch.store.files import Tail, size_of
from nblaunch.store.folder import RunFolder

_EVIDENCE = 1 << 16  # bytes from the end of each log
_NEARLY_FULL = 1 << 15


def cause(run: RunFolder, plan: Plan, exit_code: int) -> Failure:
    if run.path.exists() and shutil.disk_usage(run.path).free < _NEARLY_FULL:
        return Failure(
            kind="disk-full",
            message=f"The disk that holds {run.path.parent} is full.",
            advice="Free some space (`nblaunch clean` deletes the folders of ended jobs), "
            "or set NBLAUNCH_HOME to a larger disk.",
        )
    nodes = run.nodes()
    reports = []
    for life in Ranks(run).refresh().latest():
        raised = life.last("raised") or {}
        reports.append(
            Report(
                text=last_output(run, f"rank-{life.rank}", life.log_offset),
                rank=life.rank,
                host=life.host,
                pid=life.pid,
                time=raised.get("time"),
                message=raised.get("message", ""),
                traceback=raised.get("traceback", ""),
                exited=life.last("exited") is not None,
                culled=life.node in nodes and life.pid in nodes[life.node].culled,
            )
        )
    for stream in run.streams():
        kind, _, number = stream.partition("-")
        if kind == "launcher":
            node = nodes.get(int(number))
            code = exit_code if node is None or node.exit_code is None else node.exit_code
            host = node.host if node else None
            reports.append(
                Report(text=last_output(run, stream), rank=None, host=host, exit_code=code)
            )
    kills = sum(node.oom_kills for node in nodes.values())
    return diagnose(reports, plan, dp=plan.dp, oom_kills=kills)


def last_output(run: RunFolder, stream: str, since: int = 0) -> str:
    path = run.log(stream)
    terminal = Terminal()
    terminal.feed(Tail(path, max(since, size_of(path) - _EVIDENCE)).read(_EVIDENCE))
    return "\n".join(terminal.lines())
