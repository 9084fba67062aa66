"""Decides when the next point of a sweep gets a supervisor.

One point waits in the queue for each set of devices, and takes them as soon as they are free. The
points behind it are only run folders.
"""

from collections import Counter, deque
from collections.abc import Iterable

from nblaunch.store.job import StoredJob
from nblaunch.store.records import ENDED, Status
from nblaunch.sweeps.payload import PlannedPoint

# Slurm takes its time to start a job, and so does a script to reach its launcher call.
_QUEUED_IF_SLOW = 4

Devices = tuple[object, ...]


class StartOrder:
    def __init__(self, points: Iterable[PlannedPoint], max_parallel: int) -> None:
        self._max_parallel = max_parallel
        self._waiting: dict[Devices, deque[tuple[int, PlannedPoint]]] = {}
        for number, point in enumerate(points):
            self._waiting.setdefault(_devices(point), deque()).append((number, point))

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def pop(self, queued: Iterable[PlannedPoint], alive: int) -> PlannedPoint | None:
        """The first point that may start now. `queued` are those that have, and lack devices."""
        ahead = Counter(map(_devices, queued))
        firsts = sorted((line[0] for line in self._waiting.values()), key=lambda first: first[0])
        for _, point in firsts if alive < self._max_parallel else ():
            if ahead[devices := _devices(point)] < _most_queued(point):
                self._waiting[devices].popleft()
                if not self._waiting[devices]:
                    del self._waiting[devices]
                return point
        return None

    def has_room(self, queued: Iterable[PlannedPoint], alive: int) -> bool:
        """For a new trial. The later it is suggested, the more the search knows."""
        queued = list(queued)
        return alive < self._max_parallel and all(len(queued) < _most_queued(p) for p in queued)

    def pop_all(self) -> list[PlannedPoint]:
        lines, self._waiting = self._waiting.values(), {}
        return [point for line in lines for _, point in line]


def lacks_devices(job: StoredJob, status: Status) -> bool:
    """Of a point that has a supervisor."""
    if status.state in ENDED:
        return False
    before_call = job.manifest.plan.provisional and not job.run.ranks()
    return status.state == "queued" or status.started is None or before_call


def _devices(point: PlannedPoint) -> Devices:
    options = point.options
    return point.plan.gpus, options.devices, options.hosts, options.slurm, options.sbatch


def _most_queued(point: PlannedPoint) -> int:
    return _QUEUED_IF_SLOW if point.options.slurm or point.plan.provisional else 1
