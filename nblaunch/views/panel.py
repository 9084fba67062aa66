"""The panel: a launch's numbers as widgets, checked as they are typed."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as w

from nblaunch.client.job import Job, launch_job
from nblaunch.client.submission import Submission, submission_of
from nblaunch.client.viewer import Viewable
from nblaunch.errors import OptionError
from nblaunch.spec.estimate import Estimate
from nblaunch.spec.options import BATCH, LAYOUT, OWN, PARALLEL_SIZES, RATE, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, error
from nblaunch.spec.secrets import Masker
from nblaunch.views import cards, figures
from nblaunch.views.charts import Chart, chart_data
from nblaunch.views.controls import Control, DeviceControl, OptionControl, ParamControl, ProblemList
from nblaunch.views.details import plan_card
from nblaunch.views.form import PanelForm
from nblaunch.views.history import RunHistory
from nblaunch.views.kernel import answer_during_waits
from nblaunch.views.launch_bar import choices_row, line_row
from nblaunch.views.live import LiveWidget
from nblaunch.views.markup import Content, Html, join, message, tag
from nblaunch.views.memory_pane import MemoryPane
from nblaunch.views.monitor import Monitor
from nblaunch.views.panel_estimates import MemoryState, PanelEstimates
from nblaunch.views.panel_memory import PanelMemory
from nblaunch.views.static_output import StaticOutput
from nblaunch.views.view import error_text

DOUBLE_CLICK_INTERVAL = 0.5  # seconds
WITHOUT_WIDGETS = "The panel needs widgets and a kernel. Without widgets, launch with this line:"
_REOPEN = "Run its cell again: your choices return, and its jobs go on."
MEMORY = "Memory"
SECTIONS: dict[str, list[tuple[str, ...]]] = {
    BATCH: [("batch_size", "grad_accum", "global_batch_size", "seq_len")],
    RATE: [("schedule", "lr", "min_lr", "warmup"), ("steps", "epochs", "tokens")],
    LAYOUT: [("nproc", "nnodes", "strategy", "precision"), PARALLEL_SIZES],
}
# By cell. Its script may wait at a launcher call, until the cell runs again.
_LATEST: weakref.WeakValueDictionary[str, Submission] = weakref.WeakValueDictionary()


def panel(target: Any, args: Sequence[Any] = (), **options: Any) -> Panel:
    """Widgets that set up, check and launch what `launch()` takes. `.job` is the latest job."""
    return Panel(submission_of(target, args, {**options, "panel": True}))


class Panel(Viewable, w.VBox):  # type: ignore[misc]
    """The controls for a submission's options, a Launch button, and the latest job's view."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._memory = PanelMemory(submission)
        if self._memory.key:
            if earlier := _LATEST.get(self._memory.key):
                earlier.close()
            _LATEST[self._memory.key] = submission
        self._form = PanelForm(submission)
        self._memory.restore(self._form)
        self._restored = self._form.choices
        self._monitor: Monitor | None = None
        self._history: RunHistory | None = None
        self._lock = threading.RLock()  # handlers may run in a subshell's thread
        self._writing = False
        self._launched: Options | None = None
        self._launched_at = 0.0
        self._layout = w.Layout()  # shared, or each widget would open a comm for its own
        self._controls: list[Control] = []
        self._problem_lists: dict[str | None, ProblemList] = {}  # by control; None: the rest

        self._figures = {BATCH: self._html(), RATE: LiveWidget(), LAYOUT: self._html()}
        self._estimates = PanelEstimates(submission, self._show_problems_and_memory)
        self._estimated, self._pane = MemoryState(), MemoryPane()
        self._estimate_button = w.Button(description="Estimate", layout=self._layout)
        self._estimate_button.on_click(self._on_estimate)
        self._notice = self._html()
        self._line = LiveWidget(reopen=_REOPEN, in_panel=True)
        self._line.on_msg(self._on_message)
        self._static_output = StaticOutput(self._line)
        self._button = w.Button(description="Launch", button_style="primary", layout=self._layout)
        self._button.on_click(self._on_click)
        self._problem_lists[None] = ProblemList(self._apply_fix, self._layout)
        self._body = [
            self._notice,
            *self._sections(),
            self._problem_lists[None],
            self._box("launch", self._button, self._line),
        ]
        super().__init__(self._body)
        self.add_class("nbl-view").add_class("nbl-panel")
        self._show_jobs()
        self._refresh()
        if submission.spec.options.estimate:
            self._estimate_button.click()

    @property
    def job(self) -> Job | None:
        """The latest job, or None before the first Launch."""
        return self._monitor.job if self._monitor else None

    @property
    def line(self) -> str:
        """The magic that launches what the panel shows."""
        return self._form.line

    def launch(self) -> None:
        """Does what the Launch button does. It raises OptionError while the panel has an error."""
        with self._lock:
            form, shown = self._form, self._form.plan
            self._submission.renew()
            form.replan()  # files and free GPUs may have changed since the last edit
            self._refresh()
            if not form.ready:
                errors = (problem for problem in form.problems if problem.level == "error")
                raise OptionError(Masker()("\n".join(problem.message for problem in errors)))
            options, line, changes = form.options, self.line, _late_changes(shown, form.plan)
        search = self._estimates.search(options) if options.auto_batch_size else None
        with self._lock:  # which the search must not hold, or an edit would block the kernel
            job = launch_job(self._submission, replace(options, wait=False), search=search)
            if self._monitor:
                self._monitor.close()
            self._monitor = Monitor(job, preface=tag("div.output", tag("code", line)))
            self._monitor.use_static_output(self._static_output)
            self._notice.value = ""
            self._line.reply = changes
            self._launched, self._launched_at = options, time.monotonic()
            self._show_jobs()
            self._refresh()

    def estimate(self) -> Estimate:
        """Does what the Estimate button does, but blocks. It raises LaunchError if it cannot."""
        return self._estimates.estimate(self._form.options)

    def _on_click(self, _: object) -> None:
        with self._lock:
            again = self._launched == self._form.options
            if again and time.monotonic() - self._launched_at <= DOUBLE_CLICK_INTERVAL:
                return
            if self._form.options.auto_batch_size:
                self._launched_at, self._button.disabled = time.monotonic(), True
                _in_thread(self._launch_or_show_error)
            else:
                self._launch_or_show_error()

    def _launch_or_show_error(self) -> None:
        try:
            self.launch()
        except Exception as problem:  # raised from a button, it would be seen nowhere
            with self._lock:
                if self._form.ready and not self._estimated.explains(problem):
                    self._problem_lists[None].show([error(error_text(problem))])
                    answer_during_waits(self)

    def _on_estimate(self, _: object) -> None:
        if self._estimated.is_busy:
            self._estimates.cancel()
        else:
            _in_thread(self.estimate)

    def _on_message(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message["action"] == "reset":
            with self._lock:
                self._form.start_from(self._form.own)
                self._refresh()
            self._line.send("done reset")

    def _apply_fix(self, fix: Fix) -> None:
        with self._lock:
            self._form.apply(fix)
            self._refresh()

    def _use_settings(self, options: Options) -> None:
        with self._lock:
            self._form.use_settings(options)
            self._refresh()

    def _show_jobs(self) -> None:
        """The latest job's view, and below it all runs of the cell, if there are others."""
        if self._history:
            self._history.close()
        jobs = self._memory.jobs()
        has_others = any(job != self.job for job in jobs)
        self._history = RunHistory(jobs, self._use_settings) if has_others else None
        history = [self._history.root.add_class("nbl-history")] if self._history else []
        self.children = [*self._body, *([self._monitor.widget] if self._monitor else []), *history]

    def show(self) -> None:
        """Shows the panel under the running cell."""
        self._static_output.show_after(self)

    def __repr__(self) -> str:
        return f"{self.line}\n{self._form.plan or self._form.problems[-1]}"

    def _sections(self) -> Iterable[Any]:
        layout, gpus = self._layout, self._submission.gpus()
        for title, rows in SECTIONS.items():
            parts = [self._row([OptionControl(name, layout) for name in names]) for names in rows]
            if title == LAYOUT and gpus:
                parts.insert(0, self._row([DeviceControl(gpus, layout)], "devices"))
            note = "No GPU is visible here." if title == LAYOUT and not gpus else ""
            yield self._section(title, note, parts, self._figures[title])
        row = self._row([OptionControl("device_memory", layout)], extra=[self._estimate_button])
        yield self._section(MEMORY, "", [row], self._pane.widget).add_class("nbl-estimate")
        if params := self._form.params:
            row = self._row([ParamControl(key, value, layout) for key, value in params.items()])
            yield self._section(OWN, "", [row], self._html())

    def _section(self, title: str, note: str, rows: Sequence[Any], figure: Any) -> Any:
        heading = self._html(tag("p", tag("b", title), " ", tag("span.muted", note)))
        return self._box("section", self._box("fields", heading, *rows), figure)

    def _row(
        self, controls: Sequence[Control], css_class: str = "inputs", extra: Sequence[Any] = ()
    ) -> Any:
        problems = ProblemList(self._apply_fix, self._layout)
        for control in controls:
            self._controls.append(control)
            self._problem_lists[control.name] = problems
            for widget in control.widgets:
                widget.observe(lambda _, control=control: self._on_edit(control), "value")
        return self._box(css_class, *(part for c in controls for part in c.parts), *extra, problems)

    def _box(self, css_class: str, *children: Any) -> Any:
        return w.Box(children, layout=self._layout).add_class(f"nbl-{css_class}")

    def _html(self, content: Content = None) -> Any:
        return w.HTML(join(content), layout=self._layout)

    def _on_edit(self, control: Control) -> None:
        with self._lock:
            if not self._writing:
                control.read(self._form)
                self._refresh(typing=control)

    def _refresh(self, typing: Control | None = None) -> None:
        form, plan, problems = self._form, self._form.plan, self._form.problems
        invalid = {problem.option for problem in problems if problem.level == "error"}
        self._writing = True
        try:
            for control in self._controls:
                control.write(form, typing=control is typing)
                control.set_class("invalid", control.name in invalid)
        finally:
            self._writing = False
        self._memory.save(form.own, form.options)
        with self._line.hold_sync():
            self._line.as_of = time.time()
            self._line.head = line_row(self._submission, form)
            self._line.controls = join(choices_row(self._submission, form, self._choices_status()))
        if plan:
            self._draw_plan(plan)
        if not self._monitor:
            notice = self._submission.notice
            self._notice.value = notice and message("info", notice)
        self._show_problems_and_memory()

    def _show_problems_and_memory(self) -> None:
        """The estimates' thread calls it too, so it leaves alone what may be being typed."""
        with self._lock:
            form, lists = self._form, self._problem_lists
            plan = None if form.has_invalid_text else form.plan
            state = self._estimated = self._estimates.state(form.options, plan)
            problems = [*form.problems, *state.problems]
            for listed in set(lists.values()):
                listed.show([p for p in problems if lists.get(p.option, lists[None]) is listed])
            self._button.disabled = not form.ready or state.is_launching
            self._estimate_button.description = "Cancel" if state.is_busy else "Estimate"
            self._estimate_button.disabled = not (plan or state.is_busy)
            self._pane.show_state(state, self.job)
            answer_during_waits(self)
            if not self._monitor:
                line = tag("div.output", tag("code", form.line))
                card, (estimate, text) = (
                    plan_card(form.plan) if form.plan else "",
                    self._pane.static_content(),
                )
                html = tag("p.muted", WITHOUT_WIDGETS), line, card, estimate
                self._static_output.update(html, f"{self!r}\n{text}".rstrip())

    def _choices_status(self) -> str:
        if self._memory.error:
            return f"These choices cannot be saved ({self._memory.error}):"
        if self._form.choices == self._restored:
            return "Your earlier choices for this cell are restored:"
        return "Your choices, remembered for this cell:" if self._memory.key else "Your choices:"

    def _draw_plan(self, plan: Plan) -> None:
        is_launched = self._launched == self._form.options  # the job's own view then lists them
        changes = () if is_launched else plan.changes
        self._line.notices = cards.changes(changes, Masker(), "Launch will change:")
        self._figures[BATCH].value = figures.batch_formula(plan)
        self._figures[LAYOUT].value = figures.rank_map(plan)
        chart, widget = figures.lr_chart(plan), self._figures[RATE]
        with widget.hold_sync():
            widget.charts = chart_data([chart] if isinstance(chart, Chart) else [])
            widget.head = "" if isinstance(chart, Chart) else tag("p.muted", chart)


def _in_thread(work: Callable[[], object]) -> None:
    def run() -> None:
        with contextlib.suppress(Exception):  # the panel shows it, and a thread must not print
            work()

    threading.Thread(target=run, name="nblaunch-panel", daemon=True).start()


def _late_changes(shown: Plan | None, launched: Plan | None) -> Html:
    """Says which of the program's own values have changed since the panel showed them."""
    if not shown or not launched:
        return Html()
    old, new = ({**plan.constants, **plan.own, **plan.numbers()} for plan in (shown, launched))
    changes = [f"{k} {old[k]} → {v}" for k, v in new.items() if old.get(k, v) != v]
    text = f"The program has changed since the panel showed it. The job has {', '.join(changes)}."
    return message("warning", Masker()(text)) if changes else Html()
