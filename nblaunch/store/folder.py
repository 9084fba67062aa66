"""One job's run folder: the place of each file in it, and its whole records."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from nblaunch.errors import LaunchError
from nblaunch.spec.codec import decode
from nblaunch.spec.plan import Plan
from nblaunch.store.files import read_record, write_text
from nblaunch.store.records import FORMAT, Manifest, NodeReport, Status, Summary

_PARTS = ("events", "launches", "logs", "metrics", "nodes", "requests", "results", "stacks")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def create(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700)
        for part in _PARTS:
            (self.path / part).mkdir()

    @property
    def manifest_file(self) -> Path:
        return self.path / "job.json"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def lock_file(self) -> Path:
        """The supervisor holds a lock on it for as long as it lives."""
        return self.path / "lock"

    @property
    def reserve(self) -> Path:
        """Ballast, deleted to make room for the last status on a full disk."""
        return self.path / "reserve"

    @property
    def supervisor_log(self) -> Path:
        return self.path / "supervisor.log"

    @property
    def code(self) -> Path:
        """The shipped cell or function."""
        return self.path / "code"

    @property
    def configs(self) -> Path:
        """Changed copies of the user's config files."""
        return self.path / "configs"

    @property
    def log_order(self) -> Path:
        """Lines of {"stream", "size"}: how the logs grew, and so how they interleave."""
        return self.path / "logs" / "order.jsonl"

    def log(self, stream: str) -> Path:
        """Raw output. A stream is `rank-N`, or `launcher-N` or `script-N` for node N."""
        return self.path / "logs" / f"{stream}.log"

    def metrics(self, rank: int) -> Path:
        """Lines of {"step", "time", "values"}, one for each call of `log()`."""
        return self.path / "metrics" / f"rank-{rank}.jsonl"

    def events(self, rank: int) -> Path:
        return self.path / "events" / f"rank-{rank}.jsonl"

    def result(self, rank: int) -> Path:
        return self.path / "results" / f"rank-{rank}"

    def stack(self, rank: int) -> Path:
        return self.path / "stacks" / f"rank-{rank}.txt"

    def copy_of(self, rank: int, path: str) -> Path:
        """Where an event file that a rank writes on another host is brought to."""
        return self.path / "copies" / f"rank-{rank}" / path.lstrip("/")

    def node_file(self, node: int) -> Path:
        return self.path / "nodes" / f"node-{node}.json"

    def node_status_file(self, node: int) -> Path:
        """What a node of a job on other machines would say as the job's status."""
        return self.path / "nodes" / f"status-{node}.json"

    def launch_file(self, launch: int, node: int = 0) -> Path:
        """The masked plan of a shell script's launcher call."""
        return self.path / "launches" / f"plan-{node}-{launch}.json"

    def fingerprints_file(self, node: int = 0) -> Path:
        """Lines of {"fingerprints"}: of the secrets that a shell script has come up with."""
        return self.path / "launches" / f"fingerprints-{node}.jsonl"

    def shims(self, node: int) -> Path:
        """The folder that leads a shell script's PATH."""
        return self.path / f"shims-{node}"

    def stage_link(self, node: int) -> Path:
        """Points to the temporary folder with the socket of a shell script's supervisor."""
        return self.path / f"stage-{node}"

    def request_file(self, name: str) -> Path:
        """Something asked of the job, by anyone: `stop`, `stacks` or `set`."""
        return self.path / "requests" / name

    def ask(self, name: str, text: str = "") -> None:
        if text:
            write_text(self.request_file(name), text)
        else:
            self.request_file(name).touch()  # needs no free block, so Stop works on a full disk

    def asked(self, name: str) -> str | None:
        try:
            return self.request_file(name).read_text(encoding="utf-8")
        except OSError:
            return None

    def ranks(self) -> list[int]:
        """The ranks that have started."""
        return self._numbered("events", r"rank-(\d+)\.jsonl")

    def logging_ranks(self) -> list[int]:
        """The ranks that have called `log()`."""
        return self._numbered("metrics", r"rank-(\d+)\.jsonl")

    def streams(self) -> list[str]:
        return [
            f"{kind}-{number}"
            for kind in ("script", "launcher", "rank")
            for number in self._numbered("logs", rf"{kind}-(\d+)\.log")
        ]

    def manifest(self) -> Manifest:
        try:
            data = json.loads(self.manifest_file.read_bytes())
            if data["format"] <= FORMAT:
                return decode(Manifest, data)
        except FileNotFoundError:
            raise LaunchError(
                f"There is no job in {self.path}: it may have been deleted."
            ) from None
        except (OSError, ValueError, TypeError, KeyError):
            message = f"{self.manifest_file} is damaged. The job's logs are still in that folder."
            raise LaunchError(message) from None
        raise LaunchError(
            f"{self.path} has format {data['format']}, and this nblaunch reads up to format "
            f"{FORMAT}. Upgrade nblaunch to open it."
        )

    def status(self) -> Status | None:
        """The status as last written, which a supervisor that died has left unfinished."""
        return read_record(self.status_file, Status)

    def summary(self) -> Summary | None:
        return read_record(self.summary_file, Summary)

    def nodes(self) -> dict[int, NodeReport]:
        numbers = self._numbered("nodes", r"node-(\d+)\.json")
        return {
            n: report for n in numbers if (report := read_record(self.node_file(n), NodeReport))
        }

    def node_statuses(self) -> list[Status]:
        files = map(self.node_status_file, self._numbered("nodes", r"status-(\d+)\.json"))
        return [status for file in files if (status := read_record(file, Status))]

    def launched_plan(self) -> Plan | None:
        """For a shell script, the plan of its latest launcher call."""
        calls = self._numbered("launches", r"plan-0-(\d+)\.json")
        return read_record(self.launch_file(calls[-1]), Plan) if calls else None

    def _numbered(self, part: str, pattern: str) -> list[int]:
        try:
            names = os.listdir(self.path / part)
        except OSError:
            return []
        return sorted(int(match[1]) for match in map(re.compile(pattern).fullmatch, names) if match)
