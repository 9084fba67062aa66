"""In the process of a launcher call: has a forkserver start its launcher."""

import contextlib
import signal
from pathlib import Path

from nblaunch.backends import environment
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.shell import protocol
from nblaunch.backends.warm import offers
from nblaunch.backends.warm.offers import IMPORT_TIMEOUT, NOT_READY, NewProcess, Offer
from nblaunch.errors import LaunchError
from nblaunch.system.channel import Channel
from nblaunch.system.inheritance import Inheritance
from nblaunch.system.processes import ProcessId


class MustStartCold(Exception):
    """Its message is the reason. Nothing of the job has been started."""


class ForkedLauncher:
    """As much of `Popen` as a launcher call uses. The launcher's parent sends its exit code."""

    def __init__(self, parent: Channel) -> None:
        self._parent, self.id = parent, parent.receive(ProcessId)

    def poll(self) -> int | None:
        if not self._parent.is_readable():
            return None
        with contextlib.suppress(ConnectionError):
            return self._parent.receive(int)
        return None if self.id.is_alive() else -signal.SIGKILL  # as its parent was

    def send_signal(self, number: int) -> None:
        self.id.send(number)


def start(
    supervisor: Channel,
    payload: JobPayload,
    python: str,
    command: list[str],
    env: dict[str, str],
    stdout: int,
    stderr: int,
) -> ForkedLauncher:
    """`payload` has the call's own plan and environment."""
    if reason := payload.cold_because or offers.why_never_warm(payload, python):
        raise MustStartCold(reason)
    try:
        parent = _find_fork(supervisor, payload)
        parent.send(NewProcess(command, env, Inheritance.current()))
        parent.send_descriptors([0, stdout, stderr])
    except (LaunchError, OSError) as error:
        raise MustStartCold(error) from None
    launcher = ForkedLauncher(parent)
    supervisor.call(protocol.ReportStart("", launcher.id))
    return launcher


def _find_fork(supervisor: Channel, payload: JobPayload) -> Channel:
    """Waiting for a new forkserver is quicker than importing in the launcher and in each rank."""
    offer = Offer(payload=payload, wanted="launcher")
    sockets = map(Path, supervisor.call(protocol.GetForkservers()))
    answer, fork = offers.offer_to(sockets, offer, IMPORT_TIMEOUT, supervisor.is_readable)
    if answer.needs_another:
        env = environment.for_forkserver(payload.environ, payload.plan)
        new = Path(supervisor.call(protocol.StartForkserver(env)))
        answer, fork = offers.offer_to([new], offer, IMPORT_TIMEOUT, supervisor.is_readable)
    if not (fork and answer.taken_by):
        raise MustStartCold(answer.cold_because or NOT_READY)
    supervisor.call(protocol.ReportSubreaper(answer.taken_by))
    return fork
