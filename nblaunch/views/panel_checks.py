"""Choices that a launch accepts, but that in a panel are likely to be slips."""

import os
from collections.abc import Iterator

from nblaunch.spec.arithmetic import BATCH
from nblaunch.spec.options import OPTIONS, Options
from nblaunch.spec.plan import Plan
from nblaunch.spec.problems import Fix, Problem, count, error, use, warning
from nblaunch.spec.schedules import OPEN_ENDED

_NUMBERS = (*BATCH, "seq_len", "lr", "min_lr", "warmup", "steps", "epochs", "tokens")
_FEW_RANKS = 8  # any machine can try a layout on so many


def panel_problems(plan: Plan, options: Options, own: Options) -> Iterator[Problem]:
    """`own` are the options on the cell's line."""
    if not plan.errors:
        missing = _missing_values(plan, own)
        follows = (*BATCH, *(("steps", "warmup") if options.tokens else ("tokens",)))
        yield from (p for p in missing if not (options.auto_batch_size and p.option in follows))
    is_local = not (options.hosts or options.slurm or options.sbatch)
    if is_local and plan.nnodes != 1 and options.nnodes and options.node_rank is None:
        yield warning(
            "Launch starts only this node, which then waits for the others. Start each with "
            "--node-rank, or put --hosts or --slurm on the cell's line.",
            "nnodes",
            Fix("Use 1 node", {"nnodes": 1}),
        )
    cores = os.cpu_count() or 1
    if is_local and plan.device == "cpu" and (plan.nproc or 0) > max(cores, _FEW_RANKS):
        text = (
            f"{plan.nproc} ranks share {count(cores, 'CPU core')}, and each needs its own memory."
        )
        yield warning(text, "nproc", Fix(f"Use {count(cores, 'rank')}", {"nproc": cores}))
    if options.epochs and (options.steps or options.tokens):
        yield warning(
            "The run has a length in steps and one in epochs. Trainer goes by the steps, and "
            "other code may end at either.",
            "epochs",
            Fix("Go by steps", {"epochs": None}),
            Fix("Go by epochs", {"steps": None, "tokens": None}),
        )


def _missing_values(plan: Plan, own: Options) -> Iterator[Problem]:
    """It is an error if the line had a value, since the code was written for that."""
    needed = {name: f"The code reads cfg.{name}" for name in plan.needs if name in _NUMBERS}
    is_ratio = isinstance(plan.warmup, float)
    if "scheduler" in plan.needs and (is_ratio or (plan.schedule or "constant") not in OPEN_ENDED):
        needed.setdefault("steps", "The schedule needs the length of the run")
    for name, reason in needed.items():
        if getattr(plan, name) is not None or name == "grad_accum":
            continue
        message, value = f"{reason}, which is not set. Enter a value.", getattr(own, name)
        if value is None:
            yield warning(message, name)
        else:
            yield error(message, name, *use(name, OPTIONS[name].kind.write(value)))
