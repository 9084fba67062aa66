"""The notices of a job: mistakes that waste a run, but raise no error."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from nblaunch.diagnosis import bottlenecks, replicas
from nblaunch.diagnosis.code_changes import code_notices
from nblaunch.diagnosis.lost_data import lost_data
from nblaunch.diagnosis.observed import TrainingReports
from nblaunch.diagnosis.unapplied import unapplied
from nblaunch.spec.arithmetic import BATCH
from nblaunch.spec.options import Options
from nblaunch.spec.plan import Plan
from nblaunch.store.events import (
    CanSave,
    Changed,
    Noticed,
    OptionsUsed,
    RankEvents,
    Restored,
)
from nblaunch.store.notifications import unsent

_COMPARED = {
    "world_size": "world size",
    "batch_size": "batch size",
    "grad_accum": "accumulation",
    "global_batch_size": "global batch",
    "precision": "precision",
    "strategy": "strategy",
    "steps": "length in steps",
    "lr": "peak learning rate",
}
_PAST_THE_PEAK = 0.9  # a curve that has fallen to this share of its highest rate rises no more
_NOT_RESUMED = (
    "--resume was given, but no checkpoint and no optimizer state was loaded before the first "
    "step, so the training has started again. Check --output-dir. A plain loop has to load its "
    "own checkpoint, as nblaunch.config().restore() does."
)
_CANNOT_SAVE = (
    "nblaunch cannot have this job save a checkpoint before it is ended, so it will lose the steps "
    "since its own last one. "
)
_HOW_TO_SAVE = (
    "Trainer and Lightning save by themselves. In a plain loop, write `start = nblaunch.config()."
    "restore(model=model, optimizer=optimizer)` and `for step in range(start, steps)`."
)
_NO_HOOKS = "Leave out --no-hooks, or call nblaunch.config().save() in the loop."
_STARTS_AGAIN = "A new allocation starts from the beginning, unless the program resumes by itself."
_NO_RESTORE = (
    "The program saves with cfg.save(), but has not called cfg.restore(), so after a requeue it "
    "starts from the beginning. Call restore() before the loop, whether or not --resume was given."
)


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str  # the likely cause, and the fix
    option: str | None = None  # that was not applied: its name, or "params.K"


def find_notices(
    training: TrainingReports, options: Options, plan: Plan, ranks: RankEvents, has_trained: bool
) -> list[Notice]:
    """`has_trained` says that there are metrics, or that the job has succeeded.

    By then, or by its first step, a program has taken the options that it is going to take.
    """
    run = training.run
    calls = {call: own for call in run.launcher_calls() if (own := run.plan_of_call(call))}
    plans, plan = list(calls.values()) or [plan], calls.get(training.launch, plan)
    # In a group, a later cell may read what this one has set.
    is_due = training.observations or (has_trained and not options.group)
    missed = {}
    if is_due and plans[-1].routes is not None:
        missed = unapplied(options, plans, ranks, training.observed())
    apart = replicas.not_synchronised(training.processes)
    excused = {*missed, *(("world_size", "global_batch_size") if apart else ())}
    if not missed.keys().isdisjoint(BATCH):  # they follow from each other
        excused.update(BATCH)
    are_joined = any(observation.world_size > 1 for observation in training.observations)
    messages = {
        "plan-differs": training.observations and _differences(plan, training, excused),
        "ranks-not-synchronised": apart,
        "same-batches": replicas.same_batches(training.processes),
        "not-resumed": options.resume and _has_not_resumed(training) and _NOT_RESUMED,
        "cannot-save": _cannot_save(training, options, ranks, has_trained),
        "slow-rank": are_joined and bottlenecks.slow_rank(training.timings),
        "input-bound": bottlenecks.input_bound(training.timings),
    }
    found = [Notice(kind, str(message)) for kind, message in messages.items() if message]
    found += (Notice("option-not-applied", text, name) for name, text in missed.items())
    found += (Notice(kind, text) for kind, text in code_notices(run))
    found += (Notice("data-lost", text) for text in lost_data(run))
    found += (Notice("not-notified", text) for text in unsent(run))
    found += (Notice(event.kind, event.message) for _, event in ranks.every(Noticed))
    return list(dict.fromkeys(found))


def _has_not_resumed(training: TrainingReports) -> bool:
    restored = any(process.last(Restored) for process in training.processes)
    resumed = any(observation.resumed for observation in training.observations)
    return bool(training.observations) and not restored and not resumed


def _cannot_save(
    training: TrainingReports, options: Options, ranks: RankEvents, has_trained: bool
) -> str:
    """A plain --slurm job has only a note, from its rank. A group keeps its variables."""
    if options.group or not (options.time_limit or options.requeue):
        return ""
    processes = training.processes or ranks.latest()
    if found := [event for process in processes if (event := process.last(CanSave))]:
        resumes = any(event.resumes for event in found)
        return _NO_RESTORE if options.requeue and not resumes else ""
    if not training.observations:  # the rank decides at its first step, which may be yet to come
        used = {name for _, event in ranks.every(OptionsUsed) for name in event.names}
        summary = training.run.summary()
        has_metrics = has_trained and summary and summary.series
        if not has_metrics or ("resume" in used and not options.no_hooks):
            return ""
    fix = _NO_HOOKS if options.no_hooks else _HOW_TO_SAVE
    return _CANNOT_SAVE + (f"{_STARTS_AGAIN} {fix}" if options.requeue else fix)


def _differences(plan: Plan, training: TrainingReports, excused: Collection[str]) -> str:
    seen = vars(training.observed()) | {
        "steps": training.observations[0].steps,
        "lr": _other_peak(plan.lr, training) if plan.lr else None,
    }
    found = [
        f"the {label} is {_text(seen[name])}, not {_text(planned)}"
        for name, label in _COMPARED.items()
        if (planned := getattr(plan, name)) not in (None, seen[name])
        and seen[name] is not None
        and name not in excused
    ]
    if not found:
        return ""
    return (
        f"The ranks do not run what was planned: {'; '.join(found)}. The program changes or "
        "ignores what it was given. See where its code sets that."
    )


def _other_peak(planned: float, training: TrainingReports) -> float | None:
    """The real peak, once it is clear that it is not the planned one.

    Parameter groups may have rates of their own, and it is enough that one has the plan's.
    """
    step, first = training.step, training.observations[0]
    if not step or not step.highest_lr or any(p.last(Changed) for p in training.processes):
        return None
    declared, highest = first.base_rates or [], step.highest_lr
    if math.isclose(highest, planned, rel_tol=1e-3):
        return None
    if declared and not any(math.isclose(rate, planned, rel_tol=1e-6) for rate in declared):
        return max(highest, *declared)
    has_peaked = not first.resumed and (step.lr or 0) < _PAST_THE_PEAK * highest
    is_lower = has_peaked and highest < _PAST_THE_PEAK * planned
    return highest if is_lower or (len(declared) == 1 and highest > planned) else None


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
