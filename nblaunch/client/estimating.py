"""`estimate()`: the memory that a job would need, found in one process and with no GPU."""

import threading
from collections.abc import Sequence
from typing import Any

from nblaunch.client.submission import Submission, submission_of
from nblaunch.errors import LaunchError
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.options import Options


class EstimateCancelled(LaunchError):
    """The caller ended an estimate before it had a result."""


def estimate(target: Any, args: Sequence[Any] = (), **options: Any) -> Estimate:
    """The peak memory and the FLOPs of one rank of what `launch` would start.

    The program runs on fake tensors, as far as its second optimizer step. All else that it does
    until then really happens, such as reading its data. `device_memory="80GB"` plans for GPUs that
    are not here. It raises LaunchError, with the line, for code that it cannot follow.
    """
    submission = submission_of(target, args, options)
    return estimate_submission(submission, submission.spec.options)


def estimate_submission(
    submission: Submission, options: Options, cancel: threading.Event | None = None
) -> Estimate:
    """Blocks, in any thread. Setting `cancel` ends the process, and raises EstimateCancelled."""
    raise LaunchError("The estimate's process is not written yet.")
