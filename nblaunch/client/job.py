"""`Job`: a handle on a run folder, with all that a user can do with a job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nblaunch.client import reruns, viewer
from nblaunch.client.batch_search import search_if_auto
from nblaunch.client.known_estimates import save_for_job
from nblaunch.client.logs import read_logs
from nblaunch.client.provenance import provenance
from nblaunch.client.resumes import Resume, find_resume, first_restore
from nblaunch.client.search_by_estimates import estimate_for
from nblaunch.client.submission import Submission
from nblaunch.diagnosis.notices import Notice, find_notices
from nblaunch.diagnosis.observed import Observed, TrainingReports
from nblaunch.errors import JobFailed, LaunchError, OptionError
from nblaunch.metrics.history import EarlierSteps, joined_points
from nblaunch.shipping.results import load_result
from nblaunch.spec.options import OPTIONS, Options
from nblaunch.spec.plan import Change
from nblaunch.store.batch_search import BatchSearch
from nblaunch.store.events import Applied, Steerable
from nblaunch.store.job import StoredJob
from nblaunch.store.liveness import is_supervised
from nblaunch.store.outputs import EntryReader, Output, OutputEntry
from nblaunch.store.records import Status, Summary
from nblaunch.store.requests import SET, NewValues, received_stacks, request_stacks
from nblaunch.supervisor.start import adopt
from nblaunch.system.disk_errors import explained
from nblaunch.system.files import stat_of, write_record
from nblaunch.system.waiting import wait_until

if TYPE_CHECKING:
    import pandas

    from nblaunch.client.profiling import Profile
    from nblaunch.metrics.exact import ExactMetrics

_STACKS_TIMEOUT = 30.0
_MAX_JOINS = 1000


class Join(NamedTuple):
    """One job's resume from the checkpoint of another."""

    reader: Job
    writer: Job | None
    steps: EarlierSteps
    why_not: str  # why the writer is not known


class Job(StoredJob, viewer.Viewable):
    """A launched job. Any number of handles, in any process, may follow the same one."""

    _summary: tuple[object, Summary] = None, Summary()
    _is_settled = False
    _resume: tuple[object, Resume[Job] | None] = None, None

    def wait(self, timeout: float | None = None) -> Job:
        """Return the job once it has ended in any way. An interrupt stops only the waiting.

        It raises TimeoutError after `timeout` seconds. `await job` waits without blocking.
        """
        if not viewer.wait_with_views(lambda: self.ended, timeout):
            raise TimeoutError(f"Job {self.name} is still {self.state} after {timeout:g} s.")
        return self

    def __await__(self) -> Generator[Any, None, Job]:
        import asyncio

        with viewer.current.waiting():
            while not self.ended:
                yield from asyncio.sleep(0.05).__await__()
        return self

    def result(self, rank: int = 0) -> Any:
        """Wait for the cell's last expression, or the function's return value, on one rank."""
        self.check()
        self._require_rank(rank)
        return load_result(self.run.result(rank))

    def results(self) -> list[Any]:
        """Wait for every rank's result."""
        return [self.result(rank) for rank in self.check().run.ranks()]

    def logs(self, rank: int | None = None, tail: int | None = None) -> str:
        """One rank's output so far, or everything, labelled. `tail` keeps the last lines."""
        if rank is not None:
            self._require_rank(rank)
        return self.mask(read_logs(self.run, rank, tail))

    def metrics(self, *, history: bool = False, observed: bool = False) -> pandas.DataFrame:
        """Every point so far, indexed by step: the mean over the ranks that logged it.

        With `history`, it begins with the points of the jobs that this one resumed from, and
        `attrs["joins"]` lists the resumes. With `observed`, it also has what the hooks measured:
        `lr` at each step of the optimizer.
        """
        import pandas

        points, joins = self._points(observed), self.joins() if history else []
        if earlier := [(j.writer._points(observed), j.steps) for j in joins if j.writer]:
            points = joined_points(points, earlier)
        frame = pandas.DataFrame({k: pandas.Series(p, dtype=float) for k, p in points.items()})
        frame = frame.set_axis(frame.index.astype("int64")).sort_index().rename_axis("step")
        if history:
            frame.attrs["joins"] = [
                {"step": j.steps.end, "from": j.writer and j.writer.id, "to": j.reader.id}
                for j in reversed(joins)
            ]
        return frame

    def outputs(self) -> list[Output]:
        """What the ranks have displayed so far, in order, each with `rank`, `step` and `data`.

        `data` is a MIME bundle. A text sample that was given to `log()` also has a `name`.
        """
        return [self.output(entry) for entry in EntryReader(self.run).read()]

    @property
    def observed(self) -> Observed:
        """What the ranks were seen to run, so far. A value that was not seen is None.

        It has `world_size`, `batch_size`, `grad_accum`, `global_batch_size`, `lr` (the highest),
        `steps`, `precision` and `strategy`.
        """
        return TrainingReports(self.run, self.ranks()).observed()

    @property
    def notices(self) -> list[Notice]:
        """The mistakes found so far that raise no error, each with `kind` and `message`."""
        return self.notices_in(TrainingReports(self.run, self.ranks()))

    def timing(self) -> pandas.DataFrame:
        """By rank, the median seconds of a `step`, and of its `data` and `optimizer` parts."""
        from nblaunch.client.timing import timing_table

        return timing_table(self)

    def profile(self, steps: int = 5) -> Profile:
        """Run torch's profiler on every rank for the next steps, and wait for what it finds."""
        from nblaunch.client.profiling import profile

        return profile(self, steps)

    def stacks(self) -> dict[int, str]:
        """Each living rank's Python stack. The job goes on unharmed."""
        if self.state != "running":
            raise LaunchError(f"Job {self.name} is {self.state}, so no rank has a stack to show.")
        with explained(f"ask job {self.name} for its stacks, through {self.dir}"):
            run, token = self.run, request_stacks(self.run)
        wait_until(lambda: self.ended or received_stacks(run, token) is not None, _STACKS_TIMEOUT)
        if (stacks := received_stacks(run, token)) is None:
            raise LaunchError(f"The ranks of {self.name} gave no stacks. The job is {self.state}.")
        return stacks

    @property
    def provenance(self) -> dict[str, Any]:
        """What made the job, as recorded at its launch.

        `files` has each of the user's files with its SHA-256, and `packages` each version. `git`
        has the `commit` and the `diff` from it, or is None.
        """
        return provenance(self)

    def rerun(self, *, exact: bool = False, **options: Any) -> Job:
        """Launch the same code and data again, with some options changed.

        Scripts, modules and config files are today's, or with `exact` the recorded ones.
        """
        return cast(Job, carry_out(reruns.resubmission(self, options, exact)))

    def set(self, **values: Any) -> None:
        """Change `lr`, the schedule's peak, in a running job. All ranks change at the same step."""
        if list(values) != ["lr"]:
            raise OptionError(
                f"A running job takes only a new lr, not {', '.join(values) or 'nothing'}. "
                "For other options use job.rerun()."
            )
        lr, floor = OPTIONS["lr"].read(values["lr"]), self.plan.min_lr or 0
        if self.state != "running":
            raise LaunchError(f"Job {self.name} is {self.state}. Use job.rerun(lr={lr:g}).")
        if not self.ranks().last(Steerable):
            cause = "it has not called nblaunch.config().scheduler(optimizer)"
            cause += "" if self.spec.options.no_hooks else ", and has made no optimizer yet"
            raise LaunchError(
                f"Job {self.name} cannot take a new learning rate: {cause}. "
                f"Use job.rerun(lr={lr:g})."
            )
        if lr < floor:
            raise OptionError(f"lr {lr:g} is below the schedule's floor. Use {floor:g} or more.")
        with explained(f"send job {self.name} the new rate, through {self.dir}"):
            SET.write(self.run, NewValues(serial=time.time_ns() // 1000, values={"lr": lr}))

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a folder whose `run.sh` repeats the job with no notebook."""
        from nblaunch.client.export import export

        return export(self, Path(path))

    # The rest is for nblaunch's own views and front ends.

    def status(self) -> Status:
        status = super().status()
        if status.state == "lost" and status.slurm_job and adopt(self):
            return self.run.status() or status
        return status

    @property
    def settled(self) -> bool:
        """Whether the job has ended and its summary is final."""
        if not self._is_settled and self.ended and self.summary().complete:
            self._is_settled = self._final is not None  # a lost job may be adopted
            return True
        return self._is_settled

    def notices_in(self, training: TrainingReports) -> list[Notice]:
        has_trained = self.state == "succeeded" or bool(self._written_summary().series)
        options, plan = self.manifest.spec.options, self.manifest.plan
        found = find_notices(training, options, plan, self.ranks(), has_trained)
        return [replace(notice, message=self.mask(notice.message)) for notice in found]

    def output(self, entry: OutputEntry) -> Output:
        output = entry.load(self.run)
        texts = {
            kind: self.mask(text)
            for kind, text in output.data.items()
            if isinstance(text, str) and kind.startswith(("text/", "image/svg"))
        }
        return replace(output, data=output.data | texts)

    def exact_metrics(self, names: Iterable[str]) -> ExactMetrics:
        from nblaunch.metrics.exact import ExactMetrics

        started = min((p[0].time for p in self.ranks().processes.values()), default=None)
        return ExactMetrics(self.run, self.spec.options, started or self.manifest.created, names)

    def joins(self) -> list[Join]:
        """The resumes that lead to this job, the newest first. Only the last may lack a writer."""
        joins: list[Join] = []
        job: Job | None = self
        while job and (resume := job._resumed_from()) and len(joins) < _MAX_JOINS:
            writer, before = resume.writer, resume.writer and resume.writer._resumed_from()
            reached = (writer.summary().step or 0) if writer else 0
            steps = EarlierSteps(before.step if before else 0, resume.step, resume.done, reached)
            joins.append(Join(job, writer, steps, resume.why_not))
            job = writer
        return joins

    def changes(self) -> list[Change]:
        """What was changed for this run: by the plan in flags and files, and by the hooks."""
        applied = (event for _, event in self.ranks().every(Applied) if event.old != event.new)
        by_hooks = (Change(event.where, event.old, event.new) for event in applied)
        return list(dict.fromkeys([*self.plan.changes, *by_hooks]))

    @cached_property
    def earlier(self) -> list[Job]:
        """The jobs of the same cell that were still alive when this was first asked."""
        lineage, created = self.manifest.lineage, self.manifest.created
        same = (job for job in Job.living() if lineage and job.manifest.lineage == lineage)
        return [job for job in same if job.manifest.created < created]

    def forget_summary(self) -> None:
        """For a job among a thousand, whose curves would take much memory."""
        self._summary = None, Summary()

    def summary(self) -> Summary:
        supervised = is_supervised(self.run, self.manifest.host)
        summary = self._written_summary()
        return summary if summary.complete or supervised or not self.ended else self._own_summary

    def check(self) -> Job:
        """Wait, and raise unless the job succeeded."""
        status = self.wait().status()
        if status.state == "failed":
            raise JobFailed(f"Job {self.name} failed. {self.failure}", self.failure)
        if status.state != "succeeded":
            raise JobFailed(f"Job {self.name} was {status.state}. {status.detail}")
        self.run.manifest()  # it raises if the folder has been deleted
        return self

    def _points(self, observed: bool) -> dict[str, dict[int, float]]:
        from nblaunch.metrics.aggregator import all_points

        options = self.spec.options
        return all_points(self.run, options.metric, options.no_log_parsing, observed)

    def _resumed_from(self) -> Resume[Job] | None:
        """Searched for again only if the ranks have said more, or the writer has been deleted."""
        restored, (known, resume) = (found := first_restore(self)) and found[1], self._resume
        is_deleted = resume and resume.writer and not resume.writer.run.manifest_file.exists()
        if restored != known or is_deleted:
            self._resume = restored, find_resume(self)
        return self._resume[1]

    def _written_summary(self) -> Summary:
        """Parsed again only once the file has been replaced, since views ask all the time."""
        stat = stat_of(self.run.summary_file)
        if (version := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._summary[0]:
            self._summary = version, self.run.summary() or self._summary[1]
        return self._summary[1]

    @cached_property
    def _own_summary(self) -> Summary:
        """For a job whose supervisor died before it had finished one."""
        from nblaunch.metrics.aggregator import MetricsAggregator

        metrics = MetricsAggregator.of_job(self.run, self.spec.options, self.plan.steps)
        metrics.finish()
        return metrics.summary(complete=True)

    def _require_rank(self, rank: int) -> None:
        world = max([self.plan.world_size or 0, *(known + 1 for known in self.run.ranks())])
        if rank < 0 or 0 < world <= rank:
            raise LaunchError(f"Job {self.name} has no rank {rank}. Use 0 to {max(0, world - 1)}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.run == self.run

    def __hash__(self) -> int:
        return hash(self.run)

    def __repr__(self) -> str:
        return f"<Job {self.name!r} {self.id} {self.shown_state}>"


def launch_job(
    submission: Submission,
    options: Options,
    takes_cores: bool = False,
    search: BatchSearch | None = None,
) -> Job:
    """For `--batch-size auto` it first blocks for a search, unless it is given one."""
    if search := search or search_if_auto(submission, options):
        options = options.updated({"batch_size": search.batch_size})
    job = Job(*submission.submit(options, takes_cores))
    with contextlib.suppress(OSError, LaunchError):  # the job has started, and must be returned
        if search:
            write_record(job.run.batch_search_file, search)
        save_for_job(submission, job)
    return job


def carry_out(submission: Submission, wait: bool = True) -> Any:
    """The plan, the panel, the estimate or the job, as the options ask."""
    options = submission.spec.options
    if options.dry_run and options.estimate:
        raise OptionError("--estimate runs a part of the program, and --dry-run none. Give one.")
    if options.dry_run:
        outcome: Any = submission.plan(options)
    elif options.panel:
        outcome = viewer.current.panel(submission)
    elif options.estimate:
        outcome = estimate_for(submission, options)
    else:
        outcome = launch_job(submission, options)
    if wait and options.wait and isinstance(outcome, Job):
        wait_for(outcome)
    return outcome


def wait_for(job: Job, follow: Callable[[Job], None] | None = None) -> None:
    """What `--wait` does: block, raise unless the job succeeds, and stop it on an interrupt."""
    try:
        (follow or viewer.current.follow)(job)
        job.check()
    except KeyboardInterrupt:
        print(f"Interrupted: stopping job {job.name} ({job.id}).")
        job.stop()
        print(f"The job has {job.state}.")
        raise
