"""The backend for a launcher that runs on this machine."""

from collections.abc import Mapping
from dataclasses import dataclass

from nblaunch.backends.base import Backend
from nblaunch.backends.driver import Driver
from nblaunch.backends.local.driver import LocalDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.planning.machine import machine_for
from nblaunch.planning.planner import make_plan
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder


@dataclass
class LocalBackend(Backend):
    exports_command = True

    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        return make_plan(spec, machine_for(spec, environ), run, environ)

    def drive(self, payload: JobPayload) -> Driver:
        return LocalDriver(payload)
