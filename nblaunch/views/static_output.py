"""The static HTML and text that a saved notebook shows in place of a widget."""

import os
from collections.abc import Mapping
from typing import Any

from IPython import get_ipython
from IPython.display import display

from nblaunch.compat.ipykernel import cell_header, deferred_interrupts, output_of_a_cell
from nblaunch.views.live import LiveWidget, read_assets
from nblaunch.views.markup import Content, Html, tag, utf8_safe

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_STYLE = tag("style", Html(" ".join(read_assets("views.css", "memory.css").split())))


def bundle(html: Content, text: str, classes: str = "") -> dict[str, str]:
    """The MIME bundle of an output that needs no kernel."""
    # Without the `_ignore` classes, Jupyter would typeset what lies between two `$`.
    classes = f"nbl-view tex2jax_ignore mathjax_ignore {classes}"
    return {
        "text/html": tag("div", _STYLE, html, **{"class": classes}),
        "text/plain": utf8_safe(text),
    }


@deferred_interrupts()
def publish(data: Mapping[str, object], **options: object) -> None:
    """Displays a MIME bundle. Views display only through this, which is safe to interrupt."""
    display(data, raw=True, **options)


class StaticOutput:
    """An output of its own, right after the widget's. Whichever of the two works hides the other.

    One output with both would not do: JupyterLab prefers the widget even when it has no kernel,
    and rebuilds the widget each time that the output is updated. The output has no metadata, since
    VS Code rebuilds all of a cell's outputs when an update changes that.
    """

    def __init__(self, widget: LiveWidget) -> None:
        self._widget = widget  # its JavaScript updates the output after the page is reloaded
        self._id = widget.static_output_id = f"nbl-still-{os.urandom(6).hex()}"
        self._data: dict[str, str] = {}
        self._shown = False
        self._cell: dict[str, Any] | None = None  # the header of the request that showed it

    def show_after(self, widget: Any) -> None:
        """Displays a widget under the running cell, and then this output."""
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        # In Colab, anywidget's metadata names the widget manager that can load it. A box that
        # holds an anywidget needs that too.
        _, metadata = self._widget._repr_mimebundle_()
        publish({_WIDGET_VIEW: view, "text/plain": ""}, metadata=metadata)
        publish(self._data, display_id=self._id)
        self._shown, self._cell = True, cell_header(get_ipython())

    def update(self, html: Content, text: str) -> int:
        """Replaces the content, and returns the number of messages that this sent."""
        old, self._data = self._data, bundle(html, text, f"nbl-still {self._id}")
        return 0 if self._data == old else self.send()

    def send(self) -> int:
        """Sends the content even if it is unchanged, and returns the number of messages."""
        if not self._shown:
            return 0
        with output_of_a_cell(get_ipython(), self._cell):
            publish(self._data, display_id=self._id, update=True)
        self._widget.static_output = self._data
        return 2
