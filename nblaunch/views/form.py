"""What the panel's user has chosen so far, and the plan that follows. It has no widget in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nblaunch.client.drafts import Draft
from nblaunch.errors import LaunchError, OptionError
from nblaunch.spec.line import magic_line, magic_words
from nblaunch.spec.options import OPTIONS
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Problem, error
from nblaunch.spec.secrets import mask_words

# Setting an option unsets the one that it would contradict. Batch size is never the one to give
# way, since it is what has to fit in memory.
_BATCH = {"batch_size", "grad_accum", "global_batch_size"}
_GIVES_WAY = {
    "batch_size": "grad_accum",
    "grad_accum": "global_batch_size",
    "global_batch_size": "grad_accum",
    "steps": "tokens",
    "tokens": "steps",
    "nproc": "num_processes",
}


class Form:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._unreadable: dict[str, Problem] = {}  # by control
        self._refusal: Problem | None = None
        self.options = replace(draft.spec.options, panel=False, dry_run=False)
        self.plan: Plan | None = None
        self._replan()

    def choose(self, name: str, value: Any) -> None:
        """Set one option from what its control holds. None unsets it."""
        try:
            options = self.options.updated({name: value})
        except OptionError as problem:
            self.reject(name, str(problem))
            return
        chosen, other = options.chosen().keys(), _GIVES_WAY.get(name)
        if other and name in chosen and (name not in _BATCH or chosen >= _BATCH):
            options = options.updated({other: None})
        self.options = options
        self.accept(name)

    def apply(self, changes: Mapping[str, Any]) -> None:
        """Set several options at once, as a fix does."""
        self.options = self.options.updated(changes)
        self.accept(*changes)

    def reject(self, control: str, message: str) -> None:
        self._unreadable[control] = error(message, control)

    def accept(self, *controls: str) -> None:
        for control in controls:
            self._unreadable.pop(control, None)
        self._replan()

    def is_unreadable(self, control: str) -> bool:
        return control in self._unreadable

    def is_chosen(self, name: str) -> bool:
        return getattr(self.options, name) is not None

    def text(self, name: str) -> str:
        """An option as chosen, or else as the plan has it."""
        value = getattr(self.options if self.is_chosen(name) else self.plan, name, None)
        return "" if value is None else OPTIONS[name].kind.write(value)

    @property
    def problems(self) -> list[Problem]:
        planned = self.plan.problems if self.plan else ()
        return [*self._unreadable.values(), *filter(None, [self._refusal]), *planned]

    @property
    def ready(self) -> bool:
        if self._unreadable or not self.plan:
            return False
        return self.options.no_check or not self.plan.errors

    @property
    def line(self) -> str:
        """The magic that launches the same job, with secrets masked."""
        spec = replace(self._draft.spec, options=self.options)
        return magic_line(mask_words(magic_words(spec)))

    def _replan(self) -> None:
        try:
            self.plan, self._refusal = self._draft.plan(self.options), None
        except LaunchError as refusal:
            self.plan, self._refusal = None, error(str(refusal))
