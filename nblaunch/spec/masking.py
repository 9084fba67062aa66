"""Specs and plans with their secrets masked, fit to save and to show."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nblaunch.spec import variables
from nblaunch.spec.plan import Plan
from nblaunch.spec.rank_config import RankConfig
from nblaunch.spec.secrets import (
    FILE_ENTRY,
    MASK,
    Masker,
    is_secret_entry,
    mask_words,
    secret_strings,
    secrets_in,
    secrets_in_words,
)
from nblaunch.spec.spec import Spec


def secrets_of(spec: Spec) -> dict[str, str]:
    """The secrets that were typed into a spec, by the flag or variable that holds each."""
    options = spec.options
    words = [*options.launcher_flags, options.sbatch or "", *spec.target.args]
    in_words = {name: value for _, name, value in secrets_in_words(words)}
    urls = {f"--notify {n}": url for n, url in enumerate(options.notify, 1) if url != MASK}
    return {**secrets_in(options.env), **secrets_in(options.params), **in_words, **urls}


def known_secrets(spec: Spec, environ: Mapping[str, str]) -> set[str]:
    """With those in the text of a cell or a function, and in its arguments."""
    target = spec.target
    text = [target.source or "", *(f"{name} = {text}" for name, text in target.arguments.items())]
    typed = secrets_of(spec).values()
    return {*typed, *secrets_in(environ).values(), *secret_strings("\n".join(text))}


def masked_spec(spec: Spec, mask: Masker) -> Spec:
    target, options = spec.target, spec.options
    return replace(
        spec,
        target=replace(
            target,
            args=tuple(map(mask, mask_words(target.args))),
            source=target.source and mask(target.source),
            arguments=_masked(target.arguments, mask),
            code=target.code
            and replace(target.code, variables=_without_text(target.code.variables)),
        ),
        options=replace(
            options,
            env=_masked(options.env, mask),
            params=_masked(options.params, mask),
            name=options.name and mask(options.name),
            notify=(MASK,) if options.notify else (),  # one value may hold several URLs
            sbatch=options.sbatch and mask(options.sbatch),
            launcher_flags=tuple(map(mask, mask_words(options.launcher_flags))),
        ),
    )


def masked_plan(plan: Plan, mask: Masker) -> Plan:
    env = _masked({k: v for k, v in plan.env.items() if k != variables.CONFIG}, mask)
    if variables.CONFIG in plan.env:
        config = RankConfig.from_env(plan.env)
        env |= replace(config, params=_masked(config.params, mask)).to_env()
    return replace(
        plan,
        command=list(map(mask, mask_words(plan.command))),
        env=env,
        constants={},
        files={path: masked_config(text, mask) for path, text in plan.files.items()},
        changes=tuple(
            replace(c, old=c.old and mask(c.old), new=c.new and mask(c.new)) for c in plan.changes
        ),
        problems=tuple(replace(p, message=mask(p.message)) for p in plan.problems),
    )


def masked_config(text: str, mask: Masker) -> str:
    return mask(FILE_ENTRY.sub(_masked_entry, text))


def _masked_entry(entry: re.Match[str]) -> str:
    return entry[1] + MASK + entry[5] if is_secret_entry(entry) else entry[0]


def _masked(values: Mapping[str, Any], mask: Masker) -> dict[str, Any]:
    return {name: masked_value(str(name), value, mask) for name, value in values.items()}


def masked_value(name: str, value: Any, mask: Masker) -> Any:
    """The value of a variable or a key, with the secrets masked at any depth."""
    if isinstance(value, Mapping):
        return _masked(value, mask)
    if isinstance(value, list | tuple):
        return type(value)(masked_value(name, item, mask) for item in value)
    if isinstance(value, str):
        return MASK if secrets_in({name: value}) else mask(value)
    return value


def _without_text(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only the panel shows the program's strings, and it reads no saved spec."""
    return {
        name: value if isinstance(value, int | float) else None for name, value in values.items()
    }
