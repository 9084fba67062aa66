"""What live views share: redrawing at a pace that leaves the CPU to the job, and buttons."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from IPython import get_ipython

from nblaunch.client.job import Job
from nblaunch.errors import LaunchError
from nblaunch.spec.secrets import Masker
from nblaunch.views.live import Live
from nblaunch.views.markup import Content, Html, button, join, notice, tag
from nblaunch.views.scene import settle
from nblaunch.views.still import Still
from nblaunch.views.ticker import TICKER

Slots = dict[str, Any]

LONGEST_REST = 3.0
STILL_PERIOD = 5.0
SETTLING = 3.0  # how long the end of a cell waits for an ended job's summary


@dataclass
class Part:
    """Some slots of the widget, drawn at most once a period."""

    draw: Callable[[], Slots]
    period: float
    share: float = 0.005  # of one core; a part that costs more is drawn less often
    due: float = 0.0


class View(ABC):
    """A subclass gives its parts, and a `do_<action>` method for each of its controls."""

    def __init__(self, *parts: Part) -> None:
        self._parts = parts
        self._lock = threading.RLock()
        self._still: Still | None = None
        self._still_due = 0.0
        self._abandoned = False  # its output was cleared, or it was closed
        self._final = self._settled()
        self.widget = Live(**self._draw(everything=True))
        self.widget.on_msg(self._on_message)
        self.widget.observe(self._on_count, "_view_count")
        self._wake()

    @abstractmethod
    def subjects(self) -> Sequence[Job] | None:
        """The jobs with whose end the view is final. None if it never is."""

    @abstractmethod
    def picture(self) -> tuple[Content, str]:
        """The view as last drawn, for a saved notebook: as HTML, and as text."""

    @property
    def needs_ticks(self) -> bool:
        return not (self._final or self._abandoned)

    def root(self) -> Any:
        """The widget to show: the view's own, or a box around it."""
        return self.widget

    def show(self) -> None:
        """Show the view under the running cell."""
        still = Still(self.widget)
        with self._lock:
            self.keep_in(still)
            still.show_after(self.root())

    def keep_in(self, still: Still) -> None:
        """From now on, keep this still up to date."""
        with self._lock:
            self._still = still
            self._update_still()
            if self.needs_ticks and self.subjects() and (shell := get_ipython()):
                shell.events.register("post_run_cell", self._after_cell)

    def tick(self) -> int:
        with self._lock:
            try:
                return self._redraw(everything=self._settled()) if self.needs_ticks else 0
            except Exception as error:  # the one thread must go on, and must not print
                text = f"This view cannot be updated. {explain(error)}"
                return self._send({"reply": dismissible("error", tag("p", text))})

    def act(self, action: str, value: Any = None) -> None:
        """Do what a control asks, and show the answer or the error."""
        self.widget.send("heard")
        try:
            reply = join(getattr(self, f"do_{action}")(value))
            with self._lock:
                self._redraw(everything=True)
            self._wake()
        except Exception as error:
            reply = dismissible("error", tag("p", explain(error)))
        with self._lock:
            self._send({"reply": reply})
        self.widget.send("done")

    def close(self) -> None:
        with self._lock:
            self._abandoned, self._still = True, None
            self.widget.close()

    def do_dismiss(self, _: None) -> None:
        self._send({"reply": ""})

    def _settled(self) -> bool:
        jobs = self.subjects()
        return jobs is not None and all(job.settled for job in jobs)

    def _redraw(self, everything: bool) -> int:
        settled = everything and self._settled()  # asked first, so that the last picture is whole
        sent = self._send(self._draw(everything))
        if everything or time.monotonic() >= self._still_due:
            sent += self._update_still()
        self._final = settled
        return sent

    def _draw(self, everything: bool) -> Slots:
        slots: Slots = {}
        for part in self._parts:
            now = time.monotonic()
            if everything:
                slots |= part.draw()
            elif now >= part.due:
                part.due, started = now + part.period, time.thread_time()
                slots |= part.draw()
                rest = min((time.thread_time() - started) / part.share, LONGEST_REST)
                part.due = max(part.due, now + rest)
        return slots

    def _send(self, slots: Slots) -> int:
        changed = {name: new for name, new in slots.items() if getattr(self.widget, name) != new}
        if changed:
            with self.widget.hold_sync():
                for name, value in changed.items():
                    setattr(self.widget, name, value)
        return int(bool(changed))

    def _update_still(self) -> int:
        self._still_due = time.monotonic() + STILL_PERIOD
        return self._still.update(*self.picture()) if self._still else 0

    def _wake(self) -> None:
        if self.needs_ticks:
            TICKER.add(self)

    def _after_cell(self, _: object) -> None:
        """nbconvert and papermill hear only what is sent while a cell runs, so end within one."""
        jobs = self.subjects() or ()
        if not self._abandoned:
            if not all(job.ended for job in jobs):
                return
            settle(jobs, SETTLING)
            if not self.tick() and self._still:  # the ticker was first, perhaps between two cells
                self._still.publish()
                self.widget.resend()
        get_ipython().events.unregister("post_run_cell", self._after_cell)

    def _on_count(self, change: Any) -> None:
        self._abandoned = change.new <= 0
        self._wake()

    def _on_message(self, _: object, message: dict[str, Any], buffers: object) -> None:
        # An action may take seconds, and the kernel is to stay free.
        threading.Thread(target=self.act, kwargs=message, daemon=True).start()


def dismissible(level: str, *content: Content) -> Html:
    return notice(level, tag("div.row", tag("div.grow", *content), button("Close", "dismiss")))


def explain(error: Exception) -> str:
    return Masker()(str(error) if isinstance(error, LaunchError) else repr(error))
