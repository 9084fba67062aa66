"""`launch()` and `plan()`, and the drafts that they and the front doors start from."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nblaunch.client import display, following, require_posix, targets
from nblaunch.client.drafts import Draft
from nblaunch.client.job import Job
from nblaunch.client.scripts import draft_for
from nblaunch.engines.flags import launcher_arity
from nblaunch.errors import OptionError
from nblaunch.shipping.packing import pack_cell, pack_function
from nblaunch.shipping.syntax import check_cell
from nblaunch.spec.options import OPTIONS, Options, lookup
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec, Target


def launch(target: Any, args: Sequence[Any] = (), **options: Any) -> Job:
    """Start a function, a script, `-m module`, a launcher command or a bash script.

    It returns the job at once. Each option of `%%launch` is a keyword: `--grad-accum` is
    `grad_accum=`. With `dry_run=True` it returns the plan instead, and with `panel=True` the panel.
    """
    draft = draft_of(target, args, options)
    outcome = carry_out(draft)
    if isinstance(outcome, Job) and draft.spec.options.wait:
        wait_for(outcome)
    return outcome  # type: ignore[no-any-return]


def plan(target: Any, args: Sequence[Any] = (), **options: Any) -> Plan:
    """What `launch` would run with these arguments: command, derived numbers and problems."""
    draft = draft_of(target, args, options)
    return draft.plan(draft.spec.options)


def carry_out(draft: Draft) -> Any:
    """The plan, the panel or the job, as the options ask."""
    options = draft.spec.options
    if options.dry_run:
        return draft.plan(options)
    if options.panel:
        return display.views().panel_for(draft)
    return draft.launch(options)


def wait_for(job: Job, echo: bool = False) -> None:
    """What `--wait` does: block, raise unless the job succeeds, and stop it on an interrupt."""
    try:
        if echo:
            following.echo(job)
        elif display.in_ipython():
            display.views().follow(job)
        job.check()
    except KeyboardInterrupt:
        print(f"Interrupted: stopping job {job.name} ({job.id}).")
        job.stop()
        print(f"The job has {job.state}.")
        raise


def draft_of(target: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Draft:
    require_posix()
    options = options_of(keywords)
    if isinstance(args, str):
        raise OptionError(f"args is a list of arguments, not one string. Use args={args.split()}.")
    if callable(target):
        spec = Spec(target=targets.function_target(target), folder=os.getcwd(), options=options)
        return Draft(spec, partial(pack_function, target, tuple(args)))
    return program_draft([*targets.words_of(target, _cwd(options)), *map(str, args)], options)


def program_draft(words: Sequence[str], options: Options, lineage: str = "") -> Draft:
    target, env = targets.read_target(words, _cwd(options))
    spec = Spec(target=target, folder=os.getcwd(), options=options.updated({"env": env}))
    return draft_for(spec, lineage=lineage)


def shell_draft(source: str, argv: Sequence[str], options: Options, lineage: str = "") -> Draft:
    target = Target(form="shell", entry="cell", args=tuple(argv), source=source)
    return draft_for(Spec(target=target, folder=os.getcwd(), options=options), lineage=lineage)


def cell_draft(
    source: str,
    argv: Sequence[str],
    options: Options,
    namespace: Mapping[str, Any],
    future_flags: int = 0,
    lineage: str = "",
) -> Draft:
    check_cell(source)
    target = Target(form="cell", entry="cell", args=tuple(argv), source=source)
    ship = partial(pack_cell, source, namespace, future_flags=future_flags)
    return Draft(Spec(target=target, folder=os.getcwd(), options=options), ship, lineage)


def options_of(keywords: Mapping[str, Any], base: Options | None = None) -> Options:
    """Keywords that are not ours but a launcher's become its flags."""
    base = base or Options()
    ours, flags = dict(keywords), list(base.launcher_flags)
    for name, value in keywords.items():
        if (
            not lookup(name, OPTIONS.values())
            and (arity := launcher_arity(f"--{name}")) is not None
        ):
            del ours[name]
            if value is not None and (arity or value):
                flags.append(f"--{name}={value}" if arity else f"--{name}")
    return replace(base.updated(ours), launcher_flags=tuple(flags))


def _cwd(options: Options) -> str:
    return os.path.abspath(os.path.expanduser(options.cwd or "."))
