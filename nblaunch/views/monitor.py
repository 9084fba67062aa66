"""The live view of one job."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nblaunch.client.job import Job
from nblaunch.client.profiling import profile
from nblaunch.diagnosis.collectives import PREFIX, collective_in
from nblaunch.diagnosis.stacks import users_stack
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.problems import count
from nblaunch.store.events import Changed, RankEvents, RankProcess, Restored, Saved, Steerable
from nblaunch.system.waiting import wait_until
from nblaunch.views import cards, details, speed, units
from nblaunch.views.chart_board import ChartBoard, ChartedJob
from nblaunch.views.charts import chart_images
from nblaunch.views.earlier_curves import EarlierCurves
from nblaunch.views.log_pane import LogPane
from nblaunch.views.logs import picker
from nblaunch.views.markup import Content, Html, button, fold, join, message, notice, tag
from nblaunch.views.memory import job_memory
from nblaunch.views.outputs import OutputPane
from nblaunch.views.snapshot import JobSnapshot
from nblaunch.views.text import job_text
from nblaunch.views.view import Action, Query, SlotDrawer, Slots, View, dismissible

FIRST_CHARTS = 7  # one large, and two rows of small ones; the rest are drawn on request
STATIC_OUTPUT_LINES = 20


class Monitor(View):
    """Shows a job's progress, charts and logs. In a saved notebook, `preface` goes above them."""

    def __init__(self, job: Job, preface: Content = None) -> None:
        self._preface = preface
        self.first_job = job  # `job` becomes the new job when a button reruns it
        self._board = ChartBoard(FIRST_CHARTS)
        self._switch_to(job)
        drawers = [
            SlotDrawer(self._draw_progress, 0.25, cpu_share=0.008),
            self._board.reader,
            SlotDrawer(self._draw_ranks, 1.0),
            SlotDrawer(self._draw_outputs, 0.5, cpu_share=0.01),
            SlotDrawer(self._go_on_reading_logs, 0.0, cpu_share=1.0),
            SlotDrawer(lambda: self._pane.draw(self._snapshot), 0.0, cpu_share=0.03),
        ]
        actions: dict[str, Action] = {
            "stop": self._stop,
            "end_leftovers": self._end_leftovers,
            "stacks": self._show_stacks,
            "profile": self._show_profile,
            "set_lr": self._set_lr,
            "rerun": self._rerun,
        }
        queries: dict[str, Query] = {
            "logs": self._choose_logs,
            "scroll": lambda place: self._pane.scroll_to(place),
            "follow": lambda _: self._pane.follow(),
            "search": lambda text: self._pane.search(text),
            "match": lambda direction: self._pane.go_to_match(direction),
            "problem": lambda kind: self._pane.find_problem(kind),
            "outputs": lambda direction: self._outputs.turn(direction),
        }
        super().__init__(drawers, actions, queries | self._board.queries)

    def jobs(self) -> list[Job]:
        return [self.job]

    def source_code(self) -> str:
        return f'nblaunch.attach("{self.job.id}")'

    @property
    def is_reading(self) -> bool:
        return self._board.is_reading or self._pane.is_reading

    def static_content(self) -> tuple[Content, str]:
        snapshot, tail = self._snapshot, self._pane.tail
        lines = tail.html(tail.rows[-STATIC_OUTPUT_LINES:])
        html = join(
            self._preface,
            cards.head(snapshot, live=False),
            cards.notices(snapshot),
            chart_images(self._board.first_charts()),
            self._outputs.html(live=False),
            lines and tag("div.output", lines),
            self._details,
        )
        return html, job_text(snapshot, tail, clock=False)

    def static_omissions(self) -> Iterator[str]:
        if self._board.hidden:
            yield count(self._board.hidden, "chart")
        if self._outputs.has_older:
            yield "what was displayed earlier"
        if len(self._pane.tail.rows) > STATIC_OUTPUT_LINES:
            yield "the earlier lines of output"

    def _switch_to(self, job: Job) -> None:
        self.job = job
        self._snapshot = JobSnapshot(job)
        self._pane, self._outputs = LogPane(job), OutputPane(job)
        self._processes: list[RankProcess] = []
        self._earlier = list(job.earlier)
        self._earlier_curves = EarlierCurves()
        self._details = Html()
        self._picked: object = None  # what the picker was drawn from

    def _draw_progress(self) -> Slots:
        """Draws the head and the charts together, so that both show the same last values."""
        self._snapshot = JobSnapshot(self.job)
        head, charted = self._draw_head(), copy.copy(self._snapshot)
        charted.summary = self._earlier_curves.before(charted.summary, charted.joins)
        return head | self._board.draw([ChartedJob(charted, joins=charted.joins)])

    def _draw_head(self) -> Slots:
        snapshot = self._snapshot
        self._earlier = [job for job in self._earlier if not job.ended]
        stacks = snapshot.state == "running" and button("Stacks", "stacks")
        can_profile = snapshot.state == "running" and bool(snapshot.training.timings)
        failure = snapshot.status.failure
        resume = _can_resume(snapshot) and button("Resume", "rerun", {"resume": True}, "primary")
        failure_buttons = join(cards.retry_button(failure), resume)
        leftovers = snapshot.state == "lost" and button("End leftover ranks", "end_leftovers")
        stop = snapshot.alive and cards.stop_button(snapshot)
        buttons = join(
            can_profile and button("Profile", "profile"),
            stacks,
            stop,
            leftovers,
            not failure and resume,
        )
        return {
            "head": cards.head(snapshot, buttons),
            "notices": join(cards.notices(snapshot, failure_buttons), self._related_jobs()),
        }

    def _related_jobs(self) -> Iterator[Html]:
        if self.job is not self.first_job:
            attach = tag("code", f'nblaunch.attach("{self.job.id}")')
            yield message("info", "This is a new job. ", attach, " gives it to your code.")
        for job in self._earlier:
            text = f"An earlier run of this cell, {job.mask(job.id)}, is still {job.state}."
            stop = button("Stop it", "stop", job.id)
            yield notice("warning", tag("div.row", tag("p.grow", text), stop))

    def _draw_ranks(self) -> Slots:
        snapshot, ranks = self._snapshot, self.job.ranks()
        processes = self._processes = ranks.latest()
        locations = ("id", self.job.id), ("run folder", str(self.job.dir))
        plan = fold("Plan", details.plan_details(snapshot.plan, *locations))
        self._details = join(
            speed.timing_details(snapshot),
            job_memory(self.job.run),
            details.attempts(snapshot, ranks),
            plan,
        )
        has_ranks = snapshot.alive and snapshot.state != "queued"  # as after a requeue
        steerable = has_ranks and any(process.last(Steerable) for process in processes)
        slots: Slots = {
            "controls": join(self._board.more_button(), steerable and _lr_form(snapshot, ranks)),
            "details": join(has_ranks and details.usage(self.job.run.nodes()), self._details),
        }
        if (picked := ([p.rank for p in processes], self._pane.tail.choice)) != self._picked:
            slots["picker"], self._picked = picker(processes, picked[1]), picked
        return slots

    def _draw_outputs(self) -> Slots:
        self._outputs.refresh()
        return {"outputs": self._outputs.html()}

    def _go_on_reading_logs(self) -> Slots:
        return self._pane.draw(self._snapshot) if self._pane.is_reading else {}

    def _end_leftovers(self, _: None) -> Content:
        self.job.stop()
        return dismissible("info", tag("p", "No process of this job is left on this host."))

    def _stop(self, job_id: str) -> None:
        for job in (self.job, *self._earlier):
            if job.id == job_id:
                job.request_stop()

    def _show_stacks(self, _: None) -> Content:
        dumps = self.job.stacks().items()
        stacks = {rank: self.job.mask(_stack_text(dump)) for rank, dump in dumps}
        return dismissible("info", cards.stacks(stacks))

    def _show_profile(self, _: None) -> Content:
        return dismissible("info", speed.profile_card(profile(self.job, wait=wait_until)))

    def _set_lr(self, text: str) -> Content:
        lr = OPTIONS["lr"].read(text)
        self.job.set(lr=lr)
        return dismissible("info", tag("p", f"The peak learning rate changes to {lr:g}."))

    def _rerun(self, options: dict[str, Any]) -> None:
        job = self.job.rerun(**options)
        with self._lock:
            self._switch_to(job)

    def _choose_logs(self, choice: str) -> None:
        self._pane = LogPane(self.job, choice, self._processes)


def _stack_text(dump: str) -> str:
    collective = collective_in(dump)
    return users_stack(dump) + (collective and f"\n{PREFIX}{collective}")


def _lr_form(snapshot: JobSnapshot, ranks: RankEvents) -> Html:
    change = max((e for _, e in ranks.every(Changed)), key=lambda e: e.time, default=None)
    peak = change.values.get("lr") if change else snapshot.plan.lr or snapshot.observed.lr
    hint = None if peak is None else units.number(peak)
    field = tag("label", "Peak learning rate ", tag("input", size=8, placeholder=hint))
    return tag("form.row", field, tag("button.button.plain", "Set"), data_action="set_lr")


def _can_resume(snapshot: JobSnapshot) -> bool:
    """Whether the job ended early with a checkpoint: `cfg.save`'s, or Trainer's."""
    if snapshot.alive or snapshot.state == "succeeded":
        return False
    ranks, folder = snapshot.job.ranks(), snapshot.job.output_dir
    reported = any(ranks.every(Saved)) or any(ranks.every(Restored))
    return reported or (folder is not None and any(Path(folder).glob("checkpoint-*")))
