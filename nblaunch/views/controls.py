"""The panel's controls: each ties ipywidgets to one option of a form."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from nblaunch.errors import OptionError
from nblaunch.planning.machine import Gpu
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.problems import Fix, Problem
from nblaunch.spec.secrets import MASK, Masker, secrets_in
from nblaunch.views import units
from nblaunch.views.form import Form
from nblaunch.views.markup import tag

LABELS = {
    "batch_size": "Batch size",
    "grad_accum": "Accumulation",
    "global_batch_size": "Global batch",
    "seq_len": "Sequence length",
    "schedule": "Schedule",
    "lr": "Peak LR",
    "min_lr": "Floor LR",
    "warmup": "Warm-up",
    "steps": "Steps",
    "epochs": "Epochs",
    "tokens": "Tokens",
    "nproc": "Ranks per node",
    "nnodes": "Nodes",
    "strategy": "Strategy",
    "precision": "Precision",
    "tp": "Tensor (tp)",
    "pp": "Pipeline (pp)",
    "cp": "Context (cp)",
    "ep": "Expert (ep)",
}
NOT_SET = "not set"


class Control(ABC):
    """`name` is what a problem calls it."""

    def __init__(self, name: str, *widgets: Any) -> None:
        self.name = name
        self.widgets = widgets

    @abstractmethod
    def read(self, form: Form) -> None:
        """Put what the user entered into the form."""

    @abstractmethod
    def write(self, form: Form, typing: bool) -> None:
        """Show what the form holds, but leave alone what the user is `typing`."""

    def mark(self, look: str, on: bool) -> None:
        for widget in self.widgets:
            (widget.add_class if on else widget.remove_class)(f"nbl-{look}")


class Field(Control):
    """Text, so that it takes what the line takes (`1e5`, `10%`, `100B`) and can be left empty."""

    def __init__(self, name: str, layout: Any) -> None:
        option = OPTIONS[name]
        common = {"description": LABELS[name], "tooltip": f"{option.flag}: {option.help}"}
        if choices := option.kind.choices:
            options = [(NOT_SET, ""), *zip(choices, choices, strict=True)]
            self._widget = w.Dropdown(options=options, layout=layout, **common)
        else:
            self._widget = w.Text(layout=layout, **common)
        super().__init__(name, self._widget)

    def read(self, form: Form) -> None:
        form.choose(self.name, self._widget.value.strip() or None)

    def write(self, form: Form, typing: bool) -> None:
        if form.is_unreadable(self.name):
            return
        text, chosen = form.text(self.name), form.is_chosen(self.name)
        is_text = isinstance(self._widget, w.Text)
        with self._widget.hold_sync():
            self.mark("derived", not chosen)
            if is_text:
                self._widget.placeholder = "" if chosen else text
            if not (is_text and typing) and not (chosen and self._holds_choice(form)):
                self._widget.value = text

    def _holds_choice(self, form: Form) -> bool:
        """If so, the user's own spelling stays: `3e-4` is not turned into `0.0003`."""
        try:
            return bool(
                OPTIONS[self.name].read(self._widget.value) == getattr(form.options, self.name)
            )
        except OptionError:
            return False


class Devices(Control):
    """A box to tick for each GPU. With none ticked, the ranks run on the CPU."""

    def __init__(self, gpus: Sequence[Gpu], layout: Any) -> None:
        self._boxes = {
            gpu.index: w.Checkbox(description=_describe(gpu), indent=False, layout=layout)
            for gpu in gpus
        }
        super().__init__("devices", *self._boxes.values())

    def read(self, form: Form) -> None:
        ticked = [index for index, box in self._boxes.items() if box.value]
        form.choose("devices", None if len(ticked) == len(self._boxes) else ticked or "cpu")

    def write(self, form: Form, typing: bool) -> None:
        devices = form.options.devices
        for index, box in self._boxes.items():
            box.value = devices is None or (isinstance(devices, tuple) and index in devices)


def _describe(gpu: Gpu) -> str:
    free = "" if gpu.free_bytes is None else f"{units.size(gpu.free_bytes)} free of "
    return f"GPU {gpu.index} · {gpu.name} · {free}{units.size(gpu.total_bytes)}"


class Param(Control):
    """One `--set` value, in a control of its type. A list, a dict or None is edited as JSON."""

    def __init__(self, key: str, value: Any, layout: Any) -> None:
        self._key = key
        self._as_json = not _fits_a_control(value)
        common = {"description": key, "tooltip": f"--set {key}", "layout": layout}
        if secrets_in({key: value}):  # a widget's value would be sent to the page, and saved
            self._widget = w.Text(MASK, disabled=True, **common)
        elif self._as_json:
            self._widget = w.Text(json.dumps(value), **common)
        else:
            kind, more = _PARAM_CONTROLS[type(value)]
            self._widget = kind(value, **common, **more)
        super().__init__(f"params.{key}", self._widget)

    def read(self, form: Form) -> None:
        try:
            value = json.loads(self._widget.value) if self._as_json else self._widget.value
        except ValueError as problem:
            form.reject(self.name, f'{self._key} takes JSON, such as [1, 2] or "text": {problem}.')
        else:
            form.apply({"params": {self._key: value}})
            form.accept(self.name)

    def write(self, form: Form, typing: bool) -> None:
        """Nothing but the user changes it."""


_PARAM_CONTROLS: dict[type, tuple[Any, dict[str, Any]]] = {
    bool: (w.Checkbox, {"indent": False}),
    int: (w.IntText, {"continuous_update": True}),
    float: (w.FloatText, {"continuous_update": True}),
    str: (w.Text, {}),
}


def _fits_a_control(value: Any) -> bool:
    """A browser rounds an integer above 2**53, has no NaN in JSON, and edits one line of text."""
    if isinstance(value, str):
        return value.isprintable()
    return isinstance(value, int | float) and abs(value) <= 2**53


class Notes(w.Box):  # type: ignore[misc]
    """The problems of one row of controls, each with a button for each of its fixes."""

    def __init__(self, fix: Callable[[Fix], None], layout: Any) -> None:
        super().__init__(layout=layout, _dom_classes=["nbl-notes"])
        self._fix = fix
        self._problems: list[Problem] = []
        self._notes: list[Any] = []

    def show(self, problems: list[Problem]) -> None:
        if problems == self._problems:
            return
        old, self._problems = self._notes, problems
        self.children = self._notes = [self._note(problem) for problem in problems]
        for note in old:
            for child in note.children:
                child.style.close()
                child.close()
            note.close()

    def _note(self, problem: Problem) -> Any:
        children = [w.HTML(tag("p", Masker()(problem.message)), layout=self.layout)]
        for fix in problem.fixes:
            children.append(w.Button(description=fix.label, layout=self.layout))
            children[-1].on_click(lambda _, fix=fix: self._fix(fix))
        looks = ["nbl-notice", f"nbl-{problem.level}"]
        return w.Box(children, layout=self.layout, _dom_classes=looks)
