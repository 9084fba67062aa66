"""Specs and plans with their secrets masked, fit to save and to show."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nblaunch.spec import variables
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import MASK, Masker, mask_words, secrets_in, secrets_in_words
from nblaunch.spec.spec import Spec


def secrets_of(spec: Spec) -> dict[str, str]:
    """The secrets that were typed into a spec, by the flag or variable that holds each."""
    options = spec.options
    words = [*options.launcher_flags, options.sbatch or "", *spec.target.args]
    in_words = {name: value for _, name, value in secrets_in_words(words)}
    return {**secrets_in(options.env), **secrets_in(options.params), **in_words}


def masked_spec(spec: Spec, mask: Masker) -> Spec:
    target, options = spec.target, spec.options
    return replace(
        spec,
        target=replace(
            target,
            args=tuple(map(mask, mask_words(target.args))),
            source=target.source and mask(target.source),
        ),
        options=replace(
            options,
            env=_masked(options.env, mask),
            params=_masked(options.params, mask),
            sbatch=options.sbatch and mask(options.sbatch),
            launcher_flags=tuple(map(mask, mask_words(options.launcher_flags))),
        ),
    )


def masked_plan(plan: Plan, mask: Masker) -> Plan:
    env = _masked({k: v for k, v in plan.env.items() if k != variables.CONFIG}, mask)
    if variables.CONFIG in plan.env:
        config = json.loads(plan.env[variables.CONFIG])
        config["params"] = _masked(config.get("params", {}), mask)
        env[variables.CONFIG] = json.dumps(config)
    return replace(
        plan,
        command=list(map(mask, mask_words(plan.command))),
        env=env,
        files={path: mask(text) for path, text in plan.files.items()},
        problems=tuple(replace(p, message=mask(p.message)) for p in plan.problems),
    )


def _masked(values: Mapping[str, Any], mask: Masker) -> dict[str, Any]:
    hidden = secrets_in(values)
    return {
        name: MASK if name in hidden else mask(value) if isinstance(value, str) else value
        for name, value in values.items()
    }
