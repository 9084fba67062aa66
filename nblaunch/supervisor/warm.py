"""`python -m nblaunch.supervisor.warm LISTENER PATH` is the forkserver whose forks supervise."""

# Each supervisor would import these.
import nblaunch.backends.shell.driver
import nblaunch.supervisor.hang_timeout
import nblaunch.supervisor.observer
import nblaunch.supervisor.trouble  # noqa: F401
from nblaunch.backends.local.backend import LocalBackend
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.registry import backend_for
from nblaunch.forkserver import server
from nblaunch.forkserver.launcher import WarmLauncher
from nblaunch.supervisor.loop import Supervisor


def supervise_warm(payload: JobPayload, launcher: WarmLauncher) -> None:
    local = LocalBackend(launcher.start_job, on_queued=launcher.discard)
    Supervisor(payload, backend_for(payload.spec, local)).run()


if __name__ == "__main__":
    server.main(supervise_warm)
