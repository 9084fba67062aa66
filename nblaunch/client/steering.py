"""`job.set`: changes to a running job."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

from nblaunch.client.job import Job
from nblaunch.errors import LaunchError, OptionError
from nblaunch.spec.options import OPTIONS


def steer(job: Job, values: Mapping[str, Any]) -> None:
    if set(values) != {"lr"}:
        raise OptionError(
            f"A running job takes only a new lr, not {', '.join(values) or 'nothing'}. "
            "For other options use job.rerun()."
        )
    lr = OPTIONS["lr"].read(values["lr"])
    if job.state != "running":
        raise LaunchError(f"Job {job.name} is {job.state}. Use job.rerun(lr={lr:g}).")
    if not any(life.last("steerable") for life in job.ranks().latest()):
        raise LaunchError(
            f"Job {job.name} cannot take a new learning rate: it has not called "
            f"nblaunch.config().scheduler(optimizer). Use job.rerun(lr={lr:g})."
        )
    if lr < (job.plan.min_lr or 0):
        raise OptionError(
            f"lr {lr:g} is below the schedule's floor. Use {job.plan.min_lr:g} or more."
        )
    job.run.ask("set", json.dumps({"serial": time.time_ns() // 1000, "values": {"lr": lr}}))
