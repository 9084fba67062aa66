"""A draft: something that can be planned and launched, any number of times, with any options."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from nblaunch.client import listing
from nblaunch.client.job import Job
from nblaunch.errors import LaunchError, OptionError
from nblaunch.planning import cluster, machine
from nblaunch.planning.planner import make_plan
from nblaunch.shipping.contents import Past
from nblaunch.spec.masking import masked_plan, masked_spec, secrets_of
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import Masker, fingerprint, secrets_in
from nblaunch.spec.spec import Spec
from nblaunch.store import locks
from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.home import new_run
from nblaunch.store.records import Manifest
from nblaunch.supervisor.order import Order
from nblaunch.supervisor.start import start

_RESERVE = 1 << 16


class Ship(Protocol):
    def __call__(self, folder: Path, /, *, past: Past = ...) -> None:
        """Write the notebook's code into a new folder."""


class Draft:
    notice = ""  # a sentence for the panel to show
    grouped = False  # whether it sees to `--group` itself

    def __init__(self, spec: Spec, ship: Ship | None = None, lineage: str = "") -> None:
        """Jobs of one `lineage` are runs of the same cell. By default the same code makes one."""
        self.spec, self.ship = spec, ship
        same = lineage or (spec.target.entry, spec.target.source, spec.target.args)
        self.lineage = hashlib.sha256(ascii((spec.folder, same)).encode()).hexdigest()[:16]

    def gpus(self) -> tuple[machine.Gpu, ...]:
        return self._machine(self.spec.options).gpus

    def plan(self, options: Options) -> Plan:
        return self._for(options)._plan(self._spec(options), new_run())

    def launch(self, options: Options, takes_cores: bool = False) -> Job:
        if (draft := self._for(options)) is not self:
            return draft.launch(options, takes_cores)
        spec, run = self._spec(replace(options, panel=False, dry_run=False)), new_run()
        plan = self._plan(spec, run)
        refuse_errors(plan, options)
        try:
            run.create()
            self._start(spec, plan, run, takes_cores)
        except BaseException as error:
            shutil.rmtree(run.path, ignore_errors=True)  # a supervisor that has started then stops
            if isinstance(error, OSError):
                raise LaunchError(
                    f"Cannot write the run folder {run.path}: {error.strerror}. "
                    "Make room there, or set NBLAUNCH_HOME to another folder."
                ) from None
            raise
        return Job(run, spec)

    def _for(self, options: Options) -> Draft:
        if self.grouped or not options.group:
            return self
        from nblaunch.client.groups import CellDraft

        return CellDraft(self, options)

    def _spec(self, options: Options) -> Spec:
        return replace(self.spec, options=options)

    def _machine(self, options: Options) -> machine.Machine:
        return machine.look(options.python, {**os.environ, **options.env})

    def _plan(self, spec: Spec, run: RunFolder) -> Plan:
        if spec.options.resume and not spec.options.output_dir:
            spec = spec.updated(output_dir=self._last_output_dir(spec.options.name))
        plan = cluster.forecast if cluster.is_remote(spec.options) else make_plan
        return plan(spec, self._machine(spec.options), run, os.environ)

    def _last_output_dir(self, name: str | None) -> str | None:
        """That of the newest job with this name, or else of this cell, that wrote anything."""
        for job in listing.JobList(self.spec.folder):
            same = job.name == name if name else job.manifest.lineage == self.lineage
            if same and job.plan.output_dir and os.path.isdir(job.plan.output_dir):
                return job.plan.output_dir
        return None

    def _start(self, spec: Spec, plan: Plan, run: RunFolder, takes_cores: bool) -> None:
        lock = locks.acquire(run.lock_file, wait=True)
        assert lock is not None
        try:
            run.reserve.write_bytes(os.urandom(_RESERVE))  # zeros might take no room
            if self.ship:
                self.ship(run.code)
            write_record(run.manifest_file, self._manifest(spec, plan, run))
            order = Order(
                path=str(run.path),
                spec=spec,
                plan=plan,
                environ=dict(os.environ),
                umask=_umask(),
                takes_cores=takes_cores,
            )
            self._hand_over(order, lock)
        finally:
            os.close(lock)

    def _hand_over(self, order: Order, lock: int) -> None:
        start(order, lock)

    def _manifest(self, spec: Spec, plan: Plan, run: RunFolder) -> Manifest:
        typed = secrets_of(spec)
        secrets = {*typed.values(), *secrets_in(os.environ).values()}
        mask = Masker(secrets)
        return Manifest(
            id=run.path.name,
            name=spec.options.name or _default_name(spec, plan),
            created=time.time(),
            host=socket.gethostname(),
            spec=masked_spec(spec, mask),
            plan=masked_plan(plan, mask),
            masked=tuple(typed),
            fingerprints=tuple(sorted(map(fingerprint, secrets))),
            lineage=self.lineage,
        )


def refuse_errors(plan: Plan, options: Options) -> None:
    if plan.errors and not options.no_check:
        raise OptionError("\n".join(problem.message for problem in plan.errors))


def _default_name(spec: Spec, plan: Plan) -> str:
    entry = plan.entry if spec.target.form == "command" and plan.entry else spec.target.entry
    return Path(entry).name.removesuffix(".py").removesuffix(".sh")


def _umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
