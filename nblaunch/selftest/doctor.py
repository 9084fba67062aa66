"""Runs the checks in order, and keeps secrets out of what they say."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from nblaunch.errors import LaunchError
from nblaunch.planning.machine import Machine, detect_machine
from nblaunch.selftest import setup_checks
from nblaunch.selftest.report import Check, Failed, Report, Skipped
from nblaunch.spec.secrets import MASK, Masker, secrets_in

# The name of each check that starts jobs, and its method of `JobChecks`.
JOB_CHECKS = {
    "cold launch": "cold_launch",
    "warm launch": "warm_launch",
    "launch after CUDA": "launch_after_cuda",
    "tensor": "tensor",
    "all-reduce": "all_reduce",
    "log()": "log",
    "DDP": "ddp",
    "FSDP": "fsdp",
    "checkpoint": "checkpoint",
    "estimate": "estimate",
    "out of memory": "out_of_memory",
    "Stop": "stop",
}
_PREREQUISITES = ("libraries", "locks", "cold launch")  # no later job can work without them
_VARIABLES = re.compile(r"(CUDA|HIP|ROCR)_(VISIBLE|DEVICE|LAUNCH)_\w+|(NCCL|GLOO|NBLAUNCH)_\w+")
_UNKNOWN_FIX = "None is known. Please report it, with this output."


def doctor() -> Report:
    """Test this installation on the devices that are here, with real jobs, in about a minute.

    It prints a line for each check. In the result, `ok` is true if none failed.
    """
    return examine(partial(print, flush=True))


def examine(show: Callable[[str], object]) -> Report:
    """Runs every check, and calls `show` with each part of the report once that is known."""
    machine, secrets = detect_machine(None, os.environ), secrets_in(os.environ)
    variables = {
        name: MASK if name in secrets else _masked(value)
        for name, value in sorted(os.environ.items())
        if _VARIABLES.fullmatch(name)
    }
    report = Report(setup_checks.versions(), setup_checks.devices(machine), variables)
    show(report.header())
    for check in _checks(machine, report):
        report.checks.append(check)
        show(str(check))
    show(f"\n{report.summary()}")
    return report


def _checks(machine: Machine, report: Report) -> Iterator[Check]:
    yield _run("libraries", setup_checks.libraries)
    yield _run("widgets", setup_checks.widgets)
    yield _run("trainers", setup_checks.trainers)
    yield _run("GPUs", partial(setup_checks.gpus, machine))
    yield _run("shared memory", setup_checks.shared_memory)
    yield _run("locks", setup_checks.home_locks)
    with tempfile.TemporaryDirectory(prefix="nblaunch-doctor-") as folder:
        jobs = None
        for name, method in JOB_CHECKS.items():
            failed = [check.name for check in report.checks if check.status == "failed"]
            if cause := next((earlier for earlier in failed if earlier in _PREREQUISITES), None):
                yield Check(name=name, status="skipped", detail=f"The check `{cause}` failed.")
                continue
            from nblaunch.selftest.job_checks import JobChecks  # it needs the libraries

            jobs = jobs or JobChecks(machine.gpus, folder)
            yield _run(name, getattr(jobs, method))


def _run(name: str, check: Callable[[], str]) -> Check:
    status: Literal["passed", "failed", "skipped"]
    start, fix = time.monotonic(), ""
    try:
        status, detail = "passed", check()
    except Skipped as reason:
        status, detail = "skipped", str(reason)
    except Failed as failure:
        status, detail, fix = "failed", str(failure), failure.fix or _UNKNOWN_FIX
    except LaunchError as error:  # its message has the fix
        status, detail = "failed", str(error)
    except Exception as error:
        status, detail, fix = "failed", f"{type(error).__name__}: {error}.", _UNKNOWN_FIX
    seconds = round(time.monotonic() - start, 1)
    return Check(
        name=name, status=status, detail=_masked(detail), fix=_masked(fix), seconds=seconds
    )


def _masked(text: str) -> str:
    """One line, without secrets, and without the user's name in paths."""
    text = " ".join(Masker(secrets_in(os.environ).values())(text).split())
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w-])", "~", text) if home else text
