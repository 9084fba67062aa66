"""Run folders: where they are, the path of each file in one, and the records that they hold."""

import json
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast, get_args

from nblaunch.compat import overlay
from nblaunch.errors import LaunchError
from nblaunch.spec.codec import decode
from nblaunch.spec.plan import Plan
from nblaunch.store.records import FORMAT, Manifest, NodeReport, Progress, Status, Summary
from nblaunch.system.cwd import absolute
from nblaunch.system.files import Below, read_record

_SUBFOLDERS = ("events", "launches", "logs", "metrics", "nodes", "requests", "results", "stacks")

HookFile = Literal["steps", "framework", "wandb", "mlflow"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    manifest_file = Below("job.json")
    status_file = Below("status.json")
    summary_file = Below("summary.json")
    supervisor_log = Below("supervisor.log")
    slurm_log = Below("slurm.log")  # what Slurm itself prints, in the latest allocation
    lock_file = Below("lock")  # the supervisor holds a lock on it for as long as it lives
    reserve = Below("reserve")  # deleted to make room for the last status on a full disk
    code = Below("code")  # the shipped cell or function
    provenance_file = Below("provenance.json")
    sources = Below("sources.jsonl")  # the user's files as they were at the launch
    git_diff = Below("git.diff")
    estimate_file = Below("estimate.json")  # if the memory was estimated for these settings
    batch_search_file = Below("batch-search.json")  # how `--batch-size auto` found its answer
    configs = Below("configs")  # changed copies of the user's config files
    log_order = Below("logs/order.jsonl")  # lines of {"stream", "size"}: how the logs interleave
    # Lines of {"launch", "step", "time"}: when the supervisor read a step in printed text.
    print_times = Below("metrics/print-times.jsonl")

    def create(self, only_requests: bool = False) -> None:
        """With `only_requests`, it lacks the folders that only a running job needs."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700)
        (self.path / "requests").mkdir()
        if not only_requests:
            self.add_subfolders()

    def add_subfolders(self) -> None:
        for name in _SUBFOLDERS:
            (self.path / name).mkdir(exist_ok=True)

    def active_folders(self) -> list[Path]:
        """Those in which ranks and requests make changes that a running job has to follow."""
        return [self.path / name for name in ("events", "logs", "metrics", "requests")]

    def log(self, stream: str) -> Path:
        """Raw output. A stream is `rank-N`, or `launcher-N` or `script-N` for node N."""
        return self.path / "logs" / f"{stream}.log"

    def metrics(self, rank: int) -> Path:
        """Lines of {"step", "time", "values"}, one for each call of `log()`."""
        return self.path / "metrics" / f"rank-{rank}.jsonl"

    def hook_metrics(self, kind: HookFile, launch: int, attempt: int, rank: int = 0) -> Path:
        """From a rank's hooks: a `Step` on each line, or a library's logs as in `metrics`."""
        suffix = f"-{rank}" if rank else ""
        return self.path / "metrics" / f"{kind}-{launch}-{attempt}{suffix}.jsonl"

    def output_index(self, rank: int) -> Path:
        """An `OutputEntry` on each line, for each thing that the rank has displayed."""
        return self.path / "outputs" / f"rank-{rank}.jsonl"

    def output_data(self, rank: int) -> Path:
        """A MIME bundle on each line."""
        return self.path / "outputs" / f"rank-{rank}.data"

    def events(self, rank: int) -> Path:
        return self.path / "events" / f"rank-{rank}.jsonl"

    def result(self, rank: int) -> Path:
        return self.path / "results" / f"rank-{rank}"

    def stack(self, rank: int) -> Path:
        return self.path / "stacks" / f"rank-{rank}.txt"

    def timing(self, rank: int) -> Path:
        return self.path / "timing" / f"rank-{rank}.json"

    def trace(self, serial: int, rank: int) -> Path:
        """What torch's profiler has recorded for one request."""
        return self.path / "profiles" / str(serial) / f"rank-{rank}.json"

    def copy_of(self, rank: int, path: str) -> Path:
        """Where an event file that a rank writes on another host is copied to."""
        return self.path / "copies" / f"rank-{rank}" / path.lstrip("/")

    def node_file(self, node: int) -> Path:
        return self.path / "nodes" / f"node-{node}.json"

    def node_progress_file(self, node: int) -> Path:
        return self.path / "nodes" / f"status-{node}.json"

    def launch_file(self, launch: int, node: int = 0) -> Path:
        """The masked plan of a shell script's launcher call."""
        return self.path / "launches" / f"plan-{node}-{launch}.json"

    def fingerprints_file(self, node: int = 0) -> Path:
        """Lines of {"fingerprints"}: of the secrets that a shell script has shown as it ran."""
        return self.path / "launches" / f"fingerprints-{node}.jsonl"

    def added_sources(self, node: int) -> Path:
        """What a node's ranks have added to the record of the user's files."""
        return self.path / "launches" / f"sources-{node}.jsonl"

    def added_sources_files(self) -> list[Path]:
        return list(map(self.added_sources, self._numbered("launches", r"sources-(\d+)\.jsonl")))

    def source_variables(self, root: str, node: int) -> dict[str, str]:
        """By these, a Python that works in the folder `root` reads the recorded files."""
        paths = {overlay.RECORD: self.sources, overlay.ADDITIONS: self.added_sources(node)}
        return {name: str(path) for name, path in paths.items()} | {overlay.ROOT: root}

    def shims(self, node: int) -> Path:
        """The folder that comes first on a shell script's PATH."""
        return self.path / f"shims-{node}"

    def runtime_link(self, node: int) -> Path:
        """Points to a bash script's temporary folder. A release's lost job may have one too."""
        return self.path / f"stage-{node}"

    def ranks(self) -> list[int]:
        """The ranks that have started."""
        return self._numbered("events", r"rank-(\d+)\.jsonl")

    def logging_ranks(self) -> list[int]:
        """The ranks that have called `log()`."""
        return self._numbered("metrics", r"rank-(\d+)\.jsonl")

    def displaying_ranks(self) -> list[int]:
        """The ranks that have displayed something."""
        return self._numbered("outputs", r"rank-(\d+)\.jsonl")

    def timed_ranks(self) -> list[int]:
        """The ranks whose hooks have seen an optimizer step."""
        return self._numbered("timing", r"rank-(\d+)\.json")

    def hook_files(self) -> list[tuple[HookFile, int, int, int]]:
        """The arguments of `hook_metrics` for each such file that exists."""
        kinds = "|".join(get_args(HookFile))
        found = self._matches("metrics", rf"({kinds})-(\d+)-(\d+)(?:-(\d+))?\.jsonl")
        return sorted((cast(HookFile, m[1]), int(m[2]), int(m[3]), int(m[4] or 0)) for m in found)

    def streams(self) -> list[str]:
        kinds = ("script", "launcher", "rank")
        found = self._matches("logs", rf"({'|'.join(kinds)})-(\d+)\.log")
        found.sort(key=lambda match: (kinds.index(match[1]), int(match[2])))
        return [f"{match[1]}-{int(match[2])}" for match in found]

    def manifest(self) -> Manifest:
        try:
            data = json.loads(self.manifest_file.read_bytes())
            if data["format"] <= FORMAT:
                return _migrated(decode(Manifest, data))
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
        """The status as last written, even by a supervisor that has since died."""
        return read_record(self.status_file, Status)

    def summary(self) -> Summary | None:
        return read_record(self.summary_file, Summary)

    def nodes(self) -> dict[int, NodeReport]:
        numbers = self._numbered("nodes", r"node-(\d+)\.json")
        return {
            n: report for n in numbers if (report := read_record(self.node_file(n), NodeReport))
        }

    def node_progress(self) -> list[Progress]:
        files = map(self.node_progress_file, self._numbered("nodes", r"status-(\d+)\.json"))
        return [progress for file in files if (progress := read_record(file, Progress))]

    def launched_plan(self) -> Plan | None:
        """For a shell script, the plan of its latest launcher call."""
        calls = self.launcher_calls()
        return self.plan_of_call(calls[-1]) if calls else None

    def launcher_calls(self) -> list[int]:
        return self._numbered("launches", r"plan-0-(\d+)\.json")

    def plan_of_call(self, launch: int) -> Plan | None:
        return read_record(self.launch_file(launch), Plan)

    def _numbered(self, subfolder: str, pattern: str) -> list[int]:
        return sorted(int(match[1]) for match in self._matches(subfolder, pattern))

    def _matches(self, subfolder: str, pattern: str) -> list[re.Match[str]]:
        try:
            names = os.listdir(self.path / subfolder)
        except OSError:
            return []
        return list(filter(None, map(re.compile(pattern).fullmatch, names)))


def home() -> Path:
    if chosen := os.environ.get("NBLAUNCH_HOME"):
        return absolute(Path(chosen))
    import platformdirs

    return platformdirs.user_state_path("nblaunch")


def new_run() -> RunFolder:
    """A run folder for a new job, not yet created. Its name is the job's id."""
    return RunFolder(home() / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")


def all_runs() -> list[RunFolder]:
    runs = home() / "runs"
    return [RunFolder(path) for path in sorted(runs.iterdir())] if runs.is_dir() else []


def _migrated(manifest: Manifest) -> Manifest:
    """Earlier releases saved the job of a group as a cell with the entry "group"."""
    spec = manifest.spec
    if (spec.target.form, spec.target.entry) != ("cell", "group"):
        return manifest
    return replace(manifest, spec=replace(spec, target=replace(spec.target, form="group")))
