"""The one way in which nblaunch ends processes: SIGTERM once, and SIGKILL after a grace period."""

import signal
import time
from collections.abc import Callable, Iterable, Sequence

from nblaunch.system.processes import ProcessId
from nblaunch.system.waiting import wait_until


class Termination:
    """The grace period starts when this is created. It never blocks: call `step` repeatedly."""

    def __init__(self, grace: float) -> None:
        self._deadline = time.monotonic() + grace
        self._warned: set[ProcessId] = set()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def step(self, targets: Sequence[ProcessId], warn: Iterable[ProcessId] = ()) -> bool:
        """Send SIGTERM to `warn`, or once overdue SIGKILL to `targets`. False if none is left.

        No process gets SIGTERM twice, since a second would interrupt a handler that is saving.
        """
        if self.is_overdue:
            return sum(target.send(signal.SIGKILL) for target in targets) > 0
        for process in warn:
            if process not in self._warned:
                self._warned.add(process)
                process.send(signal.SIGTERM)
                process.send(signal.SIGCONT)  # a suspended process would not see it
        return bool(targets)


def terminate(find: Callable[[], Sequence[ProcessId]], grace: float = 0) -> None:
    """End the processes that `find` returns, and wait until they are gone."""
    termination, first = Termination(grace), find()
    wait_until(lambda: not termination.step(find(), warn=first))
