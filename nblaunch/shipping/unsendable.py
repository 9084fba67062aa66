"""Explains a value that cannot be pickled: what it is, where it is, and what to do."""

from dataclasses import dataclass
from typing import Any

from nblaunch.compat import pickling
from nblaunch.shipping.parts import places_of


@dataclass(frozen=True)
class UnsendableReason:
    what: str
    advice: str = "Create it in the launched code, so that each rank has its own."


_FILE = UnsendableReason("a file object", "Send its path, and open it in the launched code.")
_ACCELERATE_STATE = UnsendableReason("Accelerate's state, which is set up for one process")
_LIGHTNING = UnsendableReason(
    "Lightning's Trainer or Fabric, which is set up for the kernel's process",
    "Move the line that creates it into the launched code, and give the number of ranks with -n.",
)
_GENERATOR = UnsendableReason(
    "a generator", "Create it in the launched code, or send a list of its items."
)
_CONNECTION = UnsendableReason("a connection", "Connect in the launched code.")
_WRITER = UnsendableReason(
    "a TensorBoard writer", "Create it in the launched code, on rank 0, with the same folder."
)
_WRAPPED = UnsendableReason(
    "a model that is tied to a process group", "Send the plain model, and wrap it on the ranks."
)

# A key is a class's top-level package and its name. It covers the subclasses too.
_REASONS = {
    **dict.fromkeys((*pickling.FILE_CLASSES, "mmap.mmap", "h5py.HLObject"), _FILE),
    **dict.fromkeys(pickling.LOCK_CLASSES, UnsendableReason("a lock")),
    "builtins.generator": _GENERATOR,
    "builtins.async_generator": _GENERATOR,
    "builtins.coroutine": UnsendableReason(
        "a coroutine", "Call its function in the launched code."
    ),
    "threading.Thread": UnsendableReason("a thread"),
    "concurrent.Executor": UnsendableReason("a pool of workers"),
    pickling.SOCKET_CLASS: _CONNECTION,
    "sqlite3.Connection": _CONNECTION,
    "ipywidgets.Widget": UnsendableReason(
        "a widget", "Put its value in a variable in an earlier cell, and use that variable."
    ),
    "IPython.InteractiveShell": UnsendableReason(
        "the IPython shell", "A rank has none: do without it."
    ),
    "nblaunch.Job": UnsendableReason(
        "a Job", "Put what you need of it, such as its result(), in a variable in an earlier cell."
    ),
    "accelerate.Accelerator": UnsendableReason("an Accelerator, which is set up for one process"),
    "accelerate.PartialState": _ACCELERATE_STATE,
    "accelerate.AcceleratorState": _ACCELERATE_STATE,
    "transformers.TrainingArguments": UnsendableReason(
        "a TrainingArguments, which is set up for one process"
    ),
    "transformers.Trainer": UnsendableReason("a Trainer, which is set up for one process"),
    **dict.fromkeys(("lightning.Trainer", "pytorch_lightning.Trainer"), _LIGHTNING),
    **dict.fromkeys(("lightning.Fabric", "lightning_fabric.Fabric"), _LIGHTNING),
    "torch.ProcessGroup": UnsendableReason("a process group"),
    "torch.DistributedDataParallel": _WRAPPED,
    "torch.FullyShardedDataParallel": _WRAPPED,
    **dict.fromkeys(("torch.SummaryWriter", "tensorboardX.SummaryWriter"), _WRITER),
    "wandb.Config": UnsendableReason(
        "the config of a wandb run",
        "Put dict(wandb.config) in a variable in an earlier cell, and use that variable.",
    ),
    pickling.LOADER_ITERATOR_CLASS: UnsendableReason(
        "a DataLoader's iterator", "Send the DataLoader, and iterate over it in the launched code."
    ),
}


class UnsendableError(Exception):
    """Pickling stopped at `value`."""

    def __init__(self, value: Any, reason: UnsendableReason) -> None:
        super().__init__(reason.what)
        self.value = value
        self.reason = reason

    def describe(self, name: str, root: Any) -> str:
        """Returns a clause such as: `data.file` (which `train` uses) is a file object."""
        (place,) = places_of([self.value], name, root)
        return f"{place} is {self.reason.what}" if place else f"`{name}` holds {self.reason.what}"


def known_reason(kind: type) -> UnsendableReason | None:
    return next((_REASONS[name] for name in class_names(kind) if name in _REASONS), None)


def class_names(kind: type) -> list[str]:
    """Returns the class and its bases, each as its top-level package and its name."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__]
