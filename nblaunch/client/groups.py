"""`--group`: a job that keeps its ranks alive, and the cells that take turns on them."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nblaunch.client import listing
from nblaunch.client.drafts import Draft
from nblaunch.client.job import Job
from nblaunch.client.reruns import changed
from nblaunch.errors import OptionError
from nblaunch.shipping.contents import NO_PAST, Past, lend_sources
from nblaunch.shipping.packing import pack_cell
from nblaunch.spec.options import BATCH, LAYOUT, OPTIONS, WHERE, Options, Training
from nblaunch.spec.plan import Plan
from nblaunch.spec.secrets import MASK, fingerprint
from nblaunch.spec.spec import Spec, Target
from nblaunch.store import locks
from nblaunch.store.folder import RunFolder
from nblaunch.store.group import Group, Turn
from nblaunch.store.records import Manifest
from nblaunch.supervisor.order import Order

_SERVE = "from nblaunch.rank.group import serve\n\nserve()\n"
_LENGTH = ("steps", "epochs", "tokens")

_ONE_MACHINE = "a group's ranks run on this machine"
_UNFIT = {
    "hosts": _ONE_MACHINE,
    "slurm": _ONE_MACHINE,
    "sbatch": _ONE_MACHINE,
    "max_restarts": "a rank that was restarted would have lost its variables",
}


class _Grouped(Draft):
    grouped = True


class CellDraft(_Grouped):
    """One launch of a cell or a function on a group's ranks. It starts them if none live."""

    def __init__(self, draft: Draft, options: Options) -> None:
        super().__init__(draft.spec, self._pack_and_queue)
        self.lineage, self._pack = draft.lineage, draft.ship
        self._name = options.group or ""
        _refuse_unfit(draft.spec, options)
        self._look()

    def _look(self) -> None:
        self._job = _living(self._name, self.spec.folder)
        self._turns = Group(self._job.run).turns() if self._job else []

    def _plan(self, spec: Spec, run: RunFolder) -> Plan:
        if not self._job:
            return super()._plan(spec, run)
        _refuse_conflicts(spec.options, self._job)
        settled = _fixed(self._job.spec.options, self._job.plan)
        settled |= self._numbers(spec.options).numbers()
        settled["master_port"] = None  # it is in use, by the group
        settled["output_dir"] = spec.options.output_dir or self._job.plan.output_dir
        plan = super()._plan(replace(spec, options=replace(spec.options, **settled)), run)
        return replace(plan, command=self._job.plan.command)

    def _numbers(self, options: Options) -> Training:
        """A cell keeps the batch and learning rate of the cell before it, but for those it sets."""
        before = self._turns[-1].numbers.numbers() if self._turns else {}
        if options.numbers().keys() & _LENGTH:
            before = {name: value for name, value in before.items() if name not in _LENGTH}
        return Training(**changed(Options(**before), options.numbers()).numbers())

    def _start(self, spec: Spec, plan: Plan, run: RunFolder, takes_cores: bool) -> None:
        # Under a lock, so that two launches neither start one group twice nor take one number.
        lock = locks.acquire(run.path.parent.parent / "groups.lock", wait=True)
        assert lock is not None
        try:
            self._look()
            self._launching = spec, self._plan(spec, run)
            super()._start(*self._launching, run, takes_cores)
        finally:
            os.close(lock)

    def _pack_and_queue(self, folder: Path, *, past: Past = NO_PAST) -> None:
        assert self._pack
        spec, plan = self._launching
        earlier = [turn.run.code for turn in self._turns if turn.run.manifest_file.exists()]
        held = Group(self._job.run).held() if self._job else frozenset()
        self._pack(folder, past=Past(earlier, held))
        self._job = self._job or _start_group(spec, plan, folder)
        number = self._turns[-1].number + 1 if self._turns else 1
        turn = Turn(number=number, path=str(folder.parent), numbers=self._numbers(spec.options))
        Group(self._job.run).enqueue(turn)

    def _manifest(self, spec: Spec, plan: Plan, run: RunFolder) -> Manifest:
        name = spec.options.name or f"{self._name}-{len(self._turns) + 1}"
        return replace(super()._manifest(spec, plan, run), name=name)

    def _hand_over(self, order: Order, lock: int) -> None:
        assert self._job
        spec = order.spec.updated(cold=self._job.spec.options.cold)
        super()._hand_over(replace(order, spec=spec, group=str(self._job.dir)), lock)


def _living(name: str, folder: str) -> Job | None:
    for job in listing.living_jobs():
        same = job.spec.is_group and (job.name, job.spec.folder) == (name, folder)
        if same and job.run.asked("stop") is None:
            return job
    return None


def _start_group(cell: Spec, plan: Plan, code: Path) -> Job:
    def ship(folder: Path, *, past: Past = NO_PAST) -> None:
        pack_cell(_SERVE, {}, folder)
        lend_sources(code, folder)  # it is the first cell that decides whether a warm start is safe

    options = Options(
        **_fixed(cell.options, plan),
        name=cell.options.group,
        group=cell.options.group,
        output_dir=plan.output_dir,
        stop_grace=cell.options.stop_grace,
        no_check=cell.options.no_check,
    )
    target = Target(form="cell", entry="group", source=_SERVE)
    spec = Spec(target=target, folder=cell.folder, options=options)
    return _Grouped(spec, ship, lineage=f"group {options.group}").launch(options)


def _fixed(options: Options, plan: Plan) -> dict[str, Any]:
    """The options that are settled when the ranks start."""
    parts = (WHERE, LAYOUT, BATCH if plan.engine == "accelerate" else None)
    names = [name for name, option in OPTIONS.items() if option.group in parts]
    return {n: getattr(options, n) for n in (*names, "cold", "debug_rank", "launcher_flags")}


def _refuse_unfit(spec: Spec, options: Options) -> None:
    if spec.is_group:
        raise OptionError(f"To start group {options.group} again, run its first cell again.")
    if not spec.target.shipped:
        raise OptionError(
            f"--group is for cells and functions, and {spec.target.entry} is a program that runs "
            "to its end. Launch it without --group, or import it in a cell of the group."
        )
    if options.name == options.group:
        raise OptionError(
            f"The name {options.name} is the group's own. Give this cell another --name, or none."
        )
    reasons = _UNFIT | ({"nnodes": _ONE_MACHINE} if options.nnodes not in (None, 1) else {})
    for name, reason in reasons.items():
        if getattr(options, name):
            raise OptionError(f"--group does not go with {OPTIONS[name].flag}: {reason}.")


def _refuse_conflicts(options: Options, group: Job) -> None:
    own, plan, unset = group.spec.options, group.plan, Options()
    in_effect = vars(plan) | {"num_processes": plan.world_size, "devices": plan.device}
    for name, value in _fixed(options, plan).items():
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


def _same_variable(saved: str | None, value: str, group: Job) -> bool:
    return saved == value or (saved == MASK and fingerprint(value) in group.manifest.fingerprints)
