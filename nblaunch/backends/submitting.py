"""The steps of a submission that all backends share: the run folder, and then the supervisor."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.recording import Origin, recording
from nblaunch.compat import overlay
from nblaunch.errors import LaunchError, OptionError
from nblaunch.shipping.contents import GroupHistory
from nblaunch.spec import variables
from nblaunch.spec.masking import known_secrets, masked_plan, masked_spec, secrets_of
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, fingerprint
from nblaunch.spec.spec import Spec
from nblaunch.store.folder import RunFolder, all_runs, home
from nblaunch.store.job import StoredJob
from nblaunch.store.records import Manifest
from nblaunch.system import locks
from nblaunch.system.blobs import BlobStore
from nblaunch.system.disk_errors import explain
from nblaunch.system.files import write_record
from nblaunch.system.inheritance import current_umask

_RESERVE_BYTES = 1 << 16


class Ship(Protocol):
    def __call__(
        self, folder: Path, /, *, history: GroupHistory = ..., with_buffers: bool = ...
    ) -> None:
        """Write the notebook's code into a new folder. It cannot run without its buffers."""


@dataclass(frozen=True, kw_only=True)
class JobDefinition:
    """All that a backend needs to submit one job."""

    spec: Spec
    lineage: str  # the same for each run of one cell or command
    start_supervisor: Callable[[JobPayload, int], None]  # it is given the run folder's lock
    ship: Ship | None = None
    takes_cores: bool = False
    for_panel: bool = False  # a launch may follow the preview
    origin: Origin | None = None
    sweep: str = ""  # the id of the sweep that it is a point of

    @property
    def environ(self) -> dict[str, str]:
        """To plan in. It names the recorded files to run, if they are an earlier job's."""
        in_a_job = overlay.VARIABLES if variables.RUN in os.environ else ()
        own = {name: value for name, value in os.environ.items() if name not in in_a_job}
        return {**own, **self.origin.variables} if self.origin else own

    def spec_to_plan(self, earlier: Sequence[StoredJob] | None = None) -> Spec:
        """With `--resume` and no `--output-dir`, it has the output folder of an earlier job.

        That is the newest job with this name, or else of this lineage, that wrote anything.
        `earlier` are all jobs, for a caller that has opened them.
        """
        options = self.spec.options
        if not options.resume or options.output_dir:
            return self.spec
        jobs = StoredJob.open_all(all_runs()) if earlier is None else earlier
        here = (job for job in jobs if job.spec.folder == self.spec.folder)
        name, lineage = options.name, self.lineage
        for job in sorted(here, key=lambda job: job.manifest.created, reverse=True):
            same = job.name == name if name else job.manifest.lineage == lineage
            if same and job.output_dir and os.path.isdir(job.output_dir):
                return self.spec.updated(output_dir=job.output_dir)
        return self.spec

    def checked(self, plan: Plan) -> Plan:
        if plan.errors and not self.spec.options.no_check:
            raise OptionError("\n".join(problem.message for problem in plan.errors))
        return plan


@contextlib.contextmanager
def creating(run: RunFolder) -> Iterator[None]:
    """Create the run folder, and delete it again if the block fails."""
    try:
        run.create()
        yield
    except BaseException as error:
        shutil.rmtree(run.path, ignore_errors=True)  # a supervisor that has started then stops
        with contextlib.suppress(OSError):
            BlobStore.in_home(home()).free_unused()  # they may be what has filled the disk
        if isinstance(error, OSError):
            raise LaunchError(f"Cannot use the run folder {run.path}: {explain(error)}") from None
        raise


def start_job(
    job: JobDefinition,
    plan: Plan,
    run: RunFolder,
    *,
    cold_because: str = "",
    default_name: str = "",
    group_folder: str = "",
) -> None:
    """Fill a new run folder, and pass its lock to a supervisor, so that it is never free."""
    with locks.acquire(run.lock_file) as lock:
        lock.write(socket.gethostname().encode())  # only there does a free lock prove an end
        reserve_room(run)
        environ = job.environ
        with recording(job.spec, plan, run, environ, job.origin) as secrets:
            if job.ship:
                job.ship(run.code)
        write_manifest(job, plan, run, default_name, secrets.values())
        payload = JobPayload(
            path=str(run.path),
            spec=job.spec,
            plan=plan,
            environ=environ | secrets,
            exact=overlay.RECORD in environ,
            umask=current_umask(),
            takes_cores=job.takes_cores,
            cold_because="--cold was given" if job.spec.options.cold else cold_because,
            group_folder=group_folder,
        )
        job.start_supervisor(payload, lock.fileno())


def write_manifest(
    job: JobDefinition,
    plan: Plan,
    run: RunFolder,
    default_name: str = "",
    in_files: Iterable[str] = (),
) -> None:
    """`in_files` are the secrets of the job's recorded files."""
    secrets = known_secrets(job.spec, os.environ).union(in_files)
    in_code = job.spec.target.code.fingerprints if job.spec.target.code else ()
    program = Path(plan.entry or job.spec.target.entry).name.removesuffix(".py").removesuffix(".sh")
    manifest = Manifest(
        id=run.path.name,
        name=Masker(secrets)(job.spec.options.name or default_name or program),
        created=time.time(),
        host=socket.gethostname(),
        spec=masked_spec(job.spec, Masker(secrets)),
        plan=masked_plan(plan, Masker(secrets)),
        masked=tuple(secrets_of(job.spec)),
        fingerprints=tuple(sorted({*map(fingerprint, secrets), *in_code})),
        lineage=job.lineage,
        sweep=job.sweep,
    )
    write_record(run.manifest_file, manifest)


def reserve_room(run: RunFolder) -> None:
    run.reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # zeros might take no room


def code_of(run: RunFolder) -> Ship | None:
    """Ships the code in this folder again, by hard links where it can: the data may be large."""

    def ship(folder: Path, with_buffers: bool = True, **_: object) -> None:
        left_out = None if with_buffers else shutil.ignore_patterns("*.bin")
        shutil.copytree(run.code, folder, copy_function=link_or_copy, ignore=left_out)

    return ship if run.code.exists() else None


def link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)
