"""A sweep's process: it starts the points, prunes them, and records the sweep's end."""

import contextlib
import os
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace

from nblaunch.errors import LaunchError
from nblaunch.spec.masking import known_secrets
from nblaunch.spec.secrets import Masker
from nblaunch.store.folder import new_run
from nblaunch.store.job import StoredJob
from nblaunch.store.liveness import HEARTBEAT_EVERY, is_waiting
from nblaunch.store.records import ENDED, State, Status
from nblaunch.store.requests import STOP
from nblaunch.store.stopping import end_waiting
from nblaunch.store.sweep import StoredSweep
from nblaunch.supervisor.start import adopt
from nblaunch.supervisor.state import StateMachine
from nblaunch.sweeps import points
from nblaunch.sweeps.grid import options_at, title_of_trial
from nblaunch.sweeps.payload import PlannedPoint, SweepPayload
from nblaunch.sweeps.report import notify_sweep_end
from nblaunch.sweeps.schedule import StartOrder, lacks_devices
from nblaunch.sweeps.scores import Scores
from nblaunch.sweeps.search import Study
from nblaunch.system.log import log_failure, logger
from nblaunch.system.processes import ProcessId

_LONGEST_PAUSE = 1.0  # seconds. No device idles meanwhile, since the next point is in the queue
_MOST_WITHOUT_METRIC = 3  # trials that succeed, after which a search gives up


class SweepProcess:
    """Its process holds the sweep's lock, and keeps it until it ends."""

    def __init__(self, payload: SweepPayload) -> None:
        os.umask(payload.umask)
        self._payload, self._folder = replace(payload, points=()), payload.folder
        self._sweep = StoredSweep(self._folder)
        self._manifest = self._sweep.manifest
        in_files = (secret for each in payload.templates for secret in each.secrets.values())
        self._mask = Masker(known_secrets(payload.spec, payload.environ).union(in_files))
        self._machine = StateMachine(self._folder, self._mask)
        self._order = StartOrder(payload.points, payload.max_parallel)
        self._scores = Scores(self._manifest.metric, self._manifest.mode)
        self._study: Study | None = None
        self._trials_left = self._manifest.planned if payload.space else 0
        self._alive: dict[str, StoredJob] = {}  # these three by the job's id
        self._queued: dict[str, PlannedPoint] = {}
        self._started: dict[str, PlannedPoint] = {}
        self._ends: Counter[str] = Counter()
        self._first_failure = ""
        self._early_end: tuple[State, str] | None = None
        self._signal = ""
        self._next_heartbeat, self._last_change = 0.0, time.monotonic()
        if not payload.points:  # the cells of a group, which has its own queue
            runs = (self._folder.run_of(point.id) for point in self._sweep.points())
            self._alive = {job.id: job for job in StoredJob.open_all(runs)}
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> None:
        try:
            self._loop()
        except Exception as cause:
            logger.exception("The sweep's process failed")
            log = self._folder.supervisor_log
            self._early_end = "failed", f"Its process failed: {cause}. The traceback is in {log}."
        self._finish()

    def _on_signal(self, number: int, frame: object) -> None:
        """The points that run go on: a hub that ends idle servers must not cancel Slurm's jobs."""
        self._signal = signal.Signals(number).name

    def _loop(self) -> None:
        own = ProcessId.of(os.getpid())
        self._machine.set_state("running", started=time.time(), supervisor=own)
        if space := self._payload.space:
            self._study = Study(self._sweep, space, self._payload.seed, self._mask)
        with contextlib.suppress(OSError):  # a trial's plan may have a relative path, as --python
            os.chdir(self._payload.spec.folder)
        while self._alive or self._order or self._trials_left:
            began = time.process_time()
            self._heartbeat()
            if self._signal:
                self._early_end = "stopped", f"The sweep's process received {self._signal}."
                return
            if STOP.is_made(self._folder) or not self._folder.lock_file.exists():
                self._end_early("stopped", "Stopped on request.")
            for job in list(self._alive.values()):
                self._follow(job)
            self._check_metric()
            if not self._start_next() and self._alive:
                time.sleep(max(self._pause(), min(2.0, 50 * (time.process_time() - began))))

    def _pause(self) -> float:
        """Short after a start: the next point may find devices too, and this one may be brief."""
        return min(_LONGEST_PAUSE, 0.02 + (time.monotonic() - self._last_change) / 40)

    def _heartbeat(self) -> None:
        """It is also that of every waiting point."""
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_EVERY
            with log_failure("touch the lock file"):
                os.utime(self._folder.lock_file)

    def _follow(self, job: StoredJob) -> None:
        status = job.status()
        if status.state == "lost" and status.slurm_job and adopt(job):
            status = job.run.status() or status
        ended, point = status.state in ENDED, self._started.get(job.id)
        if point and lacks_devices(job, status):
            self._queued[job.id] = point
        elif self._queued.pop(job.id, None):
            self._last_change = time.monotonic()
        has_read = True
        if ended or (self._manifest.prune and status.state == "running"):
            with log_failure("read a point's metric", Exception):
                has_read = self._scores.read(job, ended)
                if has_read and not ended and (reason := self._scores.why_to_prune(job)):
                    job.request_stop(reason)
        if ended and has_read:
            self._record_end(job, status)

    def _record_end(self, job: StoredJob, status: Status) -> None:
        del self._alive[job.id]
        self._started.pop(job.id, None)
        self._ends[job.shown_state] += 1
        if status.failure and not self._first_failure:
            self._first_failure = f"{job.name}: {status.failure}"
        checks, score = self._scores.finish(job)
        if self._study:
            with log_failure("write the study"):
                self._study.tell(job.id, checks, score, job.pruned)

    def _check_metric(self) -> None:
        """Says so if points succeed without it. A search can then learn nothing, and gives up."""
        manifest, succeeded, note = self._manifest, self._ends["succeeded"], ""
        if succeeded and not self._scores.is_logged:
            is_needed = manifest.is_search or manifest.prune
            if hint := self._scores.hint() or "They log no metrics." * is_needed:
                note = f"No point has logged the metric {manifest.metric}. {hint}"
            if manifest.is_search and succeeded >= min(_MOST_WITHOUT_METRIC, manifest.planned):
                self._end_early("failed", f"The search has given up. {note}")
                note = ""
        self._machine.set_state("running", notes=(note,) if note else ())

    def _end_early(self, state: State, detail: str) -> None:
        if not self._early_end:
            self._early_end, self._trials_left = (state, detail), 0
            self._stop_waiting("Stopped with its sweep.")
            for job in self._alive.values():
                with log_failure("stop a point", LaunchError):
                    job.request_stop()

    def _stop_waiting(self, reason: str) -> None:
        for point in self._order.pop_all():
            self._ends["stopped"] += 1
            if is_waiting(run := self._folder.run_of(point.id)):
                with log_failure("stop a waiting point"):
                    end_waiting(run, reason)

    def _start_next(self) -> bool:
        queued, alive = self._queued.values(), len(self._alive)
        if self._study and self._trials_left and self._order.has_room(queued, alive):
            point: PlannedPoint | None = self._add_trial(self._study)
        else:
            point = self._order.pop(queued, alive)
        if point:
            self._start(point)
        return bool(point)

    def _start(self, point: PlannedPoint) -> None:
        run = self._folder.run_of(point.id)
        try:
            points.start_point(self._payload, point)
        except (LaunchError, OSError) as cause:
            with log_failure("write a point's status"):
                points.fail_point(self._payload, point, str(cause))
        for job in StoredJob.open_all([run]):  # unless it has been deleted
            self._alive[job.id], self._started[job.id] = job, point
        self._last_change = time.monotonic()

    def _add_trial(self, study: Study) -> PlannedPoint:
        self._trials_left -= 1
        payload, run = self._payload, self._folder.run_of(new_run().path.name)
        number, values = study.ask(run.path.name)
        options = options_at(values, title_of_trial(values, number), payload.spec)
        point = points.plan_trial(payload, options, run)
        points.write_waiting(self._folder, payload.spec, point, payload.templates[0])
        points.list_point(self._folder, StoredJob(run), values, payload.spec.options)
        return point

    def _finish(self) -> None:
        state, detail = self._early_end or self._outcome()
        self._stop_waiting(f"Its sweep has ended. {detail}")
        for template in self._payload.templates:  # the points have their links
            shutil.rmtree(template.path, ignore_errors=True)
        self._machine.set_state(state, detail=detail, ended=time.time())
        if urls := self._payload.spec.options.notify:
            status, best = self._machine.status, self._scores.best
            notify_sweep_end(urls, self._sweep, status, self._ends, best, self._mask)

    def _outcome(self) -> tuple[State, str]:
        if self._ends["succeeded"]:
            return "succeeded", ""
        if self._ends["failed"] or self._ends["lost"]:
            return "failed", f"No point has succeeded. {self._first_failure}".strip()
        return "stopped", "No point has run to its end."
