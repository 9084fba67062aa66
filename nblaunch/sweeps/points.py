"""Plans a point, writes the run folder in which it waits, and later gives it a supervisor."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nblaunch.backends.payload import JobPayload
from nblaunch.backends.recording import recording
from nblaunch.backends.registry import backend_for
from nblaunch.backends.submitting import (
    JobDefinition,
    Ship,
    code_of,
    link_or_copy,
    reserve_room,
    write_manifest,
)
from nblaunch.compat import overlay
from nblaunch.errors import Failure, LaunchError
from nblaunch.spec.masking import known_secrets, masked_value
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import error
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec, working_folder
from nblaunch.store.folder import RunFolder
from nblaunch.store.job import StoredJob
from nblaunch.store.liveness import is_waiting
from nblaunch.store.records import ENDED
from nblaunch.store.requests import STOP
from nblaunch.store.stopping import end_waiting
from nblaunch.store.sweep import SweepFolder, SweepPoint
from nblaunch.supervisor.start import start_supervisor
from nblaunch.supervisor.state import StateMachine
from nblaunch.sweeps.grid import Values, plain_value
from nblaunch.sweeps.payload import PlannedPoint, SweepPayload, Template
from nblaunch.system import locks
from nblaunch.system.files import append_line, bytes_of


def definition_of(spec: Spec, options: Options, sweep_id: str = "") -> JobDefinition:
    """It has no lineage, since a sweep's jobs are meant to live side by side."""
    spec = replace(spec, options=options)
    return JobDefinition(spec=spec, lineage="", start_supervisor=start_supervisor, sweep=sweep_id)


def plan_point(
    spec: Spec,
    options: Options,
    run: RunFolder,
    environ: Mapping[str, str],
    earlier: Sequence[StoredJob] | None = None,
) -> PlannedPoint:
    """`earlier` is as for `JobDefinition.spec_to_plan`."""
    planned = definition_of(spec, options).spec_to_plan(earlier)
    plan = backend_for(planned).plan(planned, run, environ)
    # A script's launcher calls are planned later, from its options.
    options = planned.options if plan.provisional else options
    return PlannedPoint(id=run.path.name, options=options, plan=plan)


def plan_trial(sweep: SweepPayload, options: Options, run: RunFolder) -> PlannedPoint:
    """With the files of the call. If no plan can be made, it gets one that is only that error."""
    template, root = sweep.templates[0], working_folder(replace(sweep.spec, options=options))
    environ = sweep.environ | template.secrets | template.run.source_variables(root, node=0)
    try:
        return plan_point(sweep.spec, options, run, environ)
    except LaunchError as cause:
        plan = Plan(engine="", command=[], entry=None, cwd=root, problems=(error(str(cause)),))
        return PlannedPoint(id=run.path.name, options=replace(options, no_check=False), plan=plan)


def record_key(point: PlannedPoint) -> tuple[object, ...]:
    """Points with the same one can share a record."""
    return point.plan.cwd, point.options.python, bool(point.options.hosts)


def write_template(
    run: RunFolder,
    spec: Spec,
    points: Sequence[PlannedPoint],
    ship: Ship | None,
    environ: Mapping[str, str],
) -> Template:
    """Its record has the files of all these points. Numbers name no files."""
    by_words = {
        _words(point): (replace(spec, options=point.options), point.plan) for point in points
    }
    (first, plan), *others = by_words.values()
    run.path.mkdir(parents=True)
    with recording(first, plan, run, environ, None, others) as secrets:
        if ship:
            ship(run.code)
    return Template(str(run.path), secrets)


def write_waiting(folder: SweepFolder, spec: Spec, point: PlannedPoint, template: Template) -> None:
    """Its lock is a link to the sweep's, so it is alive for as long as the sweep's process is."""
    run, source = folder.run_of(point.id), template.run
    run.create(only_requests=True)
    sweeps_lock = os.path.realpath(folder.lock_file)
    run.lock_file.symlink_to(os.path.relpath(sweeps_lock, os.path.realpath(run.path)))
    if ship := code_of(source):
        ship(run.code)
    for file in (source.sources, source.provenance_file, source.git_diff):
        if file.exists():
            link_or_copy(file, run.path / file.name)
    StateMachine(run).set_state("queued", detail="Waiting for its turn in a sweep.")
    job = definition_of(spec, point.options, folder.path.name)
    write_manifest(job, point.plan, run, in_files=template.secrets.values())


def list_point(folder: SweepFolder, job: StoredJob, values: Values, base: Options) -> None:
    """From now on, readers find it among the sweep's points."""
    shown = {k: masked_value(k, plain_value(k, v, base), job.mask) for k, v in values.items()}
    append_line(folder.points_file, SweepPoint(job.id, shown))


def start_point(sweep: SweepPayload, point: PlannedPoint) -> None:
    """Unless it has been stopped or deleted. It gets a lock of its own in one step."""
    run, spec = sweep.folder.run_of(point.id), replace(sweep.spec, options=point.options)
    if not is_waiting(run):
        return
    definition_of(sweep.spec, point.options).checked(point.plan)
    environ = sweep.environ | sweep.templates[point.template].secrets
    payload = JobPayload(
        path=str(run.path),
        spec=_with_recorded_script(spec, run, environ),
        plan=point.plan,
        environ=environ,
        exact=overlay.RECORD in environ,
        umask=sweep.umask,
        takes_cores=True,
        cold_because="--cold was given" if spec.options.cold else backend_for(spec).cold_because,
    )
    run.add_subfolders()
    reserve_room(run)
    with locks.acquire(new_lock := run.path / ".lock") as lock:
        lock.write(socket.gethostname().encode())
        new_lock.replace(run.lock_file)
        if STOP.is_made(run):  # only now, or whoever has asked might not know that it has started
            end_waiting(run)
        else:
            start_supervisor(payload, lock.fileno())


def fail_point(sweep: SweepPayload, point: PlannedPoint, message: str) -> None:
    """For one that cannot start."""
    run, spec = sweep.folder.run_of(point.id), replace(sweep.spec, options=point.options)
    failure = Failure("launch-error", Masker(known_secrets(spec, sweep.environ))(message))
    machine = StateMachine(run)
    if machine.status.state not in ENDED:
        machine.set_state("failed", detail="", ended=time.time(), exit_code=1, failure=failure)
    run.lock_file.unlink(missing_ok=True)


def _words(point: PlannedPoint) -> str:
    options = point.options
    texts = [value for value in options.params.values() if not isinstance(value, int | float)]
    return repr((texts, options.env, options.config_file, options.sbatch))


def _with_recorded_script(spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Spec:
    """Bash is not served recorded files, so it gets the text of a script that has been edited."""
    if spec.target.form != "shell" or spec.target.source is not None:
        return spec
    script = os.path.join(root := working_folder(spec), spec.target.entry)
    recorded = overlay.Overlay({**environ, **run.source_variables(root, 0)}).recorded(script)
    if recorded is None or recorded == bytes_of(script):
        return spec
    source = recorded.decode(errors="surrogateescape")
    return replace(spec, target=replace(spec.target, source=source))
