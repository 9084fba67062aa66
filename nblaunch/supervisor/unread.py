"""Finds the values that the user set and that the program never read."""

from __future__ import annotations

from collections.abc import Set

from nblaunch.spec.options import OPTIONS
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec

# What a program does anyway.
_NEUTRAL = {"grad_accum": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "precision": "fp32"}
# A value also takes effect through one that is derived from it.
_DERIVED = {
    "batch_size": ("global_batch_size",),
    "tokens": ("steps",),
    "seq_len": ("tokens",),
}


def _unread(spec: Spec, plan: Plan, read: Set[str]) -> list[str]:
    options = spec.options
    used = {*read, *plan.carried}
    if "batch_size" in used and (plan.grad_accum == 1 or "grad_accum" in used):
        used.add("global_batch_size")
    if options.tokens and "steps" in used:
        used.add("seq_len")
    rewritten = spec.target.form == "shell"
    flags = [
        OPTIONS[name].flag
        for name, value in ({} if rewritten else options.numbers()).items()
        if value != _NEUTRAL.get(name) and used.isdisjoint((name, *_DERIVED.get(name, ())))
    ]
    params = () if "params" in used else options.params
    return flags + [f"--set {name}" for name in params if f"params.{name}" not in used]


def note(spec: Spec, plan: Plan, read: Set[str]) -> str:
    """A sentence on the flags that have had no effect, given the names that the ranks have read."""
    # In a group, a later cell may read what this one has set.
    flags = [] if spec.options.group else _unread(spec, plan, read)
    if not flags:
        return ""
    it = "it" if len(flags) == 1 else "them"
    return (
        f"No effect from {', '.join(flags)}: the program has not read {it} from "
        f"nblaunch.config(), nor called a helper that applies {it}."
    )
