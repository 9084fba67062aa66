"""Starts a job's supervisor: in a fork of the warm helper if it can, else as a new process."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import replace

from nblaunch.errors import LaunchError
from nblaunch.spec.variables import SILENCE, seconds
from nblaunch.supervisor import environment
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.warm import eligibility, link

_PATIENCE = 0.25  # a helper that is still importing is waited for in the background instead


def start(order: Order, lock: int) -> None:
    """Hand over the order and the run folder's lock, which is so never free in between."""
    seconds({**order.environ, **order.plan.env}, SILENCE)  # refused here, where someone listens
    reason = eligibility.never_warm(order)
    if not reason:
        link.ensure(order.environ)
        answer = link.offer(order, lock, _PATIENCE)
        if answer.taken:
            return
        if answer.retired:
            link.ensure(order.environ)
        # A group's cell needs only a supervisor, which is no reason to wait for the helper.
        reason = answer.cold_because or ("its ranks are running already" if order.group else "")
    _spawn(replace(order, cold_because=reason), lock)


def _spawn(order: Order, lock: int) -> None:
    with order.run.supervisor_log.open("ab") as log:
        detached = subprocess.run(
            [sys.executable, "-m", "nblaunch.supervisor", str(lock)],
            input=order.dumps(),
            stdout=log,
            stderr=log,
            cwd=order.path,
            env=environment.inherited(order.environ),
            pass_fds=[lock],
            start_new_session=True,
        )
    if detached.returncode:
        raise LaunchError(f"The supervisor did not start:\n{order.run.supervisor_log.read_text()}")
