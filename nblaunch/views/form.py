"""The panel's state, without any widget: the options chosen so far, and their plan."""

import itertools
from dataclasses import replace
from typing import Any

from nblaunch.client.submission import Submission
from nblaunch.errors import LaunchError, OptionError
from nblaunch.spec.choices import (
    Choices,
    choices_between,
    option_texts,
    with_choices,
    without_secrets,
)
from nblaunch.spec.line import magic_line, magic_words
from nblaunch.spec.options import OPTIONS, TRAINING, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, Problem, error
from nblaunch.spec.secrets import mask_words
from nblaunch.views.panel_checks import panel_problems

MAX_CONSTANTS = 24
# The options that the controls set, besides `--set`.
CONTROLLED = (*TRAINING, "nproc", "num_processes", "nnodes", "devices", "device_memory")
_LENGTHS = ("steps", "epochs", "tokens")


class PanelForm:
    """The options follow from the latest text of each control, so no earlier key leaves a trace."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        # The options on the line.
        self.own = replace(submission.spec.options, panel=False, dry_run=False, estimate=False)
        self._invalid: dict[str, Problem] = {}  # by the name of the control
        self._plan_error: Problem | None = None
        self.plan: Plan | None = None
        self.start_from(self.own)

    def start_from(self, options: Options) -> None:
        self._start = self.options = options
        self._edits: dict[str, str | None] = {}  # the newest last
        self._invalid.clear()
        self.replan()

    def choose(self, key: str, text: str | None) -> None:
        """Sets one option, or one "params.K", from what its control holds. None unsets it."""
        try:
            with_choices(Options(), {key: text})
        except OptionError as problem:
            self.reject(key, str(problem))
        else:
            self._invalid.pop(key, None)
            self._edits.pop(key, None)
            self._edits[key] = text
            self.replan()

    def reject(self, key: str, message: str) -> None:
        """Records that a control holds an invalid value."""
        self._invalid[key] = error(message, key)
        self._edits.pop(key, None)
        self.replan()

    def apply(self, fix: Fix) -> None:
        self._start, self._edits = self.options.updated(fix.changes), {}
        self._invalid = {key: p for key, p in self._invalid.items() if key not in fix.changes}
        self.replan()

    def use_settings(self, other: Options) -> None:
        """Takes the values of the controls from another job's options."""
        choices = without_secrets(choices_between(self.own, other))
        controlled = (*CONTROLLED, "params")
        kept = {k: text for k, text in choices.items() if k.partition(".")[0] in controlled}
        self.start_from(with_choices(self.own, kept))

    def replan(self) -> None:
        options = self._start
        for key, text in self._edits.items():
            options = (
                with_choices(options, {key: text}) if "." in key else options.changed({key: text})
            )
        self.options = options
        try:
            self.plan, self._plan_error = self._submission.plan(options), None
        except LaunchError as problem:
            self.plan, self._plan_error = None, error(str(problem))

    def program_values(self) -> dict[str, str]:
        """The values in the code, the command and its files, as in `option_texts`."""
        try:
            plan = self._submission.plan(self.own.updated(dict.fromkeys(CONTROLLED)))
        except LaunchError:
            return {}
        return option_texts(Options(**plan.own | plan.numbers(), params=plan.constants))

    @property
    def choices(self) -> Choices:
        """How the options differ from those on the line."""
        return choices_between(self.own, self.options)

    @property
    def has_invalid_text(self) -> bool:
        return bool(self._invalid)

    def is_invalid(self, control: str) -> bool:
        return control in self._invalid

    def is_chosen(self, name: str) -> bool:
        return name in self.options.chosen()

    def text(self, name: str) -> str:
        """An option's value as text: the chosen one, or else the plan's, or else the code's own."""
        value = self.options.chosen().get(name, getattr(self.plan, name, None))
        if value is None and self.plan and not self._is_replaced(name):
            value = self.plan.own.get(name)
        return "" if value is None else OPTIONS[name].write(value)

    def hint(self, name: str) -> tuple[str, bool]:
        """How an option reaches the program, and whether that is in doubt."""
        plan = self.plan
        if not plan or name not in (plan.routes or ()):
            return "", False
        route, assumed = (plan.routes or {})[name], plan.assumed.get(name)
        default = "" if assumed is None else f"; assumed {OPTIONS[name].kind.write(assumed)}"
        return (f"via {route}{default}", False) if route else ("may have no effect", True)

    def _is_replaced(self, name: str) -> bool:
        """The code's own length no longer holds once another one is chosen."""
        return name in _LENGTHS and any(map(self.is_chosen, _LENGTHS))

    @property
    def params(self) -> dict[str, Any]:
        """The values for `--set`, and the program's other constants."""
        constants = self.plan.constants if self.plan else {}
        return dict(itertools.islice(constants.items(), MAX_CONSTANTS)) | self.options.params

    def own_param(self, key: str) -> Any:
        """The program's own value, if the line does not replace it."""
        return None if key in self.own.params or not self.plan else self.plan.constants.get(key)

    @property
    def problems(self) -> list[Problem]:
        plan = self.plan
        planned = (*plan.problems, *panel_problems(plan, self.options, self.own)) if plan else ()
        return [*self._invalid.values(), *filter(None, [self._plan_error]), *planned]

    @property
    def ready(self) -> bool:
        """Whether the job can be launched."""
        if self._invalid or not self.plan:
            return False
        return self.options.no_check or all(p.level != "error" for p in self.problems)

    @property
    def line(self) -> str:
        """The magic that launches the same job, with secrets masked."""
        spec = replace(self._submission.spec, options=self.options)
        return magic_line(mask_words(magic_words(spec)))
