"""Finds the studies and runs of the kernel that a rank would record in to no effect."""

import sys
from collections.abc import Iterator, Set
from typing import Any

from nblaunch.compat import optuna
from nblaunch.shipping import bytecode
from nblaunch.shipping.contents import CodeManifest
from nblaunch.shipping.parts import places_of
from nblaunch.shipping.unsendable import class_names

_TRIAL = (
    "{} is an Optuna trial whose study is in the kernel's memory. Each rank has a copy, so the "
    "study records nothing that a rank suggests or reports. Call trial.suggest_…() in the kernel "
    "and send the values, or give the study a storage such as sqlite:///study.db."
)
_STUDY = (
    "{} is an Optuna study in the kernel's memory. Each rank has a copy, so the study records no "
    "trial that a rank runs. Run the study in the kernel and launch a job for each trial, or give "
    "it a storage such as sqlite:///study.db. To only read it, send its best_params."
)
_WANDB_RUN = (
    "{} is a wandb run of the kernel. A rank can reach it only from this machine and until the "
    "kernel finishes it, and each rank that logs adds steps of its own. Call wandb.init() in the "
    "launched code, on rank 0."
)
_ACTIVE_WANDB_RUN = (
    "The wandb run that an earlier cell began is not active on the ranks, so wandb.log() and "
    "wandb.config fail there. Call wandb.init() in the launched code, on rank 0. To go on with "
    'the same run, finish it in the kernel and use wandb.init(id="{}", resume="allow").'
)
_ACTIVE_MLFLOW_RUN = (
    "The mlflow run that an earlier cell began is not active on the ranks, so each rank that logs "
    'begins a run of its own. Call mlflow.start_run(run_id="{}") in the launched code, on rank 0.'
)


def is_tracker(kind: type) -> bool:
    """Whether the class is one whose objects `notices_for` looks at."""
    return not {"optuna.Trial", "optuna.Study", "wandb.Run"}.isdisjoint(class_names(kind))


def notices_for(sent: list[Any], name: str, root: Any) -> list[str]:
    """Returns the messages for the objects that were pickled as parts of the value `root`."""
    of_trials = {id(value.study) for value in sent if _is(value, "optuna.Trial")}
    sent = [value for value in sent if id(value) not in of_trials and _message(value)]
    places = places_of(sent, name, root)
    return [
        _message(value).format(place or f"A part of `{name}`")
        for value, place in zip(sent, places, strict=True)
    ]


def _is(value: Any, class_name: str) -> bool:
    return class_name in class_names(type(value))


def _message(value: Any) -> str:
    if _is(value, "optuna.Trial"):
        return _TRIAL if optuna.is_in_memory(value.study) else ""
    if _is(value, "optuna.Study"):
        return _STUDY if optuna.is_in_memory(value) else ""
    # wandb has another class of this name, which only reads a run from its server.
    return _WANDB_RUN if hasattr(type(value), "log") else ""


def notices_for_active_runs(manifest: CodeManifest, names: Set[str]) -> Iterator[str]:
    """`names` are those in the shipped code, with the names of the modules that it has."""
    wandb_run = getattr(sys.modules.get("wandb"), "run", None)
    mlflow_run = getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()
    if wandb_run or mlflow_run:
        texts = (file.read_text(errors="replace") for file in manifest.local_modules())
        names = {*names, *bytecode.identifiers(texts)}
    if wandb_run and "wandb" in names and "init" not in names:
        yield _ACTIVE_WANDB_RUN.format(wandb_run.id)
    if mlflow_run and "mlflow" in {*names, *manifest.packages} and "start_run" not in names:
        yield _ACTIVE_MLFLOW_RUN.format(mlflow_run.info.run_id)
