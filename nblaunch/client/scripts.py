"""A bash script as a draft. Its plan is known only once it has run as far as its launcher call."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import replace
from typing import Any

from nblaunch.client import listing
from nblaunch.client.drafts import Draft, Ship
from nblaunch.client.job import Job
from nblaunch.planning import machine
from nblaunch.planning.shell import Caught, call_plan, script_plan
from nblaunch.spec import variables
from nblaunch.spec.codec import decode
from nblaunch.spec.masking import masked_plan
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Problem, error, warning
from nblaunch.spec.secrets import Masker
from nblaunch.spec.spec import Spec
from nblaunch.store.files import write_record
from nblaunch.store.folder import RunFolder
from nblaunch.store.home import new_run
from nblaunch.supervisor.shell.stage import Stage
from nblaunch.supervisor.shell.wire import Wire

_PANEL_PATIENCE = 60.0
_RAN = "The script's lines before its launcher call have really run."
_LATE = warning("The script has not reached its launcher call. Launch applies your choices there.")


def draft_for(spec: Spec, ship: Ship | None = None, lineage: str = "") -> Draft:
    return (ScriptDraft if spec.target.form == "shell" else Draft)(spec, ship, lineage)


class ScriptDraft(Draft):
    """The first plan runs the script. A panel's script then waits at the call; any other ends."""

    def __init__(self, spec: Spec, ship: Ship | None = None, lineage: str = "") -> None:
        super().__init__(spec, ship, lineage)
        self._scout: Job | None = None  # the job that is on its way to the call, or waits there
        self._found: Caught | Problem | None = None

    def gpus(self) -> tuple[machine.Gpu, ...]:
        if isinstance(self._found, Caught):
            return machine.look(self._found.python, self._found.environ).gpus
        return super().gpus()

    def plan(self, options: Options) -> Plan:
        spec = self._spec(options)
        plan = script_plan(spec, os.environ)
        if plan.errors:
            return plan
        found = self._found or self._look(options)
        if isinstance(found, Problem):
            return replace(plan, problems=(found,))
        plan = call_plan(spec, found, self._scout.run if self._scout else new_run())
        plan = masked_plan(plan, Masker(found.secrets()))
        return replace(plan, notice=_RAN)

    def launch(self, options: Options, takes_cores: bool = False) -> Job:
        scout, self._scout = self._scout, None
        spec = self._spec(options)
        if scout is None:
            return super().launch(options, takes_cores)
        self._found = self._found or _LATE
        if not _ask(scout, "release", options=spec.options):
            return super().launch(options, takes_cores)
        manifest = self._manifest(spec, self._plan(spec, scout.run), scout.run)
        write_record(scout.run.manifest_file, manifest)
        return Job(scout.run, spec)

    def _spec(self, options: Options) -> Spec:
        if options.resume and not options.output_dir:
            options = replace(options, output_dir=self._last_output_dir(options.name))
        return super()._spec(options)

    def _plan(self, spec: Spec, run: RunFolder) -> Plan:
        return script_plan(spec, os.environ)

    def _look(self, options: Options) -> Caught | Problem:
        """Start the script if need be, and see how far it has come."""
        waits = self.spec.options.panel and not (options.dry_run or options.hosts or options.slurm)
        patience = 0.0 if self._scout else _PANEL_PATIENCE if waits else math.inf
        scout = self._scout = self._scout or self._send_scout(options)
        try:
            self._found = _await_call(scout, patience)
        except BaseException:
            waits = False
            raise
        finally:
            if not waits:
                self._scout = None
                _dismiss(scout)
        self.notice = _RAN
        if waits and not scout.ended:
            self.notice = (
                f"The script's lines before its launcher call really run. Job {scout.id} waits at "
                "that call until you press Launch. nblaunch.jobs() lists it, and can stop it."
            )
        return self._found or _LATE

    def _send_scout(self, options: Options) -> Job:
        """A script for other machines is tried on this one, as if it were the first of them."""
        if options.hosts or options.slurm:
            nodes = script_plan(self._spec(options), os.environ).nnodes
            first = {"NODE_RANK": 0, "NNODES": nodes, "MASTER_ADDR": "127.0.0.1"}
            env = {name: str(value) for name, value in {**first, "MASTER_PORT": 29500}.items()}
            options = options.updated({"hosts": None, "slurm": None, "sbatch": None, "env": env})
        draft = _Scouting(self.spec)
        draft.lineage = self.lineage
        return draft.launch(options)


class _Scouting(ScriptDraft):
    def _plan(self, spec: Spec, run: RunFolder) -> Plan:
        plan = super()._plan(spec, run)
        return replace(plan, env={**plan.env, variables.HOLD: "1"})


def _await_call(scout: Job, patience: float) -> Caught | Problem | None:
    deadline = time.monotonic() + patience
    while not scout.ended:
        if caught := _ask(scout, "peek"):
            return decode(Caught, caught)
        if time.monotonic() > deadline:
            return None
        time.sleep(0.05)
    if scout.failure:
        return error(str(scout.failure))
    if scout.state != "succeeded":
        return warning(f"The script was {scout.state} before it reached a launcher call.")
    return warning(scout.mask("\n".join([*scout.status().notes, "It has run to its end."])))


def _dismiss(scout: Job) -> None:
    _ask(scout, "dismiss")
    listing.clean([scout.wait()])


def _ask(job: Job, question: str, **arguments: Any) -> Any:
    """It waits for a supervisor that is still starting. None if the job has ended."""
    link = job.run.stage_link(0)
    while not job.ended:
        if link.is_symlink():
            try:
                with contextlib.closing(Wire(Stage(link.readlink()).socket)) as wire:
                    return wire.ask(question, **arguments)
            except OSError:  # it is ending, or has waited until its temporary files were cleared
                job.stop()
        time.sleep(0.02)
    return None
