"""Installs each library's hooks when the program imports that library, and never before."""

import contextlib
import functools
from importlib import import_module
from types import ModuleType

from nblaunch.compat.stdlib import after_import
from nblaunch.integrations.patching import hook, report_failure
from nblaunch.integrations.state import HookState

# A library's module, and the module and function of this package that add the hooks to it.
_HOOKS = {
    "torch": ("torch", "install_for_torch"),
    "torch.distributed.fsdp": ("torch", "install_for_fsdp"),
    "deepspeed.runtime.engine": ("torch", "install_for_deepspeed"),
    "accelerate": ("accelerate", "install"),
    "transformers.training_args": ("transformers", "install"),
    "transformers.trainer": ("trainer", "install"),
    "lightning.pytorch": ("lightning", "install_for_trainer"),
    "pytorch_lightning": ("lightning", "install_for_trainer"),
    "lightning.fabric": ("lightning", "install_for_fabric"),
    "lightning_fabric": ("lightning", "install_for_fabric"),
    "wandb.sdk.wandb_run": ("trackers", "install_for_wandb"),
    "mlflow.tracking.client": ("trackers", "install_for_mlflow"),
}


@functools.cache
def install() -> None:
    """They do nothing until `patching.activate` has been given a state."""
    for library in _HOOKS:
        after_import(library, _install_for)


@hook("writing the last figures on speed")
def finish(state: HookState) -> None:
    """The program, or a group's cell, has ended."""
    with contextlib.suppress(RuntimeError):  # a GPU that has failed answers nothing
        if state.profiler:
            state.profiler.cancel("the program has ended before those steps")
        if state.timer:
            state.timer.write()


def _install_for(library: ModuleType) -> None:
    module, function = _HOOKS[library.__name__]
    try:
        getattr(import_module(f"{__package__}.{module}"), function)(library)
    except Exception as error:
        report_failure(f"applying options to {library.__name__}, and observing it", error)
