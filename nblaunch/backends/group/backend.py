"""Plans and queues a cell for a group's ranks, and starts the group if it does not run."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from nblaunch.backends.base import Backend
from nblaunch.backends.driver import Driver
from nblaunch.backends.group.driver import CellDriver
from nblaunch.backends.local.backend import LocalBackend
from nblaunch.backends.payload import JobPayload
from nblaunch.backends.submitting import JobDefinition, creating, start_job
from nblaunch.errors import OptionError
from nblaunch.shipping.contents import GroupHistory, include_sources
from nblaunch.shipping.packing import pack_cell
from nblaunch.spec.options import BATCH, LAYOUT, OPTIONS, WHERE, Options, Training
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import MASK, fingerprint
from nblaunch.spec.spec import Spec, Target
from nblaunch.store.folder import RunFolder, home, new_run
from nblaunch.store.group import GroupFolder, QueuedCell
from nblaunch.store.job import StoredJob
from nblaunch.store.requests import STOP
from nblaunch.system import locks
from nblaunch.system.disk_errors import explained

_SERVE = "from nblaunch.rank.group import serve\n\nserve()\n"
_LENGTH = ("steps", "epochs", "tokens")

_ONE_MACHINE = "a group's ranks run on this machine"
_UNSUPPORTED = {
    "hosts": _ONE_MACHINE,
    "slurm": _ONE_MACHINE,
    "sbatch": _ONE_MACHINE,
    "requeue": _ONE_MACHINE,
    "max_restarts": "a rank that was restarted would have lost its variables",
}


class GroupBackend(Backend):
    def plan(self, spec: Spec, run: RunFolder, environ: Mapping[str, str]) -> Plan:
        return _plan(spec, _find_group(spec), run, environ)

    def drive(self, payload: JobPayload) -> Driver:
        return CellDriver(payload)

    def preview(self, job: JobDefinition) -> Plan:
        return self.plan(_spec_to_plan(job, _find_group(job.spec)), new_run(), os.environ)

    def submit(self, job: JobDefinition) -> RunFolder:
        with _take_turn(), creating(run := new_run()):
            group = _find_group(job.spec)
            plan = job.checked(_plan(_spec_to_plan(job, group), group, run, os.environ))
            queue = GroupFolder(group.run if group else new_run())
            cells = queue.cells()
            number, numbers = len(cells) + 1, _inherited_numbers(job.spec.options, cells)

            def pack_and_enqueue(folder: Path, **_: object) -> None:
                assert job.ship
                earlier = [cell.run.code for cell in cells if cell.run.manifest_file.exists()]
                job.ship(folder, history=GroupHistory(earlier, queue.held_names()))
                if not group:
                    _start_group(job, plan, folder, queue.run)
                queue.enqueue(QueuedCell(number=number, path=str(run.path), numbers=numbers))

            start_job(
                replace(job, ship=pack_and_enqueue),
                plan,
                run,
                cold_because="its group started cold" if group and group.spec.options.cold else "",
                default_name=f"{job.spec.options.group}-{number}",
                group_folder=str(queue.run.path),
            )
        return run


def _take_turn() -> BinaryIO:
    """A lock, so that two launches neither start one group twice nor take one number."""
    with explained(f"use {home()}"):
        home().mkdir(parents=True, exist_ok=True)
        return locks.acquire(home() / "groups.lock")


def _find_group(spec: Spec) -> StoredJob | None:
    for job in StoredJob.living():
        same = job.name == spec.options.group and job.spec.folder == spec.folder
        if same and job.spec.is_group and not STOP.is_made(job.run):
            return job
    return None


def _spec_to_plan(job: JobDefinition, group: StoredJob | None) -> Spec:
    """A running group has an output folder already, which is the one to resume from."""
    return job.spec if group else job.spec_to_plan()


def _plan(spec: Spec, group: StoredJob | None, run: RunFolder, environ: Mapping[str, str]) -> Plan:
    _refuse_unsupported(spec)
    if not group:
        return LocalBackend().plan(spec, run, environ)
    _refuse_conflicts(spec.options, group)
    fixed = _fixed_options(group.spec.options, group.plan)
    fixed |= _inherited_numbers(spec.options, GroupFolder(group.run).cells()).numbers()
    fixed["master_port"] = None  # it is in use, by the group
    fixed["output_dir"] = spec.options.output_dir or group.plan.output_dir
    plan = LocalBackend().plan(replace(spec, options=replace(spec.options, **fixed)), run, environ)
    return replace(plan, command=group.plan.command)


def _inherited_numbers(options: Options, cells: list[QueuedCell]) -> Training:
    """A cell keeps the batch and learning rate of the cell before it, except those that it sets."""
    before = cells[-1].numbers.numbers() if cells else {}
    if options.numbers().keys() & _LENGTH:
        before = {name: value for name, value in before.items() if name not in _LENGTH}
    return Training(**Options(**before).changed(options.numbers()).numbers())


def _start_group(cell: JobDefinition, cell_plan: Plan, code: Path, run: RunFolder) -> None:
    def ship(folder: Path, **_: object) -> None:
        pack_cell(_SERVE, {}, folder)
        include_sources(code, folder)  # the first cell decides whether a warm start is safe

    chosen = cell.spec.options
    options = Options(
        **_fixed_options(chosen, cell_plan),
        name=chosen.group,
        group=chosen.group,
        output_dir=cell_plan.output_dir,
        stop_grace=chosen.stop_grace,
        no_check=chosen.no_check,
    )
    target = Target(form="group", entry="group", source=_SERVE)
    spec = replace(cell.spec, target=target, options=options)
    job = JobDefinition(spec=spec, lineage="", start_supervisor=cell.start_supervisor, ship=ship)
    plan = job.checked(LocalBackend().plan(spec, run, os.environ))
    with creating(run):
        start_job(job, plan, run)


def _fixed_options(options: Options, plan: Plan) -> dict[str, Any]:
    """The options that cannot change once the ranks have started."""
    sections = (WHERE, LAYOUT, BATCH if plan.engine == "accelerate" else None)
    names = [name for name, option in OPTIONS.items() if option.section in sections]
    return {n: getattr(options, n) for n in (*names, "cold", "debug_rank", "launcher_flags")}


def _refuse_unsupported(spec: Spec) -> None:
    options = spec.options
    if not spec.target.shipped:
        raise OptionError(
            f"--group is for cells and functions, and {spec.target.entry} is a program that runs "
            "to its end. Launch it without --group, or import it in a cell of the group."
        )
    if options.name == options.group:
        raise OptionError(
            f"The name {options.name} is the group's own. Give this cell another --name, or none."
        )
    reasons = _UNSUPPORTED | ({"nnodes": _ONE_MACHINE} if options.nnodes not in (None, 1) else {})
    for name, reason in reasons.items():
        if getattr(options, name):
            raise OptionError(f"--group does not go with {OPTIONS[name].flag}: {reason}.")


def _refuse_conflicts(options: Options, group: StoredJob) -> None:
    own, plan, unset = group.spec.options, group.plan, Options()
    in_effect = vars(plan) | {"num_processes": plan.world_size, "devices": plan.device}
    for name, value in _fixed_options(options, plan).items():
        had = getattr(own, name)
        if name == "env":
            agrees = all(_same_variable(had.get(k), v, group) for k, v in value.items())
        else:
            agrees = value in (getattr(unset, name), had, in_effect.get(name))
        if not agrees:
            flag = OPTIONS[name].flag if name in OPTIONS else " ".join(value)
            now = had or in_effect.get(name)
            fact = f" It has {flag} {now}." if isinstance(now, int | str) else ""
            raise OptionError(
                f"Group {group.name} is already running, so {flag} cannot change.{fact} Leave it "
                f"out, or end the group first: nblaunch.attach({group.name!r}).stop()."
            )


def _same_variable(saved: str | None, value: str, group: StoredJob) -> bool:
    return saved == value or (saved == MASK and fingerprint(value) in group.manifest.fingerprints)
