"""The panel's controls: each ties ipywidgets to one option of a form."""

import contextlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import ipywidgets as w

from nblaunch.compat.widgets import set_tooltip
from nblaunch.errors import OptionError
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.problems import Fix, Problem
from nblaunch.spec.secrets import MASK, Masker, secrets_in
from nblaunch.spec.sizes import format_size
from nblaunch.spec.values import write_literal
from nblaunch.system.nvml import Gpu
from nblaunch.views.form import PanelForm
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
    "device_memory": "Device memory",
    "strategy": "Strategy",
    "precision": "Precision",
    "tp": "Tensor (tp)",
    "pp": "Pipeline (pp)",
    "cp": "Context (cp)",
    "ep": "Expert (ep)",
}
NOT_SET = "not set"


class Control(ABC):
    """The widgets for one option. `name` is the `option` of the problems that concern it."""

    def __init__(self, name: str, *widgets: Any) -> None:
        self.name = name
        self.widgets = widgets
        self.parts = widgets  # what the panel shows

    @abstractmethod
    def read(self, form: PanelForm) -> None:
        """Puts what the user entered into the form."""

    @abstractmethod
    def write(self, form: PanelForm, typing: bool) -> None:
        """Shows the form's value, but does not replace text that the user is `typing`."""

    def set_class(self, name: str, on: bool) -> None:
        for widget in self.widgets:
            (widget.add_class if on else widget.remove_class)(f"nbl-{name}")


class OptionControl(Control):
    """A dropdown, or a text box that accepts what the launch line does (`1e5`, `10%`, `100B`)."""

    def __init__(self, name: str, layout: Any) -> None:
        option = OPTIONS[name]
        common = {"description": LABELS[name], "layout": layout}
        if choices := option.kind.choices:
            options = [(NOT_SET, ""), *zip(choices, choices, strict=True)]
            self._widget = w.Dropdown(options=options, **common)
        else:
            self._widget = w.Text(**common)
        set_tooltip(self._widget, f"{option.flag}: {option.help}")
        super().__init__(name, self._widget)
        self._hint = w.HTML(layout=layout)
        self.parts = (w.Box([self._widget, self._hint], layout=layout).add_class("nbl-field"),)

    def read(self, form: PanelForm) -> None:
        form.choose(self.name, self._widget.value.strip() or None)

    def write(self, form: PanelForm, typing: bool) -> None:
        if form.is_invalid(self.name):
            return
        hint, in_doubt = form.hint(self.name)
        style = "span.hint.doubt" if in_doubt and form.is_chosen(self.name) else "span.hint"
        self._hint.value = tag(style, hint)
        text, chosen = form.text(self.name), form.is_chosen(self.name)
        with self._widget.hold_sync():
            self.set_class("derived", not chosen)
            if isinstance(self._widget, w.Dropdown):
                self._widget.value = text
                return
            # A derived value is only a placeholder, so it can never mix with what is typed.
            self._widget.placeholder = "" if chosen else text
            if not typing and not (chosen and self._holds_choice(form)):
                self._widget.value = text if chosen else ""

    def _holds_choice(self, form: PanelForm) -> bool:
        """Whether the text already means the chosen value, so that `3e-4` can stay as typed."""
        try:
            typed = OPTIONS[self.name].read(self._widget.value)
            return bool(typed == form.options.chosen().get(self.name))
        except OptionError:
            return False


class DeviceControl(Control):
    """A checkbox for each GPU. With none checked, the ranks run on the CPU."""

    def __init__(self, gpus: Sequence[Gpu], layout: Any) -> None:
        self._boxes = {
            gpu.index: w.Checkbox(description=_describe(gpu), indent=False, layout=layout)
            for gpu in gpus
        }
        super().__init__("devices", *self._boxes.values())

    def read(self, form: PanelForm) -> None:
        checked = [str(index) for index, box in self._boxes.items() if box.value]
        is_all = len(checked) == len(self._boxes)
        form.choose("devices", None if is_all else ",".join(checked) or "cpu")

    def write(self, form: PanelForm, typing: bool) -> None:
        devices = form.options.devices
        for index, box in self._boxes.items():
            box.value = devices is None or (isinstance(devices, tuple) and index in devices)


def _describe(gpu: Gpu) -> str:
    free = "" if gpu.free_bytes is None else f"{format_size(gpu.free_bytes)} free of "
    return f"GPU {gpu.index} · {gpu.name} · {free}{format_size(gpu.total_bytes)}"


class ParamControl(Control):
    """One `--set` value: a checkbox, or text that is read as a number, a string or JSON."""

    def __init__(self, key: str, value: Any, layout: Any) -> None:
        self._key, self._first = key, value
        self._is_secret = bool(secrets_in({key: value}))
        common = {"description": key, "layout": layout}
        if self._is_secret:  # a widget's value would be sent to the page, and saved
            self._widget = w.Text(MASK, disabled=True, **common)
        elif isinstance(value, bool):
            self._widget = w.Checkbox(value, indent=False, **common)
        else:
            self._widget = w.Text(self._text(value), **common)
        set_tooltip(self._widget, f"--set {key}")
        super().__init__(f"params.{key}", self._widget)

    def read(self, form: PanelForm) -> None:
        try:
            text = write_literal(self._value())
        except ValueError:
            is_number = type(self._first) in (int, float)
            expects = "a number, such as 8, 0.5 or 1e-3" if is_number else 'JSON, such as [1, "a"]'
            form.reject(self.name, f"{self._key} takes {expects}, not {self._widget.value!r}.")
        else:
            own = form.own_param(self._key)
            form.choose(self.name, None if own is not None and text == write_literal(own) else text)

    def write(self, form: PanelForm, typing: bool) -> None:
        if typing or self._is_secret or form.is_invalid(self.name) or self._key not in form.params:
            return
        value = form.params[self._key]
        with contextlib.suppress(ValueError):
            if write_literal(self._value()) == write_literal(value):
                return
        is_checkbox = isinstance(self._widget, w.Checkbox)
        self._widget.value = bool(value) if is_checkbox else self._text(value)

    def _text(self, value: Any) -> str:
        return value if _is_line(self._first) and _is_line(value) else json.dumps(value)

    def _value(self) -> Any:
        typed = self._widget.value
        if isinstance(typed, bool) or _is_line(self._first):
            return typed
        if type(self._first) not in (int, float):
            return json.loads(typed)
        if not math.isfinite(number := float(typed)):
            return json.loads(typed)  # it takes NaN and Infinity as Python writes them
        return int(Decimal(typed)) if type(self._first) is int and number.is_integer() else number


def _is_line(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


class ProblemList(w.Box):  # type: ignore[misc]
    """The problems of one row of controls, each with a button for each of its fixes."""

    children: Sequence[Any]

    def __init__(self, apply_fix: Callable[[Fix], None], layout: Any) -> None:
        super().__init__(layout=layout)
        self.add_class("nbl-notes")
        self._apply_fix = apply_fix
        self._problems: list[Problem] = []

    def show(self, problems: list[Problem]) -> None:
        if problems == self._problems:
            return
        old, self._problems = self.children, problems
        self.children = [self._box(problem) for problem in problems]
        for box in old:
            for child in box.children:
                child.style.close()
                child.close()
            box.close()

    def _box(self, problem: Problem) -> Any:
        children = [w.HTML(tag("p", Masker()(problem.message)), layout=self.layout)]
        for fix in problem.fixes:
            children.append(w.Button(description=fix.label, layout=self.layout))
            children[-1].on_click(lambda _, fix=fix: self._apply_fix(fix))
        box = w.Box(children, layout=self.layout)
        return box.add_class("nbl-notice").add_class(f"nbl-{problem.level}")
