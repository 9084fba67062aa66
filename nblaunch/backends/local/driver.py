"""The driver for a launcher that runs on this machine."""

from collections.abc import Sequence

from nblaunch.backends import environment
from nblaunch.backends.local.launcher import LauncherStarter
from nblaunch.backends.local.node import NodeDriver
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.queue import DeviceLease


class LocalDriver(NodeDriver):
    """Waits for the job's devices, and then starts its launcher."""

    def __init__(self, payload: JobPayload, launcher: LauncherStarter | None = None) -> None:
        super().__init__(payload)
        self._launcher = launcher or LauncherStarter()
        self._lease = DeviceLease(payload, payload.plan)

    def start(self) -> int | None:
        if reason := self._lease.try_acquire():
            self.report(state="queued", detail=reason)
            self._launcher.on_queued()
            return None
        env = environment.for_job(self.payload)
        env = environment.for_launcher(env | self._lease.variables(env), self.payload.plan)
        log = self.run.log(f"launcher-{self.payload.node}")
        pid, cold_because = self._launcher.start_job(self.payload, env, log)
        self.report_start(cold_because)
        self.report(notes=self._lease.notes)
        return pid

    def gpus(self) -> Sequence[str]:
        return self._lease.uuids

    def clean_up(self) -> None:
        self._lease.release()
