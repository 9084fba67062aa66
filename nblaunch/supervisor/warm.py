"""`python -m nblaunch.supervisor.warm LISTENER PATH` is the forkserver whose forks supervise."""

# Each supervisor would import these.
import nblaunch.backends.group.backend
import nblaunch.backends.shell.backend
import nblaunch.backends.shell.driver
import nblaunch.supervisor.hang_timeout
import nblaunch.supervisor.observer
import nblaunch.supervisor.trouble  # noqa: F401
from nblaunch.forkserver import server
from nblaunch.supervisor.loop import Supervisor

if __name__ == "__main__":
    server.main(lambda payload, launcher: Supervisor(payload, launcher).run())
