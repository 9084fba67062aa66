"""The backend and the driver for a launcher that runs on this machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.base import Backend, Driver
from nblaunch.backends.local.launcher import start_cold
from nblaunch.backends.local.node import NodeDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.queue import DeviceLease
from nblaunch.planning.machine import machine_for
from nblaunch.planning.planner import make_plan
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder

# Given the environment and the log, it returns the pid, and why the start was cold if it was.
StartLauncher = Callable[[JobPayload, Mapping[str, str], Path], tuple[int, str]]


@dataclass
class LocalBackend(Backend):
    start_launcher: StartLauncher = start_cold
    on_queued: Callable[[], None] = lambda: None
    exports_command = True

    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        return make_plan(spec, machine_for(spec, environ), run, environ)

    def drive(self, payload: JobPayload) -> Driver:
        return LocalDriver(payload, self)


class LocalDriver(NodeDriver):
    """Waits for the job's devices, and then starts its launcher."""

    def __init__(self, payload: JobPayload, backend: LocalBackend) -> None:
        super().__init__(payload)
        self._backend = backend
        self._lease = DeviceLease(payload, payload.plan)

    def start(self) -> int | None:
        if reason := self._lease.try_acquire():
            self.report(state="queued", detail=reason)
            self._backend.on_queued()
            return None
        env = environment.for_job(self.payload)
        env = environment.for_launcher(env | self._lease.variables(env), self.payload.plan)
        log = self.run.log(f"launcher-{self.payload.node}")
        pid, cold_because = self._backend.start_launcher(self.payload, env, log)
        self.report_start(cold_because)
        self.report(notes=self._lease.notes)
        return pid

    def gpus(self) -> Sequence[str]:
        return self._lease.uuids

    def clean_up(self) -> None:
        self._lease.release()
