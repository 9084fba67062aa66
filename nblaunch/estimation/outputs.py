"""Keeps a short run from leaving a checkpoint or a tracker's run. It imports no library itself."""

import contextlib
import hashlib
import inspect
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nblaunch.compat.launcher_calls import wrap_functions

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_FABRIC = ("lightning.fabric.fabric", "lightning_fabric.fabric")
# By module: the functions that write a checkpoint, or upload one.
_SAVERS = {
    "transformers.modeling_utils": (
        "PreTrainedModel.save_pretrained",
        "PreTrainedModel.push_to_hub",
    ),
    "transformers.trainer": (
        *("Trainer._save_checkpoint", "Trainer.save_model", "Trainer.save_state"),
        *("Trainer.init_hf_repo", "Trainer.push_to_hub"),
    ),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "safetensors.torch": ("save_file", "save_model"),
    "torch.distributed.checkpoint": ("save", "save_state_dict"),
    "deepspeed.runtime.engine": ("DeepSpeedEngine.save_checkpoint",),
    "nblaunch.training.checkpoints": ("save",),
    **dict.fromkeys(_LIGHTNING, ("Trainer.save_checkpoint",)),
    **dict.fromkeys(_FABRIC, ("Fabric.save",)),
}
# By module: the function that turns the names of trackers into the list of those to start.
_TRACKER_LISTS = {
    "transformers.trainer": ("get_reporting_integration_callbacks",),
    "accelerate.accelerator": ("filter_trackers",),
}
_CHECKPOINT_NAME = re.compile(r"\.(?:pth?|ckpt|bin|safetensors)(?:\.\w+)?$")


def discard_outputs(folder: Path, holds_fakes: Callable[[Any], bool] = lambda _: False) -> None:
    """What cannot be skipped goes into `folder`, which the ranks share and the caller deletes."""
    folder.mkdir(parents=True, exist_ok=True)
    for module, functions in _SAVERS.items():
        wrap_functions(module, functions, lambda *_, **__: None)
    for module, functions in _TRACKER_LISTS.items():
        wrap_functions(module, functions, lambda *_, **__: [])
    wrap_functions("torch.distributed.checkpoint", ["async_save"], _finished_future)
    _turn_off_trackers(folder)
    _Checkpoints(folder, holds_fakes).install()


def _finished_future(*_: Any, **__: Any) -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _turn_off_trackers(folder: Path) -> None:
    store = (folder / "mlruns").as_uri()
    os.environ.update(WANDB_MODE="disabled", MLFLOW_ALLOW_FILE_STORE="true")
    _override("wandb", "init", mode="disabled")
    _override("mlflow", "set_tracking_uri", uri=store)
    _override("mlflow.tracking.client", "MlflowClient.__init__", tracking_uri=store)
    os.environ["MLFLOW_TRACKING_URI"] = store
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they are of the other store
        os.environ.pop(name, None)
    _override("torch.utils.tensorboard.writer", "FileWriter.__init__", log_dir=folder / "events")
    _override("tensorboardX.writer", "FileWriter.__init__", logdir=str(folder / "events"))
    for module in _LIGHTNING:
        _override(module, "Trainer.__init__", logger=True, default_root_dir=str(folder))
    for module in _FABRIC:
        _override(module, "Fabric.__init__", loggers=None)


def _override(module: str, function: str, **arguments: Any) -> None:
    def call(original: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **keywords)
        bound.arguments.update(arguments)
        return original(*bound.args, **bound.kwargs)

    wrap_functions(module, [function], call)


class _Checkpoints:
    """Moves the program's own checkpoints into the folder, and its reads and renames with them.

    What it saves before it has an optimizer is taken for data, unless that has weights in it.
    """

    def __init__(self, folder: Path, holds_fakes: Callable[[Any], bool]) -> None:
        self._folder, self._holds_fakes = folder, holds_fakes
        self._is_training = False

    def install(self) -> None:
        wrap_functions("torch.optim.optimizer", ["Optimizer.__init__"], self._add_optimizer)
        wrap_functions("torch", ["save"], self._save)
        wrap_functions("builtins", ["open"], self._open)
        wrap_functions("os", ["rename", "replace"], self._rename)
        wrap_functions("os", ["remove", "unlink"], self._remove)

    def _substitute(self, path: Any) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()

    def _is_moved(self, path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and self._substitute(path).exists()

    def _is_checkpoint(self, path: Any) -> bool:
        is_named = isinstance(path, str | os.PathLike) and _CHECKPOINT_NAME.search(str(path))
        return self._is_training and bool(is_named)

    def _add_optimizer(self, initialize: Callable[..., None], *args: Any, **keywords: Any) -> None:
        self._is_training = True
        initialize(*args, **keywords)

    def _save(self, save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        import torch

        has_fakes = self._holds_fakes(obj)
        is_model = isinstance(obj, torch.nn.Module) or hasattr(obj, "_metadata")
        if isinstance(f, str | os.PathLike) and (self._is_training or has_fakes or is_model):
            f = self._substitute(f)
        with torch.serialization.skip_data() if has_fakes else contextlib.nullcontext():
            save(obj, f, *args, **kwargs)

    def _open(
        self, open: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **keywords: Any
    ) -> Any:
        is_moved = "b" in mode and (
            self._is_checkpoint(file) if "w" in mode else self._is_moved(file)
        )
        return open(self._substitute(file) if is_moved else file, mode, *args, **keywords)

    def _rename(self, rename: Callable[..., None], src: Any, dst: Any, **keywords: Any) -> None:
        if self._is_moved(src):
            rename(self._substitute(src), self._substitute(dst))
        elif not self._is_checkpoint(src):
            rename(src, dst, **keywords)

    def _remove(self, remove: Callable[..., None], path: Any, **keywords: Any) -> None:
        if self._is_moved(path):
            remove(self._substitute(path))
        elif not self._is_checkpoint(path):  # an earlier job's, which a new one would replace
            remove(path, **keywords)
