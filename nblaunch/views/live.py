"""The widget behind every live view: slots of HTML and chart data, each replaced as a whole."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from anywidget import AnyWidget
from traitlets import Bool, Dict, Float, List, Unicode

from nblaunch.compat.ipykernel import deferred_interrupts
from nblaunch.views.kernel import answer_during_waits

GREETINGS = ("hello", "ping")  # the actions that a widget answers by itself


def read_assets(*names: str) -> str:
    """The joined text of some files in the `static` folder."""
    folder = files("nblaunch.views") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


class LiveWidget(AnyWidget):  # type: ignore[misc]
    # One module, since a widget's code travels over the comm and can import no other file.
    _esm = read_assets(
        *("uPlot.iife.min.js", "patch.js", "connection.js", "plot.js", "charts.js", "logs.js"),
        *("notebook.js", "panel.js", "live.js"),
    )
    _css = read_assets("uPlot.min.css", "views.css", "memory.css", "live.css", "panel.css")

    layout = None  # it would be a second widget, with a comm of its own

    head = Unicode().tag(sync=True)
    notices = Unicode().tag(sync=True)
    reply = Unicode().tag(sync=True)  # to the last button that was pressed
    charts: List[dict[str, object]] = List().tag(sync=True)
    chart_menu: Dict[str, object] = Dict().tag(sync=True)  # what the charts' controls offer
    controls = Unicode().tag(sync=True)
    outputs = Unicode().tag(sync=True)
    picker = Unicode().tag(sync=True)
    search = Unicode().tag(sync=True)
    logs = Unicode().tag(sync=True)
    footer = Unicode().tag(sync=True)
    details = Unicode().tag(sync=True)

    comm_id = Unicode().tag(sync=True)
    as_of = Float().tag(sync=True)  # when the slots were last known to be right
    final = Bool(True).tag(sync=True)  # they stay right
    reopen = Unicode().tag(sync=True)  # how to get a live view, once this one is not
    polls = Bool().tag(sync=True)  # the page asks for updates, as it may miss those of a thread
    in_panel = Bool().tag(sync=True)  # it stands beside a panel's Launch button
    reveals = Bool().tag(sync=True)  # the page is to scroll to it
    static_output: Dict[str, str] = Dict().tag(sync=True)  # a MIME bundle
    static_output_id = Unicode().tag(sync=True)

    def __init__(self, lock: threading.RLock | None = None, **traits: object) -> None:
        """Whoever sets its traits from another thread holds `lock`."""
        comm_id, self._lock = uuid.uuid4().hex, lock or threading.RLock()
        super().__init__(model_id=comm_id, comm_id=comm_id, as_of=time.time(), **traits)
        answer_during_waits(self)
        self.on_msg(self._greet)

    def _greet(self, _: object, message: dict[str, Any], buffers: object) -> None:
        """A page says hello once it has drawn the widget. It may have missed updates till then."""
        if message["action"] == "hello":
            self.reveals = False
            if message["value"] != self.as_of:
                self.resend()
        if message["action"] in GREETINGS:
            self.send(f"done {message['action']}")

    @deferred_interrupts()
    def send_state(self, key: str | Iterable[str] | None = None) -> None:
        super().send_state(key)

    def resend(self) -> None:
        """Sends every slot again, but not the widget's code."""
        with self._lock:
            self.send_state([name for name in self.keys if not name.startswith("_")])
