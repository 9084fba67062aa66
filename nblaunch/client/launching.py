"""`launch()`, `plan()` and `estimate()`."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, overload

from nblaunch.client.job import Job, carry_out
from nblaunch.client.search_by_estimates import estimate_for
from nblaunch.client.submission import submission_of
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.plan import Plan

Args = Sequence[Any]
No = Literal[False]


class LaunchPanel(Protocol):
    """The public members of the panel, whose class lies above this package."""

    @property
    def job(self) -> Job | None: ...
    @property
    def line(self) -> str: ...
    def launch(self) -> None: ...
    def estimate(self) -> Estimate: ...


@overload
def launch(target: Any, args: Args = (), *, dry_run: Literal[True], **options: Any) -> Plan: ...
@overload
def launch(
    target: Any, args: Args = (), *, panel: Literal[True], dry_run: No = False, **options: Any
) -> LaunchPanel: ...
@overload
def launch(
    target: Any,
    args: Args = (),
    *,
    estimate: Literal[True],
    panel: No = False,
    dry_run: No = False,
    **options: Any,
) -> Estimate: ...
@overload
def launch(
    target: Any,
    args: Args = (),
    *,
    estimate: No = False,
    panel: No = False,
    dry_run: No = False,
    **options: Any,
) -> Job: ...
@overload
def launch(target: Any, args: Args = (), **options: Any) -> Job | Plan | Estimate | LaunchPanel: ...
def launch(target: Any, args: Args = (), **options: Any) -> Any:
    """Start a function, a script, `-m module`, a launcher command or a bash script.

    It returns the job at once. Each option of `%%launch` is a keyword: `--grad-accum` is
    `grad_accum=`. With `dry_run=True` it returns the plan instead, with `estimate=True` the
    estimate, and with `panel=True` the panel. With `batch_size="auto"` it blocks until it has found
    the batch size.
    """
    return carry_out(submission_of(target, args, options))


def plan(target: Any, args: Args = (), **options: Any) -> Plan:
    """What `launch` would run with these arguments: command, derived numbers and problems."""
    submission = submission_of(target, args, options)
    return submission.plan(submission.spec.options)


def estimate(target: Any, args: Sequence[Any] = (), **options: Any) -> Estimate:
    """The peak memory and the FLOPs of one rank of what `launch` would start.

    The program runs on fake tensors, as far as its second optimizer step. All else that it does
    until then really happens, such as reading its data. `device_memory="80GB"` plans for GPUs that
    are not here. It raises LaunchError, with the line, for code that it cannot follow.
    """
    submission = submission_of(target, args, options)
    return estimate_for(submission, submission.spec.options)
