"""Checks every point of a sweep, writes their run folders, and starts the sweep's process."""

import contextlib
import functools
import os
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nblaunch.backends.queue import cores
from nblaunch.backends.submitting import code_of, creating
from nblaunch.client.batch_search import search_if_auto
from nblaunch.client.job import Job, launch_job
from nblaunch.client.known_estimates import save_for_job, settings_key
from nblaunch.client.provenance import code_digest
from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError, OptionError
from nblaunch.forkserver.client import start_forkserver
from nblaunch.spec.codec import to_json
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.options import Options
from nblaunch.spec.secrets import Masker
from nblaunch.spec.variables import check_timeouts
from nblaunch.store.batch_search import BatchSearch
from nblaunch.store.folder import all_runs, new_run
from nblaunch.store.job import StoredJob
from nblaunch.store.sweep import StoredSweep, SweepManifest, new_sweep
from nblaunch.supervisor.start import spawn_detached
from nblaunch.sweeps import grid, points
from nblaunch.sweeps.grid import MOST_POINTS, Grid, Values
from nblaunch.sweeps.payload import PlannedPoint, SweepPayload, Template
from nblaunch.sweeps.search import samples_of, space_of
from nblaunch.system import locks
from nblaunch.system.files import write_record
from nblaunch.system.inheritance import current_umask

_MAX_PARALLEL = 64  # each point that has started has a supervisor on this machine
_NOT_OF_A_POINT = {
    "panel": "A sweep has no panel or dry run. Use nblaunch.plan() on one point.",
    "dry_run": "A sweep has no panel or dry run. Use nblaunch.plan() on one point.",
    "estimate": "A sweep has no estimate. Use nblaunch.estimate() on one point.",
}


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """The arguments of `sweep()` that are not options of a job."""

    metric: str
    mode: str
    trials: int | None
    prune: bool
    seed: int | None
    max_parallel: int | None

    def __post_init__(self) -> None:
        limits = {"trials": (1, MOST_POINTS), "max_parallel": (1, MOST_POINTS)}
        for name, (low, high) in (limits | {"seed": (0, 2**32 - 1)}).items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise OptionError(
                    f"{name} is a whole number from {low} to {high:,}, not {value!r}."
                )
        if self.mode not in ("min", "max"):
            raise OptionError(f"mode is 'min' or 'max', not {self.mode!r}.")
        if not isinstance(self.metric, str):
            raise OptionError(f"metric is the name of one metric, not {self.metric!r}.")
        if self.prune not in (True, False):
            raise OptionError(f"prune is True or False, not {self.prune!r}.")
        if self.seed is not None and not self.trials:
            raise OptionError(
                "seed= is for the suggestions of a search, which needs trials=. "
                "To seed the program, use params={'seed': ...}."
            )


class SweepStart:
    """Making one checks the sweep, and writes nothing."""

    def __init__(self, submission: Submission, given: Grid, settings: SweepSettings) -> None:
        self._submission, self._settings, self._folder = submission, settings, new_sweep()
        spec = submission.spec
        self._environ = points.definition_of(spec, spec.options).environ
        check_timeouts(self._environ | spec.options.env)
        self._space = space_of(given, spec.options) if settings.trials else {}
        # The points of a search are not known yet, so some samples stand for them.
        self._values = samples_of(self._space) if self._space else grid.points_of(given)
        self._refuse_options()
        shared = grid.shared_options(self._values, spec, submission.plan, self._folder.path.name)
        self._spec = replace(spec, options=shared)
        titled = zip(self._values, grid.titles_of(self._values), strict=True)
        self._options = [grid.options_at(values, title, self._spec) for values, title in titled]
        resumes = any(each.resume and not each.output_dir for each in self._options)
        self._earlier = list(StoredJob.open_all(all_runs())) if resumes else []
        self._in_group = any(each.group for each in self._options)
        self._searches: list[BatchSearch | None] = [None] * len(self._options)
        self._planned = self._plan_search() if self._space else self._plan_grid()
        self.jobs: list[Job] = []

    def start(self) -> StoredSweep:
        folder = self._folder
        with creating(folder), self._deleting_points_on_error():
            with locks.acquire(folder.lock_file) as lock:
                write_record(folder.manifest_file, self._manifest())
                payload = self._launch_cells() if self._in_group else self._write_points()
                package, text = str(points.__package__), to_json(payload)
                spawn_detached(package, text, folder, self._environ, lock.fileno())
            return StoredSweep(folder)

    def _refuse_options(self) -> None:
        base, keys = self._submission.spec.options, grid.keys_of(self._values)
        for name, message in _NOT_OF_A_POINT.items():
            if getattr(base, name) or (name in keys and name not in base.params):
                raise OptionError(message)
        if "notify" in keys and "notify" not in base.params:
            raise OptionError("A sweep sends one message for all points. Give it notify=.")

    def _plan_grid(self) -> list[PlannedPoint]:
        """All points are checked before any starts, or any search for a batch size."""
        for options in self._options:
            if options.auto_batch_size or options.group or self._is_script:
                self._refuse_errors(options, self._preview_errors(options))
        self._searches = [search_if_auto(self._submission, each) for each in self._options]
        self._options = list(map(_with_batch_size, self._options, self._searches))
        planned = [] if self._in_group else list(map(self._plan, self._options))
        for point in planned:
            self._refuse_errors(point.options, [each.message for each in point.plan.errors])
        return planned

    def _plan_search(self) -> list[PlannedPoint]:
        """A search may have points that cannot run, but not only such."""
        if self._in_group:
            raise OptionError("A search cannot run in a group. Leave out group=, or trials=.")
        if any(each.auto_batch_size for each in self._options):
            self._find_one_batch_size()
        planned, refusals = [], []
        for options in self._options:
            try:
                planned.append(self._plan(options))
                self._refuse_errors(options, self._preview_errors(options))
            except OptionError as refusal:
                refusals.append(refusal)
        if len(refusals) == len(self._options):
            raise refusals[0]
        if len(set(map(points.record_key, planned))) > 1:
            raise OptionError(
                "A search records its files once, so its points need the same cwd and python. "
                "Leave out trials=, or start a search for each."
            )
        return planned

    def _find_one_batch_size(self) -> None:
        submission = self._submission
        needs = {
            settings_key(submission, o, o.global_batch_size, o.grad_accum) for o in self._options
        }
        if len(needs) > 1 or "batch_size" in self._space:
            raise OptionError(
                "A search finds the batch size once, but these points may differ in memory. "
                "Give a number for batch_size, or leave out trials=."
            )
        search = search_if_auto(submission, self._options[0])
        self._spec = replace(self._spec, options=_with_batch_size(self._spec.options, search))
        self._options = [_with_batch_size(options, search) for options in self._options]

    @property
    def _is_script(self) -> bool:
        """Only a preview finds its launcher call, and the errors there."""
        return self._spec.target.form in ("shell", "program")

    def _preview_errors(self, options: Options) -> list[str]:
        return [problem.message for problem in self._submission.plan(options).errors]

    def _refuse_errors(self, options: Options, errors: Sequence[str]) -> None:
        if errors and not options.no_check:
            raise OptionError(f"{options.name}: {errors[0]}")

    def _plan(self, options: Options) -> PlannedPoint:
        return points.plan_point(self._spec, options, new_run(), self._environ, self._earlier)

    def _manifest(self) -> SweepManifest:
        spec, settings = self._spec, self._settings
        return SweepManifest(
            id=self._folder.path.name,
            name=Masker(known_secrets(spec, self._environ))(grid.name_of(spec)),
            is_named=bool(spec.options.name),
            created=time.time(),
            host=socket.gethostname(),
            folder=spec.folder,
            metric=settings.metric,
            mode=settings.mode,
            planned=settings.trials or len(self._values),
            is_search=bool(self._space),
            prune=bool(settings.prune),
            keys=grid.keys_of(self._values),
            logarithmic=tuple(key for key, each in self._space.items() if each.is_logarithmic),
        )

    def _write_points(self) -> SweepPayload:
        if not (self._is_script or any(o.cold or o.hosts or o.slurm for o in self._options)):
            start_forkserver(self._environ)  # it imports while the rest is written
        templates, planned = self._write_templates()
        if self._space:
            return self._payload(templates, ())
        digest = functools.cache(code_digest)
        for point, values, search in zip(planned, self._values, self._searches, strict=True):
            points.write_waiting(self._folder, self._spec, point, templates[point.template])
            job = Job(self._folder.run_of(point.id), replace(self._spec, options=point.options))
            with contextlib.suppress(LaunchError):
                save_for_job(self._submission, job, digest)
            if search:
                write_record(job.run.batch_search_file, search)
            self._add(job, values)
        return self._payload(templates, planned)

    def _write_templates(self) -> tuple[list[Template], list[PlannedPoint]]:
        """One for each working folder and Python. The code is shipped only once."""
        keys = list(map(points.record_key, self._planned))
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        planned = [
            replace(p, template=numbers[k]) for p, k in zip(self._planned, keys, strict=True)
        ]
        templates, ship = [], self._submission.ship
        for number in numbers.values():
            run = self._folder.template(number)
            own = [point for point in planned if point.template == number]
            templates.append(points.write_template(run, self._spec, own, ship, self._environ))
            ship = code_of(run)
        return templates, planned

    def _launch_cells(self) -> SweepPayload:
        """A group has a queue of its own, which needs each cell's code and supervisor at once."""
        submission = self._submission.unrelated()
        submission.sweep = self._folder.path.name
        for options, values, search in zip(
            self._options, self._values, self._searches, strict=True
        ):
            self._add(launch_job(submission, options, takes_cores=True, search=search), values)
            submission.ship = code_of(self.jobs[0].run)
        return self._payload((), ())

    def _add(self, job: Job, values: Values) -> None:
        self.jobs.append(job)
        os.utime(self._folder.lock_file)  # the heartbeat, until the sweep's process gives it
        points.list_point(self._folder, job, values, self._spec.options)

    def _payload(
        self, templates: Sequence[Template], waiting: Sequence[PlannedPoint]
    ) -> SweepPayload:
        return SweepPayload(
            path=str(self._folder.path),
            spec=self._spec,
            environ=self._environ,
            umask=current_umask(),
            templates=tuple(templates),
            points=tuple(waiting),
            space=self._space,
            seed=self._settings.seed,
            max_parallel=self._settings.max_parallel or max(_MAX_PARALLEL, cores()),
        )

    @contextlib.contextmanager
    def _deleting_points_on_error(self) -> Iterator[None]:
        """Also on an interrupt, since the caller then gets no sweep to stop."""
        try:
            yield
        except BaseException:
            for job_id in {*(p.id for p in self._planned), *(job.id for job in self.jobs)}:
                shutil.rmtree(self._folder.run_of(job_id).path, ignore_errors=True)
            raise


def _with_batch_size(options: Options, search: BatchSearch | None) -> Options:
    return options.updated({"batch_size": search.batch_size}) if search else options
