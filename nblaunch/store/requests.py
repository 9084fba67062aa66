"""What any process can ask of a running job: one file each, in its requests/ folder."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

from nblaunch.spec.codec import from_json, to_json
from nblaunch.store.folder import RunFolder
from nblaunch.system.files import write_text

T = TypeVar("T")


@dataclass(frozen=True)
class RequestFile(Generic[T]):
    """One kind of request. Its value is saved as JSON, or as plain text if it is a string."""

    name: str
    kind: type[T]

    def path(self, run: RunFolder) -> Path:
        return run.path / "requests" / self.name

    def write(self, run: RunFolder, value: T) -> None:
        if value == "":
            self.path(run).touch()  # needs no free block, so Stop works on a full disk
        else:
            write_text(self.path(run), value if isinstance(value, str) else to_json(value))

    def read(self, run: RunFolder) -> T | None:
        """None if there is no such request, or it is malformed."""
        try:
            text = self.path(run).read_text(encoding="utf-8")
            return cast(T, text) if self.kind is str else from_json(self.kind, text)
        except (OSError, ValueError, TypeError):
            return None

    def is_made(self, run: RunFolder) -> bool:
        return self.read(run) is not None


@dataclass(frozen=True)
class NewValues:
    """What `job.set` asks for. A later request has a higher serial number."""

    serial: int
    values: dict[str, float]


@dataclass(frozen=True)
class ProfileRequest:
    """What `job.profile` asks of the ranks of one attempt."""

    serial: int
    steps: int
    launch: int
    attempt: int


@dataclass(frozen=True)
class EndRequest:
    """The job is about to be ended. Its ranks should save, and then wait to be stopped."""

    serial: int


@dataclass(frozen=True)
class KillRequest:
    """Each node should kill its ranks of this attempt, so that its launcher starts them again."""

    launch: int
    attempt: int


STEP_MARK = "nblaunch: end of a step"  # in a trace, before and after each step that was asked for

STOP_EVERY = 1.0  # seconds between looks for one from another host, of which there is no signal
STOP = RequestFile("stop", str)  # the reason, which may be empty
SET = RequestFile("set", NewValues)
PROFILE = RequestFile("profile", ProfileRequest)
END = RequestFile("end", EndRequest)
KILL = RequestFile("kill", KillRequest)
STACKS = RequestFile("stacks", str)  # a token that sorts by time


def request_stacks(run: RunFolder) -> str:
    """Ask every node for its ranks' stacks. The answer to a later request serves this one too."""
    token = f"{time.time_ns():020d}"
    STACKS.write(run, token)
    return token


def received_stacks(run: RunFolder, token: str) -> dict[int, str] | None:
    """Each rank's stack, once every node that still runs has answered."""
    nodes = [node for node in run.nodes().values() if node.exit_code is None]
    if not nodes or any(node.stacks_request < token for node in nodes):
        return None
    return dict(sorted(item for node in nodes for item in node.stacks.items()))
