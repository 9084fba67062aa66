"""The static picture that a saved notebook shows in place of a widget."""

from __future__ import annotations

import os
from typing import Any

from IPython.display import display

from nblaunch.views.live import Live, static
from nblaunch.views.markup import Content, Html, sendable, tag

_STYLE = tag("style", Html(" ".join(static("views.css").split())))


def bundle(picture: Content, text: str, classes: str = "") -> dict[str, str]:
    """An output that needs no kernel. Jupyter would typeset what lies between two `$`."""
    classes = f"nbl-view tex2jax_ignore mathjax_ignore {classes}"
    return {
        "text/html": tag("div", _STYLE, picture, **{"class": classes}),
        "text/plain": sendable(text),
    }


class Still:
    """An output of its own, right after the widget's. Whichever of the two works hides the other.

    One output with both would not do: JupyterLab prefers the widget even when it has no kernel,
    and builds the widget anew each time that the output is updated.
    """

    def __init__(self, carrier: Live) -> None:
        self._carrier = carrier  # its front end updates the output once a reload has cut us off
        self._id = carrier.still_id = f"nbl-still-{os.urandom(6).hex()}"
        self._data: dict[str, str] = {}
        self._shown = False

    def show_after(self, widget: Any) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True)
        display(self._data, raw=True, display_id=self._id)
        self._shown = True

    def update(self, picture: Content, text: str) -> int:
        """Replace the picture, and give the number of messages that this sent."""
        data = bundle(picture, text, f"nbl-still {self._id}")
        if data == self._data:
            return 0
        self._data = data
        return self.publish()

    def publish(self) -> int:
        if not self._shown:
            return 0
        display(self._data, raw=True, display_id=self._id, update=True)
        self._carrier.still = self._data
        return 2
