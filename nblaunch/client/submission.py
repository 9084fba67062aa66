"""A submission: a target that can be planned and launched any number of times, with any options."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nblaunch.backends.base import Backend
from nblaunch.backends.recording import Origin
from nblaunch.backends.registry import backend_for
from nblaunch.backends.submitting import JobDefinition, Ship
from nblaunch.client import targets
from nblaunch.errors import OptionError
from nblaunch.forkserver.client import announcing
from nblaunch.launchers.flags import launcher_arity
from nblaunch.planning.batch_sizes import plan_before_search
from nblaunch.planning.code import read_cell, read_function
from nblaunch.planning.fixes import with_working_fixes
from nblaunch.planning.shell import LauncherCall
from nblaunch.shipping.packing import pack_cell, pack_function
from nblaunch.shipping.syntax import check_cell
from nblaunch.spec.choices import TypedLine
from nblaunch.spec.options import OPTIONS, Options, lookup
from nblaunch.spec.plan import Plan
from nblaunch.spec.spec import Spec, Target
from nblaunch.store.folder import RunFolder
from nblaunch.supervisor.start import start_supervisor
from nblaunch.system.cwd import current_folder
from nblaunch.system.nvml import Gpu


class Submission:
    def __init__(self, spec: Spec, ship: Ship | None = None, cell_id: str = "") -> None:
        """Jobs of one lineage are runs of the same cell, or without a `cell_id` the same code."""
        self.spec, self.ship = spec, ship
        self.typed_line: TypedLine | None = None  # of a magic
        self.call: tuple[Any, Sequence[Any]] | None = None  # a function, and its arguments
        self.origin: Origin | None = None  # the job that it repeats
        self.sweep = ""  # the id of the sweep that its jobs are points of
        same = cell_id or (spec.target.entry, spec.target.source, spec.target.args)
        self.lineage = hashlib.sha256(ascii((spec.folder, same)).encode()).hexdigest()[:16]
        self._backend = backend_for(spec)

    @property
    def notice(self) -> str:
        return self._backend.notice

    def gpus(self) -> tuple[Gpu, ...]:
        return self._backend.gpus(self.spec)

    def plan(self, options: Options) -> Plan:
        return with_working_fixes(self._preview(options), options, self._preview)

    def launcher_call(self) -> LauncherCall | None:
        """Of a bash script or a program on PATH, once a plan has found it."""
        return self._backend.launcher_call()

    def renew(self) -> None:
        """Makes the next plan that of the files as they are now."""
        self._backend.renew(self.spec)

    def close(self) -> None:
        """Ends a script that waits at its launcher call. A later plan would run it again."""
        self._backend.close()

    def unrelated(self) -> Submission:
        """A copy whose jobs have no lineage, and leave alone a script that waits for a panel."""
        other = copy.copy(self)
        other.lineage, other._backend = "", backend_for(self.spec)
        return other

    def submit(self, options: Options, takes_cores: bool = False) -> tuple[RunFolder, Spec]:
        options = replace(options, panel=False, dry_run=False, estimate=False)
        job = self._definition(options, takes_cores=takes_cores)
        with announcing(os.environ):
            return self._backend_for(job.spec).submit(job), job.spec

    def _preview(self, options: Options) -> Plan:
        if options.auto_batch_size:
            return plan_before_search(options, self._preview)
        job = self._definition(options, for_panel=self.spec.options.panel and not options.dry_run)
        return self._backend_for(job.spec).preview(job)

    def _definition(self, options: Options, **flags: bool) -> JobDefinition:
        return JobDefinition(
            spec=replace(self.spec, options=options),
            lineage=self.lineage,
            start_supervisor=start_supervisor,
            ship=self.ship,
            origin=self.origin,
            sweep=self.sweep,
            **flags,
        )

    def _backend_for(self, spec: Spec) -> Backend:
        """The same one for as long as it fits, since it may hold a script at its launcher call."""
        if (backend := backend_for(spec)) != self._backend:
            self._backend = backend
        return self._backend


def submission_of(target: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Submission:
    """For the arguments of `launch()`."""
    options = options_of(keywords)
    if isinstance(args, str):
        raise OptionError(f"args is a list of arguments, not one string. Use args={args.split()}.")
    if callable(target):
        function = replace(targets.function_target(target, args), code=read_function(target, args))
        spec = Spec(target=function, folder=current_folder(), options=options)
        submission = Submission(spec, partial(pack_function, target, tuple(args)))
        submission.call = target, tuple(args)
        return submission
    return program_submission([*targets.words_of(target, _cwd(options)), *map(str, args)], options)


def program_submission(words: Sequence[str], options: Options, cell_id: str = "") -> Submission:
    target, env = targets.read_target(words, _cwd(options), options)
    spec = Spec(target=target, folder=current_folder(), options=options.updated({"env": env}))
    return Submission(spec, cell_id=cell_id)


def shell_submission(
    source: str, argv: Sequence[str], options: Options, cell_id: str = "", first_line: int = 1
) -> Submission:
    target = Target(
        form="shell", entry="cell", args=tuple(argv), source=source, first_line=first_line
    )
    return Submission(
        Spec(target=target, folder=current_folder(), options=options), cell_id=cell_id
    )


def cell_submission(
    source: str,
    argv: Sequence[str],
    options: Options,
    namespace: Mapping[str, Any],
    future_flags: int = 0,
    cell_id: str = "",
    first_line: int = 1,
) -> Submission:
    target = Target(
        form="cell", entry="cell", args=tuple(argv), source=source, first_line=first_line
    )
    check_cell(target.numbered_source)
    target = replace(target, code=read_cell(source, namespace))
    ship = partial(pack_cell, target.numbered_source, namespace, future_flags=future_flags)
    return Submission(Spec(target=target, folder=current_folder(), options=options), ship, cell_id)


def options_of(keywords: Mapping[str, Any], base: Options | None = None) -> Options:
    """Keywords that are not ours but a launcher's become its flags."""
    base = base or Options()
    ours, flags = dict(keywords), list(base.launcher_flags)
    for name, value in keywords.items():
        arity = None if lookup(name, OPTIONS.values()) else launcher_arity(f"--{name}")
        if arity is not None:
            del ours[name]
            if value is not None and (arity or value):
                flags.append(f"--{name}={value}" if arity else f"--{name}")
    return replace(base.changed(ours), launcher_flags=tuple(flags))


def _cwd(options: Options) -> str:
    return os.path.normpath(os.path.join(current_folder(), os.path.expanduser(options.cwd or ".")))
