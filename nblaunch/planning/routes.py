"""Decides by which route each option is to reach a program, if no flag or file carries it."""

from collections.abc import Collection
from typing import Any

from nblaunch.planning.own_values import option_of
from nblaunch.spec.arithmetic import BATCH, Numbers, select
from nblaunch.spec.code import CodeFacts
from nblaunch.spec.options import PARALLEL_SIZES, TRAINING

CONFIG, FLAG, TRAINER = "config()", "flag", "TrainingArguments"

_CURVE = ("lr", "schedule", "warmup", "min_lr")
_SETUP = ("strategy", "precision")
_BY_METHOD = {
    "wrap": (*_SETUP, "tp"),
    "mesh": PARALLEL_SIZES,
    "scheduler": _CURVE,
    "accelerator": (*_SETUP, "grad_accum"),
    "training_arguments": (*BATCH, *_CURVE, *_SETUP, "steps", "epochs"),
    "deepspeed_config": (*BATCH, *_SETUP, "lr"),
    "global_batch_size": BATCH,
}
# A framework's name, the sets of words that show it in the code, and the options that it takes.
_FRAMEWORKS = (
    (
        "Lightning's Trainer",
        [{"lightning", "trainer"}],
        (*_SETUP, "grad_accum", "steps", "epochs", "resume"),
    ),
    (
        TRAINER,
        [{"trainingarguments"}, {"transformers", "trainer"}, {"trl", "trainer"}],
        (*_BY_METHOD["training_arguments"], "resume", "config_file"),
    ),
    ("Fabric", [{"fabric"}], _SETUP),
    ("Accelerator", [{"accelerator", ".accumulate("}], (*_SETUP, "grad_accum")),
    ("Accelerator", [{"accelerator"}], _SETUP),
)
_TORCH = {
    **dict.fromkeys(_CURVE, ("optim", "optimizer")),
    "batch_size": ("dataloader", "DataLoader"),
}
_FOLLOWS = {"global_batch_size": "batch_size", "tokens": "steps"}
_KEYWORD_OPTIONS = ("steps", "epochs")  # the others have a surer route than a function's keyword


class Routes:
    def __init__(self, facts: CodeFacts, hooks: bool, is_trainer: bool) -> None:
        """`is_trainer` says that the program's flags or recipe are those of Trainer."""
        self.facts, self._hooks = facts, hooks
        words = {*facts.words, *(["trainingarguments"] if is_trainer else [])}
        self.framework, self._takes = next(
            ((name, takes) for name, signs, takes in _FRAMEWORKS if any(s <= words for s in signs)),
            ("", ()),
        )
        self._edits = hooks and not facts.reads_config

    @property
    def runs_trainer(self) -> bool:
        return self.framework == TRAINER or "training_arguments" in self.facts.from_config

    def of(self, option: str) -> str:
        """The route's name, or "" if the option may not reach the program."""
        if self._is_from_config(option):
            return CONFIG
        if self._hooks and option in self._takes:
            return self.framework
        if names := self.variables_for(option):
            return f"variable {names[0]}"
        word, route = _TORCH.get(option, ("", ""))
        if self._hooks and word in self.facts.words:
            return route
        return self.of(_FOLLOWS[option]) if option in _FOLLOWS else ""

    def may_apply(self, option: str) -> bool:
        """Whether a hook could apply the option, in code that could not be read."""
        return self._hooks and any(option in takes for _, _, takes in _FRAMEWORKS)

    def all(self, by_flag: Collection[str]) -> dict[str, str]:
        return {option: FLAG if option in by_flag else self.of(option) for option in TRAINING}

    def pending(self, unapplied: Collection[str], numbers: Numbers) -> list[str]:
        """The options for the hooks: those in `unapplied`, and those that follow from them."""
        derived = [
            *(BATCH[:2] if "global_batch_size" in unapplied else ()),
            *(["steps"] if "tokens" in unapplied else []),
        ]
        options = dict.fromkeys([*unapplied, *select(numbers, derived)])
        return [option for option in options if self._hooks and not self._is_from_config(option)]

    def variables(self, pending: Collection[str], numbers: Numbers) -> dict[str, str]:
        """By name, the option that each of the program's variables is to get."""
        found: dict[str, str] = {}
        for option in pending:
            # A variable counts steps and whole epochs. The optimizer's hook takes a ratio.
            if option in ("lr", "min_lr") or isinstance(numbers.get(option), int):
                found |= dict.fromkeys(self.variables_for(option), option)
        params = {option.removeprefix("params."): option for option in pending if "." in option}
        return found | {name: option for name, option in params.items() if self.has_setting(name)}

    def has_setting(self, name: str) -> bool:
        return self._edits and (name in self.facts.variables or name in self.facts.keywords)

    def variables_for(self, option: str) -> list[str]:
        """Several with the usual names must be equal, or it is not known which one is meant."""
        if not self._edits:
            return []
        values = {
            name: value
            for name, value in self.facts.variables.items()
            if option_of(name) == option and type(value) in (int, float)
        }
        if not values and option in _KEYWORD_OPTIONS:
            return [n for n, own in self.facts.keywords.items() if own and option_of(n) == option]
        return list(values) if len(set(values.values())) == 1 else []

    def constants(self) -> dict[str, Any]:
        """The variables for the panel to offer: those that no option stands for."""
        taken = {name for option in TRAINING for name in self.variables_for(option)}
        variables = self.facts.variables if self._edits else {}
        return {n: value for n, value in variables.items() if value is not None and n not in taken}

    def complete_batch(self, asked: Numbers, dp: int | None) -> tuple[Numbers, bool]:
        """The code's own batch numbers that go with the asked ones, for a program with no flags.

        The second result says whether the accumulation is 1 unless those numbers say otherwise.
        """
        given, own = select(asked, BATCH), self.facts.own
        may_accumulate = self.framework == TRAINER or not {"accum", "grad_acc"}.isdisjoint(
            self.facts.words
        )
        if self.facts.reads_config or len(given) != 1:
            return {}, True
        if "grad_accum" in given:
            return select(own, ["batch_size"]), True
        if total := given.get("global_batch_size"):
            size = own.get("batch_size")
            if size and dp and self.of("grad_accum") and total % (size * dp) == 0:
                return {"batch_size": size}, True
            if self.framework == TRAINER:  # whose hook knows the real batch size
                return {}, False
        return select(own, ["grad_accum"]), bool(total) or not may_accumulate

    def _is_from_config(self, option: str) -> bool:
        used = self.facts.from_config
        if option.startswith("params."):
            return self.facts.reads_config
        return option in used or any(option in _BY_METHOD.get(name, ()) for name in used)
