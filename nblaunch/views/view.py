"""The base class of live views, and the thread that redraws them with little CPU."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from IPython import get_ipython

from nblaunch.compat.colab import in_colab
from nblaunch.compat.ipykernel import deferred_interrupts
from nblaunch.compat.widgets import observe_visibility
from nblaunch.errors import LaunchError
from nblaunch.spec.secrets import Masker
from nblaunch.store.records import Status
from nblaunch.system.waiting import wait_until
from nblaunch.views import units
from nblaunch.views.live import GREETINGS, LiveWidget
from nblaunch.views.markup import Content, Html, button, join, notice, tag
from nblaunch.views.static_output import StaticOutput

Slots = dict[str, object]  # values for the traits of a LiveWidget, by name
Action = Callable[[Any], Content]  # takes a control's value, and returns the reply to show
Query = Callable[[Any], None]  # changes only what is drawn, and runs between two draws

TICK = 0.1  # seconds
MAX_MESSAGES_PER_SECOND = 16  # from all views together
MAX_INTERVAL = 3.0  # seconds between two draws, however much CPU they take
STATIC_OUTPUT_INTERVAL = 5.0
SUMMARY_TIMEOUT = 3.0  # how long the end of a cell waits for an ended job's summary
HEARTBEAT = 5.0  # seconds; a page that hears nothing for much longer says that the view is old


@dataclass
class SlotDrawer:
    """A function that draws some of the widget's slots, and how often it may run."""

    draw: Callable[[], Slots]
    interval: float
    cpu_share: float = 0.005  # of one core; a function that costs more runs less often
    due: float = 0.0


class Followed(Protocol):
    """A job, or the points of a sweep."""

    @property
    def ended(self) -> bool: ...
    @property
    def settled(self) -> bool: ...
    def status(self) -> Status: ...


class View(ABC):
    """A widget that stays up to date. Each control has a function in `actions` or `queries`."""

    def __init__(
        self,
        drawers: Sequence[SlotDrawer],
        actions: Mapping[str, Action],
        queries: Mapping[str, Query],
    ) -> None:
        self._drawers, self._queries = drawers, queries
        self._actions = {"dismiss": lambda _: None, **actions}  # no reply replaces the last one
        self._lock = threading.RLock()
        self._static_output: StaticOutput | None = None
        self._static_output_due = 0.0
        self._visible = True  # until its output is cleared, or it is closed
        settled = self._settled()
        self._since_poll: set[str] = set()  # the slots that were sent since the page last polled
        slots = self._draw(everything=True)
        self._final = settled and not self.is_reading
        slots |= self._liveness()
        # Colab drops the binary data of the message that opens a widget, so there the slots follow.
        self.widget = LiveWidget(self._lock, **({"polls": True} if in_colab() else slots))
        self._send(slots)
        self.root = self.widget  # what is shown; a subclass may put a box around the widget
        self.widget.on_msg(self._on_message)
        observe_visibility(self.widget, self._on_visibility)
        TICKER.add(self)

    def jobs(self) -> Sequence[Followed]:
        """The jobs whose end makes the view final. A view that names none is never final."""
        return ()

    @abstractmethod
    def static_content(self) -> tuple[Content, str]:
        """The view as last drawn, for a saved notebook: as HTML, and as text."""

    @abstractmethod
    def source_code(self) -> str:
        """The Python that shows this view again."""

    def static_omissions(self) -> Iterable[str]:
        """What the static content leaves out, besides the controls."""
        return ()

    @property
    def is_reading(self) -> bool:
        """Whether it has more to read, even if its jobs have ended."""
        return False

    @property
    def needs_ticks(self) -> bool:
        return self._visible and not self._final

    def show(self) -> None:
        """Shows the view under the running cell."""
        output = StaticOutput(self.widget)
        with self._lock:
            self.use_static_output(output)
            output.show_after(self.root)

    def use_static_output(self, output: StaticOutput) -> None:
        """Keeps this static output up to date with the view."""
        with self._lock:
            self._static_output = output
            self._update_static_output()
            if self.needs_ticks and self.jobs() and (shell := get_ipython()):
                shell.events.register("post_run_cell", self._after_cell)

    def tick(self) -> int:
        """Redraws what is due, and returns the number of messages that this sent."""
        with self._lock:
            try:
                return self._redraw(everything=self._settled()) if self.needs_ticks else 0
            except Exception as error:  # the one thread must go on, and must not print
                text = f"This view cannot be updated. {error_text(error)}"
                return self._send({"reply": dismissible("error", tag("p", text))})

    def act(self, action: str, value: Any = None) -> None:
        """Runs a control's action, and shows its reply or its error."""
        self.widget.send("received")
        slots: Slots = {}
        try:
            if action in self._queries:
                with self._lock:
                    self._queries[action](value)
            else:
                slots["reply"] = join(self._actions[action](value))
            with self._lock:
                self._redraw(everything=True)
            TICKER.add(self)
        except Exception as error:
            slots["reply"] = dismissible("error", tag("p", error_text(error)))
        with self._lock:
            self._send(slots)
        self.widget.send(f"done {action}")

    def close(self) -> None:
        with self._lock:
            self._visible, self._static_output = False, None
            self.widget.close()

    def _settled(self) -> bool:
        jobs = self.jobs()
        return bool(jobs) and all(job.settled for job in jobs)

    def _redraw(self, everything: bool) -> int:
        settled = everything and self._settled()  # asked first, so that the last draw is complete
        slots = self._draw(everything)
        self._final = settled and not self.is_reading
        sent = self._send(slots | self._liveness())
        if everything or time.monotonic() >= self._static_output_due:
            sent += self._update_static_output()
        return sent

    def _liveness(self) -> Slots:
        return {"final": self._final, "reopen": f"{self.source_code()} gives the live view."}

    def _draw(self, everything: bool) -> Slots:
        slots: Slots = {}
        for drawer in self._drawers:
            now = time.monotonic()
            if everything:
                slots |= drawer.draw()
            elif now >= drawer.due:
                drawer.due, started = now + drawer.interval, time.thread_time()
                slots |= drawer.draw()
                pause = min((time.thread_time() - started) / drawer.cpu_share, MAX_INTERVAL)
                drawer.due = max(drawer.due, now + pause)
        return slots

    def _send(self, slots: Slots) -> int:
        changed = {name: new for name, new in slots.items() if getattr(self.widget, name) != new}
        if changed or time.time() - self.widget.as_of > HEARTBEAT:
            changed["as_of"] = time.time()
        self._since_poll.update(changed)
        if changed:
            with self.widget.hold_sync():
                for name, value in changed.items():
                    setattr(self.widget, name, value)
        return int(bool(changed))

    def _update_static_output(self) -> int:
        self._static_output_due = time.monotonic() + STATIC_OUTPUT_INTERVAL
        if not self._static_output:
            return 0
        html, text = self.static_content()
        note = self._static_note()
        if sent := self._static_output.update((html, tag("p.muted", note)), f"{text}\n{note}"):
            self._since_poll.add("static_output")
        return sent

    def _static_note(self) -> str:
        settled, omitted = self._settled(), " and ".join(self.static_omissions())
        ends = [job.status().ended for job in self.jobs() if settled]
        when = units.full_date(max(filter(None, ends), default=time.time()))
        sentences = (
            f"This is a snapshot of {when}{'' if settled else ', and may be out of date'}.",
            omitted and f"It leaves out {omitted}.",
            f"{self.source_code()} gives the live view.",
        )
        return " ".join(filter(None, sentences))

    def _after_cell(self, _: object) -> None:
        """Sends the final state during a cell: nbconvert and papermill record nothing else."""
        if self._visible:
            if not all(job.ended for job in self.jobs()):
                return
            wait_until(self._settled, SUMMARY_TIMEOUT)
            # If the tick sends nothing, the ticker was first, perhaps between two cells.
            if not self.tick() and self._static_output:
                self._static_output.send()
                self.widget.resend()
        get_ipython().events.unregister("post_run_cell", self._after_cell)

    def _on_visibility(self, visible: bool) -> None:
        self._visible = visible
        TICKER.add(self)

    def _on_message(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if message["action"] in GREETINGS:
            return
        if message["action"] == "poll":
            self._answer_poll()
        elif self.widget.polls:  # the page might miss what a thread sent
            self.act(**message)
        else:  # an action may take seconds, and the kernel is to stay free
            threading.Thread(target=self.act, kwargs=message, daemon=True).start()

    def _answer_poll(self) -> None:
        """Sends the latest changes again. Colab may drop what a thread sends while no cell runs."""
        with self._lock:
            slots, self._since_poll = self._since_poll, set()
            if "static_output" in slots and self._static_output:
                self._static_output.send()
            self.widget.send_state(slots - {"static_output"})
            self.widget.send("final" if self._final else "live")


class Ticker:
    """The one thread that ticks all views, in turn. It ends when no view needs ticks."""

    def __init__(self) -> None:
        self._views: deque[View] = deque()
        self._lock = threading.Lock()
        self._running = False

    @deferred_interrupts()
    def add(self, view: View) -> None:
        """Ticks the view for as long as it needs ticks."""
        with self._lock:
            if view.needs_ticks and view not in self._views:
                self._views.append(view)
            if self._views and not self._running:
                self._running = True
                threading.Thread(target=self._run, name="nblaunch-views", daemon=True).start()

    def _run(self) -> None:
        sent = 0
        while count := self._keep_active_views():
            time.sleep(max(TICK, sent / MAX_MESSAGES_PER_SECOND))
            for _ in range(count):
                with self._lock:
                    view = self._views[0]
                    self._views.rotate(-1)
                if sent := view.tick():
                    break

    def _keep_active_views(self) -> int:
        """Drops the views that need no ticks, and returns how many are left."""
        with self._lock:
            self._views = deque(view for view in self._views if view.needs_ticks)
            self._running = bool(self._views)
            return len(self._views)


TICKER = Ticker()


def dismissible(level: str, *content: Content) -> Html:
    """A notice with a Close button."""
    return notice(level, tag("div.row", tag("div.grow", *content), button("Close", "dismiss")))


def error_text(error: Exception) -> str:
    """An exception as a message for the user, with secrets masked."""
    return Masker()(str(error) if isinstance(error, LaunchError) else repr(error))
