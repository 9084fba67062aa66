"""One `squeue` call for all of a user's jobs. Their supervisors share its answer in a file."""

import hashlib
import socket
import time
from dataclasses import dataclass

from nblaunch.backends.slurm.commands import SlurmClient, SlurmJobState
from nblaunch.launchers.slurm import CLUSTER_VARIABLES
from nblaunch.store.folder import RunFolder
from nblaunch.system import locks
from nblaunch.system.files import read_record, write_record
from nblaunch.system.log import log_failure

MIN_INTERVAL = 1.0  # seconds between two calls


@dataclass(frozen=True)
class SqueueAnswer:
    time: float = 0.0  # at which the call began
    jobs: dict[str, SlurmJobState] | None = None  # None if it failed


class SharedListing:
    """There is one for each cluster and each host, since hosts' clocks and locks may differ."""

    def __init__(self, run: RunFolder, client: SlurmClient) -> None:
        cluster = repr([client.environ.get(name) for name in CLUSTER_VARIABLES])
        name = f"squeue-{hashlib.sha256(cluster.encode()).hexdigest()[:12]}.json"
        self._file = run.path.parent.parent / "queue" / socket.gethostname() / name
        self._client = client

    def newer_than(self, moment: float) -> SqueueAnswer | None:
        """None while another process is calling, or has only just called."""
        answer = self._read()
        if answer.time > moment:
            return answer
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locks.acquire(self._file.with_suffix(".lock"), wait=False):
                return self._call() if time.time() - self._read().time >= MIN_INTERVAL else None
        except BlockingIOError:
            return None
        except OSError:  # as on a full disk, where the job's end must still be seen
            return self._call()

    def _read(self) -> SqueueAnswer:
        answer = read_record(self._file, SqueueAnswer)
        # One from the future is from before the clock was set back.
        return answer if answer and answer.time <= time.time() else SqueueAnswer()

    def _call(self) -> SqueueAnswer:
        answer = SqueueAnswer(time.time(), self._client.own_jobs())
        with log_failure("share the answer of squeue"):
            write_record(self._file, answer)
        return answer
