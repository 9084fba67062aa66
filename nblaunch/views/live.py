"""The widget behind every live view: slots of HTML and chart data, each a whole snapshot."""

from __future__ import annotations

from importlib.resources import files

from anywidget import AnyWidget
from traitlets import Bool, Dict, Int, List, Unicode


def static(*names: str) -> str:
    """The text of some front-end files."""
    folder = files("nblaunch.views") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


class Live(AnyWidget):  # type: ignore[misc]
    # One module, since a widget's code travels over the comm and can import no other file.
    _esm = static("uPlot.iife.min.js", "patch.js", "charts.js", "still.js", "live.js")
    _css = static("uPlot.min.css", "views.css", "live.css", "panel.css")

    layout = None  # it would be a second widget, with a comm of its own
    _view_count = Int(0).tag(sync=True)  # the front end counts the places that show it

    head = Unicode().tag(sync=True)
    notices = Unicode().tag(sync=True)
    reply = Unicode().tag(sync=True)  # to the last button that was pressed
    charts: List[dict[str, object]] = List().tag(sync=True)
    controls = Unicode().tag(sync=True)
    picker = Unicode().tag(sync=True)
    logs = Unicode().tag(sync=True)
    details = Unicode().tag(sync=True)
    blocking = Bool().tag(sync=True)  # the kernel waits for this job, and hears no button
    still: Dict[str, str] = Dict().tag(sync=True)  # an output's data, by MIME type
    still_id = Unicode().tag(sync=True)

    def resend(self) -> None:
        self.send_state([name for name in self.keys if not name.startswith("_")])
