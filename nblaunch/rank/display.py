"""Saves what a rank displays, by `display()` or `plt.show()`, for the job's view."""

import base64
import contextlib
import functools
import io
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from nblaunch.compat.stdlib import after_import
from nblaunch.store.events import Noticed, own_rank, report, run_folder
from nblaunch.store.losses import record_loss
from nblaunch.store.outputs import Bundle, Output, append_output

# The methods of IPython's display protocol. The rank's Python need not have IPython.
_METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
}
_IPYTHON_MODULES = ("IPython.core.display_functions", "IPython.core.display", "IPython.display")

CurrentStep = Callable[[], int | None]


def install(current_step: CurrentStep) -> Callable[..., Any]:
    """Returns the `display` that replaces IPython's."""

    def display(*objects: Any, raw: bool = False, display_id: Any = None, **_: Any) -> Any:
        print(*objects)
        for each in objects:
            if data := each if raw else rich_bundle(each):
                save(data, current_step())
        return SimpleNamespace(display=display, update=display) if display_id else None

    def replace_display(module: ModuleType) -> None:
        if "display" in vars(module):
            vars(module)["display"] = display

    for name in _IPYTHON_MODULES:
        after_import(name, replace_display)
    after_import("matplotlib.pyplot", functools.partial(_replace_show, current_step))
    return display


def save(data: Bundle, step: int | None, name: str = "") -> None:
    if run := run_folder():
        try:
            append_output(run, Output(own_rank(), step, data, name))
        except (OSError, TypeError) as error:
            if isinstance(error, OSError):
                record_loss(run, "outputs", error.errno)
            else:
                report(Noticed("data-lost", f"A displayed output could not be saved: {error}."))
            with contextlib.suppress(OSError):  # the log is on the same disk
                print(f"nblaunch: an output is lost: {error}", file=sys.stderr)


def rich_bundle(value: Any) -> Bundle | None:
    """The value's MIME bundle, or None if it has no form but text."""
    try:
        data = {} if isinstance(value, type) else _formats(value)
    except Exception as error:  # as in a notebook, this does not end the program
        print(f"nblaunch: cannot display a {type(value).__name__}: {error!r}", file=sys.stderr)
        return None
    if data.keys() <= {"text/plain"}:
        return None
    text = {k: base64.b64encode(v).decode() for k, v in data.items() if isinstance(v, bytes)}
    return {"text/plain": repr(value), **data, **text}


def _formats(value: Any) -> Bundle:
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        value.savefig(image := io.BytesIO(), format="png", bbox_inches="tight", dpi="figure")
        return {"image/png": image.getvalue()}
    data = dict(_call(value, "_repr_mimebundle_", include=None, exclude=None) or {})
    for kind, method in _METHODS.items():
        is_copy = kind == "image/jpeg" and "image/png" in data
        if kind not in data and not is_copy and (form := _call(value, method)) is not None:
            data[kind] = form
    return data


def _call(value: Any, method: str, **keywords: Any) -> Any:
    """It looks at the class, since some objects answer to every name."""
    result = getattr(value, method)(**keywords) if hasattr(type(value), method) else None
    return result[0] if isinstance(result, tuple) else result  # the rest is metadata


def _replace_show(current_step: CurrentStep, pyplot: Any) -> None:
    """`show` closes the figures, as in a notebook. A `savefig` after it still has the last one."""
    savefig = pyplot.savefig
    shown: list[Any] = []

    @functools.wraps(pyplot.show)
    def show(*_: Any, **__: Any) -> None:
        if numbers := pyplot.get_fignums():
            shown[:] = [pyplot.gcf()]
        for number in numbers:
            if data := rich_bundle(pyplot.figure(number)):
                save(data, current_step())
        pyplot.close("all")

    @functools.wraps(savefig)
    def save_current_or_shown(*args: Any, **keywords: Any) -> Any:
        has_none = shown and not pyplot.get_fignums()
        return (shown[0].savefig if has_none else savefig)(*args, **keywords)

    pyplot.show, pyplot.savefig = show, save_current_or_shown
