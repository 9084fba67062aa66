"""What a supervisor is told. It travels by pipe or socket, never by file: it holds secrets."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from nblaunch.spec.codec import decode, encode
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder

DEFAULT_GRACE = 5.0


@dataclass(frozen=True, kw_only=True)
class Order:
    path: str  # the run folder
    spec: Spec
    plan: Plan
    environ: dict[str, str]  # the caller's
    umask: int = 0o022
    takes_cores: bool = False  # queue for CPU cores, as the jobs of a sweep do
    cold_because: str = ""  # empty while a warm start is still possible
    node: int | None = None  # set where this is one node of a job whose supervisor is elsewhere
    group: str = ""  # for a cell of a group: the run folder of the job that has the ranks

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def grace(self) -> float:
        chosen = self.spec.options.stop_grace
        return DEFAULT_GRACE if chosen is None else chosen

    def dumps(self) -> bytes:
        return json.dumps(self, default=encode).encode()

    @staticmethod
    def loads(data: bytes) -> Order:
        return decode(Order, json.loads(data))
