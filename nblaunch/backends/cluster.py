"""What the ssh and Slurm backends share: on the supervisor's machine, and on each node."""

import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import cast

from nblaunch.backends import environment
from nblaunch.backends.base import Backend
from nblaunch.backends.driver import TICK, Driver, ExitStatus
from nblaunch.backends.local.backend import LocalBackend
from nblaunch.backends.local.node import NodeDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.shell.backend import ShellBackend
from nblaunch.errors import LaunchError
from nblaunch.planning.cluster import NodeAssignment, for_node, forecast
from nblaunch.planning.machine import machine_for
from nblaunch.spec.masking import known_secrets, masked_plan
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder
from nblaunch.store.records import Progress
from nblaunch.store.requests import STOP_EVERY
from nblaunch.system.files import write_record
from nblaunch.system.log import log_failure
from nblaunch.system.polling import Poller
from nblaunch.system.wakeup import WakeUpTimer

LATE_FAILURES = 1.0  # seconds for the other nodes to report a failure that may have come first
_READ_NODES_EVERY = 1.0


class ClusterBackend(Backend):
    @property
    def cold_because(self) -> str:
        return "the ranks run on other machines"

    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        return forecast(spec, machine_for(spec, environ), run, environ)


class ThreadedDriver(Driver):
    """Runs a blocking driver in a thread, so that the supervisor's loop can poll it."""

    def __init__(self, payload: JobPayload) -> None:
        self.payload, self.run = payload, payload.run
        self.stopping = threading.Event()
        self._nodes: list[Progress] = []
        self._next_read = 0.0
        self._thread = ThreadPoolExecutor(1).submit(self.run_job)

    @abstractmethod
    def run_job(self) -> ExitStatus:
        """Start the job, follow it, and return once no process of it is left."""

    def nodes_exit_status(self) -> ExitStatus:
        reports = self.run.nodes().values()
        code = next((report.exit_code for report in reports if report.exit_code), 0)
        return ExitStatus(code, next(filter(None, (report.failure for report in reports)), None))

    def poll(self) -> ExitStatus | None:
        done = self._thread.done()
        if self._progress.started and (done or time.monotonic() >= self._next_read):
            self._next_read = time.monotonic() + _READ_NODES_EVERY
            self._nodes = self.run.node_progress()
        return self._thread.result() if done else None

    def stop(self) -> None:
        self.stopping.set()

    def progress(self) -> Progress:
        """With the nodes' own: a bash script queues for GPUs only at its launcher call."""
        own = self._progress
        own = replace(own, notes=sum((node.notes for node in self._nodes), own.notes))
        for state in ("queued", "running") if own.state != "queued" else ():
            if node := next((node for node in self._nodes if node.state == state), None):
                return replace(own, state=node.state, detail=node.detail)
        return own


def node_payload(
    payload: JobPayload, assignment: NodeAssignment, environ: Mapping[str, str]
) -> JobPayload:
    """On a node: its own payload, with a plan that is made from its own facts."""
    spec, run, node = for_node(payload.spec, assignment), payload.run, assignment.node
    if spec.options.resume and not spec.options.output_dir:
        spec = spec.updated(output_dir=payload.plan.output_dir)
    environ = {**environ, **environment.source_variables(replace(payload, node=node))}
    plan = _on_this_node(spec).plan(spec, run, environ)
    mask = Masker(known_secrets(spec, environ))
    if plan.errors and not spec.options.no_check:
        raise LaunchError(mask("\n".join(problem.message for problem in plan.errors)))
    if not plan.provisional:
        write_record(run.launch_file(0, node), masked_plan(plan, mask))
    return replace(
        payload, spec=spec, plan=plan, environ=dict(environ), node=node, takes_cores=False
    )


def run_node(payload: JobPayload, must_stop: Callable[[], bool]) -> ExitStatus:
    """On a node: drive its part of the job until the last process is gone."""
    signals: list[int] = []
    poller = Poller(STOP_EVERY)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))

    def stop_if_due(driver: NodeDriver) -> None:
        if signals or (poller.is_due() and must_stop()):
            driver.stop()

    return drive_node(payload, stop_if_due)


def drive_node(payload: JobPayload, on_poll: Callable[[NodeDriver], None]) -> ExitStatus:
    """As `run_node`, for a caller that handles signals and stops the driver itself."""
    driver = cast(NodeDriver, _on_this_node(payload.spec).drive(payload))
    written = None
    wake_up = WakeUpTimer()
    while True:
        status = driver.poll()
        if (progress := driver.progress()) != written:
            with log_failure("write the node's progress"):
                write_record(payload.run.node_progress_file(payload.node), progress)
                written = progress
        if status:
            return status
        time.sleep(TICK)
        wake_up.renew()
        on_poll(driver)


def _on_this_node(spec: Spec) -> Backend:
    return ShellBackend(None) if spec.target.form in ("shell", "program") else LocalBackend()
