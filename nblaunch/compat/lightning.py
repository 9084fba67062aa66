"""Lightning's private parts. No callback runs late enough to save after a batch or an epoch."""

import os
import sys
from typing import Any

from nblaunch.compat.private import private

_FEATURE = "Saving Lightning before a job's end"

# These modules note the rank as they are imported, in `rank_zero_only.rank`.
RANK_READERS = (
    "lightning.fabric.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
    "torchmetrics.utilities.prints",
)


def read_rank_again() -> None:
    """For a rank that has inherited those modules from the forkserver."""
    for name in sys.modules.keys() & RANK_READERS:
        module = sys.modules[name]
        if name.startswith("torchmetrics"):
            rank = int(os.environ.get("LOCAL_RANK", 0))
        else:
            rank = private(module, "_get_rank", "a warm start")() or 0
        module.rank_zero_only.rank = rank


def loop_classes(package: str) -> tuple[Any, Any]:
    """The loop over the epochs, and the loop over one epoch's batches."""
    fit = private(f"{package}.loops", "_FitLoop", _FEATURE)
    epoch = private(f"{package}.loops", "_TrainingEpochLoop", _FEATURE)
    for owner, name in (
        (fit, "on_advance_end"),
        (epoch, "on_advance_end"),
        (epoch, "on_run_start"),
    ):
        private(owner, name, _FEATURE)
    return fit, epoch


def cluster_environment(trainer: Any) -> Any:
    return private(trainer, "_accelerator_connector.cluster_environment", _FEATURE)


def batches_done(trainer: Any) -> int:
    """In this epoch."""
    return int(private(trainer, "fit_loop.epoch_loop.batch_progress.current.ready", _FEATURE))


def close_epoch(trainer: Any) -> None:
    """As the next epoch would. Under `max_steps`, a resume would else end this one once more."""
    private(trainer, "fit_loop.epoch_loop.batch_progress.reset_on_run", _FEATURE)()


def end_epoch_as_usual(trainer: Any) -> None:
    """At the end of a resumed epoch, Lightning leaves out the schedulers that follow a metric.

    Before 2.5 it also steps the others twice. A metric that is missing would be an error.
    """
    configs = (config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau)
    if all(config.monitor in trainer.callback_metrics for config in configs):
        private(trainer.fit_loop, "_restarting", _FEATURE)
        trainer.fit_loop._restarting = False


def train_loaders(trainer: Any) -> list[Any]:
    return list(private(trainer, "fit_loop._combined_loader.flattened", _FEATURE))


def skip_batches(trainer: Any, count: int) -> None:
    """Draws again what a resumed epoch has drawn. Lightning only counts those batches."""
    fetcher = private(trainer, "fit_loop._data_fetcher", _FEATURE)
    if not hasattr(fetcher, "prefetch_batches"):  # `training_step` draws its batches itself
        return
    if trainer.current_epoch:
        iter(fetcher)
    else:  # whose iterator is made before the first hook
        fetcher.fetched = private(fetcher, "fetched", _FEATURE) - count
    for _ in range(count):
        next(fetcher, None)
