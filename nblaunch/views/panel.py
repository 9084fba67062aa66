"""The panel: a launch's numbers as widgets, checked as they are typed."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from nblaunch.client.display import Viewable
from nblaunch.client.drafts import Draft
from nblaunch.client.job import Job
from nblaunch.client.launching import draft_of
from nblaunch.spec.options import BATCH, LAYOUT, OWN, RATE, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, error
from nblaunch.spec.secrets import Masker
from nblaunch.views import cards, figures
from nblaunch.views.charts import chart_data
from nblaunch.views.controls import Control, Devices, Field, Notes, Param
from nblaunch.views.details import plan_card
from nblaunch.views.form import Form
from nblaunch.views.live import Live
from nblaunch.views.markup import Content, join, notice, tag
from nblaunch.views.monitor import Monitor
from nblaunch.views.still import Still
from nblaunch.views.view import explain

DOUBLE_CLICK = 0.5  # seconds
SECTIONS: dict[str, list[tuple[str, ...]]] = {
    BATCH: [("batch_size", "grad_accum", "global_batch_size", "seq_len")],
    RATE: [("schedule", "lr", "min_lr", "warmup"), ("steps", "epochs", "tokens")],
    LAYOUT: [("nproc", "nnodes", "strategy", "precision"), ("tp", "pp", "cp", "ep")],
}


def panel(target: Any, args: Sequence[Any] = (), **options: Any) -> Panel:
    """Widgets that set up, check and launch what `launch()` takes. `.job` is the latest job."""
    return Panel(draft_of(target, args, {**options, "panel": True}))


class Panel(Viewable, w.VBox):  # type: ignore[misc]
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._form = Form(draft)
        self._monitor: Monitor | None = None
        self._lock = threading.RLock()  # handlers may run in a subshell's thread
        self._writing = False
        self._launched: Options | None = None
        self._launched_at = 0.0
        self._shared = w.Layout()  # or each widget would open a comm for a layout of its own
        self._controls: list[Control] = []
        self._notes: dict[str | None, Notes] = {}  # by control; None takes the rest

        self._figures = {BATCH: self._html(), RATE: Live(), LAYOUT: self._html()}
        self._notice = self._html()
        self._line = Live()
        self._still = Still(self._line)
        self._launch = w.Button(description="Launch", button_style="primary", layout=self._shared)
        self._launch.on_click(self._on_click)
        self._notes[None] = Notes(self._fix, self._shared)
        self._body = [
            self._notice,
            *self._sections(),
            self._notes[None],
            self._box("launch", self._launch, self._line),
        ]
        super().__init__(self._body, _dom_classes=["nbl-view", "nbl-panel"])
        self._show()

    @property
    def job(self) -> Job | None:
        """The latest job, or None before the first Launch."""
        return self._monitor.job if self._monitor else None

    @property
    def line(self) -> str:
        """The magic that launches what the panel shows."""
        return self._form.line

    def launch(self) -> None:
        """Do what the Launch button does."""
        with self._lock:
            self._form.accept()  # files and free GPUs may have changed since the last edit
            self._show()
            if not self._form.ready:
                return
            try:
                job = self._draft.launch(replace(self._form.options, wait=False))
            except Exception as refusal:  # raised from a button, it would be seen nowhere
                self._notes[None].show([error(explain(refusal))])
                return
            if self._monitor:
                self._monitor.close()
            self._monitor = Monitor(job, preface=tag("div.output", tag("code", self.line)))
            self._monitor.keep_in(self._still)
            self._notice.value = ""
            self.children = [*self._body, self._monitor.widget]
            self._launched, self._launched_at = self._form.options, time.monotonic()

    def _on_click(self, _: object) -> None:
        with self._lock:
            again = self._launched == self._form.options
            if not again or time.monotonic() - self._launched_at > DOUBLE_CLICK:
                self.launch()

    def _fix(self, fix: Fix) -> None:
        with self._lock:
            self._form.apply(fix.changes)
            self._show()

    def show(self) -> None:
        """Show the panel under the running cell."""
        self._still.show_after(self)

    def __repr__(self) -> str:
        return f"{self.line}\n{self._form.plan or self._form.problems[-1]}"

    def _sections(self) -> Iterable[Any]:
        shared, gpus = self._shared, self._draft.gpus()
        for title, rows in SECTIONS.items():
            parts = [self._row([Field(name, shared) for name in names]) for names in rows]
            if title == LAYOUT and gpus:
                parts.insert(0, self._row([Devices(gpus, shared)], "devices"))
            note = "No GPU is visible here." if title == LAYOUT and not gpus else ""
            yield self._section(title, note, parts, self._figures[title])
        if params := self._form.options.params:
            row = self._row([Param(key, value, shared) for key, value in params.items()])
            yield self._section(OWN, "", [row], self._html())

    def _section(self, title: str, note: str, rows: Sequence[Any], figure: Any) -> Any:
        heading = self._html(tag("p", tag("b", title), " ", tag("span.muted", note)))
        return self._box("section", self._box("fields", heading, *rows), figure)

    def _row(self, controls: Sequence[Control], look: str = "inputs") -> Any:
        notes = Notes(self._fix, self._shared)
        for control in controls:
            self._controls.append(control)
            self._notes[control.name] = notes
            for widget in control.widgets:
                widget.observe(lambda _, control=control: self._on_edit(control), "value")
        return self._box(look, *(widget for c in controls for widget in c.widgets), notes)

    def _box(self, look: str, *children: Any) -> Any:
        return w.Box(children, layout=self._shared, _dom_classes=[f"nbl-{look}"])

    def _html(self, content: Content = None) -> Any:
        return w.HTML(join(content), layout=self._shared)

    def _on_edit(self, control: Control) -> None:
        with self._lock:
            if not self._writing:
                control.read(self._form)
                self._show(typing=control)

    def _show(self, typing: Control | None = None) -> None:
        form, plan, mask = self._form, self._form.plan, Masker()
        problems = form.problems
        at_fault = {problem.option for problem in problems if problem.level == "error"}
        self._writing = True
        try:
            for control in self._controls:
                control.write(form, typing=control is typing)
                control.mark("invalid", control.name in at_fault)
        finally:
            self._writing = False
        rest = self._notes[None]
        for notes in set(self._notes.values()):
            notes.show([p for p in problems if self._notes.get(p.option, rest) is notes])
        self._launch.disabled = not form.ready
        words = [tag("span.word", word) for word in re.split("(?<= )(?=-)", form.line)]
        copy = tag("button.button", "Copy", data_copy=form.line)
        self._line.head = tag("div.row", tag("code.grow", words), copy)
        if plan:
            self._draw(plan)
            self._line.notices = cards.changes(mask(str(change)) for change in plan.changes)
        if not self._monitor:
            said = self._draft.notice
            self._notice.value = said and notice("info", tag("p", said))
            picture = tag("div.output", tag("code", form.line)), plan_card(plan) if plan else ""
            self._still.update(picture, repr(self))

    def _draw(self, plan: Plan) -> None:
        self._figures[BATCH].value = figures.batch_sum(plan)
        self._figures[LAYOUT].value = figures.rank_map(plan)
        curve, rate = figures.rate_curve(plan), self._figures[RATE]
        with rate.hold_sync():
            rate.charts = chart_data([curve] if curve else [])
            rate.head = "" if curve else tag("p.muted", "Set a peak to see the curve.")
