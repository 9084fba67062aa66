"""The live view of one job."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nblaunch.client.job import Job
from nblaunch.spec.options import OPTIONS
from nblaunch.store.events import Life, Ranks
from nblaunch.store.records import Mark, Series
from nblaunch.views import cards, details, units
from nblaunch.views.charts import Chart, Curve, chart_data, chart_images
from nblaunch.views.logs import LogPane, picker
from nblaunch.views.markup import Content, Html, button, fold, join, notice, tag
from nblaunch.views.scene import Scene
from nblaunch.views.text import job_text
from nblaunch.views.view import Part, Slots, View, dismissible

FIRST_CHARTS = 7  # one large, and two rows of small ones; the rest are drawn on request
MOST_MARKS = 20
STILL_LINES = 20


class Monitor(View):
    """`preface` goes above the picture in a saved notebook."""

    def __init__(self, job: Job, preface: Content = None) -> None:
        self._preface = preface
        self.first = job  # `job` moves on when a button reruns it
        self._turn_to(job)
        super().__init__(
            Part(self._draw_standing, 0.25, share=0.008),
            Part(self._draw_ranks, 1.0),
            Part(self._draw_logs, 0.0, share=0.03),
        )

    def subjects(self) -> list[Job]:
        return [self.job]

    def picture(self) -> tuple[Content, str]:
        scene, lines = self._scene, self._pane.html(STILL_LINES)
        html = join(
            self._preface,
            cards.head(scene, live=False),
            cards.notices(scene),
            chart_images(self._charts()[:FIRST_CHARTS]),
            lines and tag("div.output", lines),
            self._history,
        )
        return html, job_text(scene, self._pane, clock=False)

    def _turn_to(self, job: Job) -> None:
        self.job = job
        self._scene = Scene.of(job)
        self._pane = LogPane(job)
        self._lives: list[Life] = []
        self._earlier = list(job.earlier)
        self._history = Html()
        self._all_charts = False
        self._drawn: dict[str, object] = {}

    def _is_new(self, slot: str, *inputs: object) -> bool:
        """Whether a slot's inputs differ from those that it was last drawn from."""
        old, self._drawn[slot] = self._drawn.get(slot), inputs
        return old != inputs

    def _draw_standing(self) -> Slots:
        """Together, so that the head and the charts give the same last values."""
        self._scene = Scene.of(self.job)
        return self._draw_head() | self._draw_charts()

    def _draw_head(self) -> Slots:
        scene = self._scene
        self._earlier = [job for job in self._earlier if not job.ended]
        stacks = scene.status.state == "running" and button("Stacks", "stacks")
        failure = scene.status.failure
        resume = _can_resume(scene) and button("Resume", "resume", look="primary")
        remedies = join(cards.retry_button(failure), resume)
        clear_up = scene.status.state == "lost" and button("End leftover ranks", "clear_up")
        buttons = (
            join(stacks, cards.stop_button(scene))
            if scene.alive
            else join(clear_up, not failure and resume)
        )
        return {
            "head": cards.head(scene, buttons),
            "notices": join(cards.notices(scene, remedies), self._relatives()),
        }

    def _relatives(self) -> Iterator[Html]:
        if self.job is not self.first:
            attach = tag("code", f'nblaunch.attach("{self.job.id}")')
            yield notice("info", tag("p", "This is a new job. ", attach, " gives it to your code."))
        for job in self._earlier:
            text = f"An earlier run of this cell, {job.mask(job.id)}, is still {job.state}."
            stop = button("Stop it", "stop_earlier", job.id)
            yield notice("warning", tag("div.row", tag("p.grow", text), stop))

    def _draw_ranks(self) -> Slots:
        scene, ranks = self._scene, self.job.ranks()
        lives = self._lives = ranks.latest()
        places = ("id", self.job.id), ("run folder", str(self.job.dir))
        self._history = join(
            details.attempts(scene, ranks), fold("Plan", details.facts(scene.plan, *places))
        )
        steerable = scene.alive and any(life.last("steerable") for life in lives)
        slots: Slots = {
            "controls": join(self._more_charts(), steerable and _steering(scene, ranks)),
            "details": join(scene.alive and details.usage(self.job.run.nodes()), self._history),
        }
        if self._is_new("picker", [life.rank for life in lives], self._pane.choice):
            slots["picker"] = picker(lives, self._pane.choice)
        return slots

    def _more_charts(self) -> Content:
        summary = self._scene.summary
        hidden, beyond = len(summary.series) - FIRST_CHARTS, summary.more_names
        label = "Fewer charts" if self._all_charts else f"{hidden} more charts"
        rest = beyond and f"{beyond:,} more metrics have no chart; job.metrics() has them."
        return hidden > 0 and tag("div.row", button(label, "more"), tag("span.muted", rest or ""))

    def _charts(self) -> list[Chart]:
        scene = self._scene
        marks = [Mark(m.step, scene.label(m.label)) for m in scene.summary.marks[-MOST_MARKS:]]
        shown = scene.summary.series[: None if self._all_charts else FIRST_CHARTS]
        bare = [Mark(mark.step, "") for mark in marks]  # a small chart has no room for labels
        return [_chart(scene, s, bare if index else marks) for index, s in enumerate(shown)]

    def _draw_charts(self) -> Slots:
        summary = self._scene.summary
        if self._is_new("charts", summary.series, summary.marks, self._all_charts):
            return {"charts": chart_data(self._charts())}
        return {}

    def _draw_logs(self) -> Slots:
        grown = self._pane.refresh(self._scene.launcher_matters)
        if self._is_new("logs", self._pane, self._scene.alive) or grown:
            empty = "No output yet." if self._scene.alive else "No output."
            return {"logs": self._pane.html() or tag("p.muted", empty)}
        return {}

    def do_stop(self, _: str) -> None:
        self.job.request_stop()

    def do_clear_up(self, _: None) -> Content:
        self.job.stop()
        return dismissible("info", tag("p", "No process of this job is left on this host."))

    def do_stop_earlier(self, job_id: str) -> None:
        for job in self._earlier:
            if job.id == job_id:
                job.request_stop()

    def do_stacks(self, _: None) -> Content:
        stacks = {rank: self.job.mask(text) for rank, text in self.job.stacks().items()}
        return dismissible("info", cards.stacks(stacks))

    def do_set_lr(self, text: str) -> Content:
        lr = OPTIONS["lr"].read(text)
        self.job.set(lr=lr)
        return dismissible("info", tag("p", f"The peak learning rate changes to {lr:g}."))

    def do_retry(self, _: None) -> None:
        if failure := self._scene.status.failure:
            self._rerun(**failure.retry)

    def do_resume(self, _: None) -> None:
        self._rerun(resume=True)

    def _rerun(self, **options: object) -> None:
        job = self.job.rerun(**options)
        with self._lock:
            self._turn_to(job)

    def do_logs(self, choice: str) -> None:
        self._pane = LogPane(self.job, choice, self._lives)

    def do_more(self, _: None) -> None:
        self._all_charts = not self._all_charts


def _chart(scene: Scene, series: Series, marks: list[Mark]) -> Chart:
    if series.first_bad_step is not None:
        marks = [*marks, Mark(series.first_bad_step, "NaN or inf")]
    curve = Curve(series.steps, series.values)
    return Chart(scene.label(series.name), [curve], units.number(series.last), marks)


def _steering(scene: Scene, ranks: Ranks) -> Html:
    change = max(ranks.events("changed"), key=lambda event: event["time"], default=None)
    peak = change["values"].get("lr") if change else scene.plan.lr
    hint = None if peak is None else units.number(peak)
    field = tag("label", "Peak learning rate ", tag("input", size=8, placeholder=hint))
    return tag("form.row", field, tag("button.button.plain", "Set"), data_action="set_lr")


def _can_resume(scene: Scene) -> bool:
    """Whether the job ended early with a checkpoint: `cfg.save`'s, or Trainer's."""
    if scene.alive or scene.status.state == "succeeded":
        return False
    ranks, folder = scene.job.ranks(), scene.plan.output_dir
    ours = any(ranks.events("saved")) or any(ranks.events("restored"))
    return ours or (folder is not None and any(Path(folder).glob("checkpoint-*")))
