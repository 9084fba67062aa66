"""Saves a rank's result, and loads it in the kernel."""

import contextlib
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping.buffers import LARGE, BufferReader
from nblaunch.shipping.definitions import LoadContext, main_namespace, received_classes
from nblaunch.shipping.pickle_files import share_pickles
from nblaunch.shipping.pickling import NotebookPickler, pickled_size
from nblaunch.shipping.unsendable import UnsendableError
from nblaunch.system.blobs import BlobStore

_VALUE, _PROBLEM = "value.pickle", "refusal.txt"
# It marks a result whose tensors move to the CPU. In any other, a device says where a rank ran.
_FROM_GPU = "from-gpu"


def save_result(value: Any, folder: Path, from_kernel: Mapping[str, int]) -> None:
    """Saves a value, or why it cannot be saved. `from_kernel` has the id of each shipped global."""
    temporary = folder.with_name(f".{folder.name}.{os.getpid()}")
    shutil.rmtree(temporary, ignore_errors=True)  # of a killed attempt that had the same pid
    temporary.mkdir(parents=True)
    problem = ""
    try:
        with (temporary / _VALUE).open("wb") as file:
            pickler = _ResultPickler(file, from_kernel, str(folder.parent))
            pickler.send(value)
            pickler.send([name for name, sent in pickler.is_sent.items() if not sent])
        pickler.buffers.write(temporary)
        share_pickles(temporary)
        if pickler.buffers.has_device_memory:
            (temporary / _FROM_GPU).touch()
    except UnsendableError as error:
        problem = (
            f"{error.describe('result', value)}. Return plain values, such as numbers or a "
            "state dict, or end the cell with `;` for no result."
        )
    except OSError as error:
        problem = f"it could not be written ({error.strerror})."
    if problem:
        for path in list(temporary.iterdir()):
            path.unlink()
        if store := BlobStore.for_file(temporary / _VALUE):
            store.free_unused()  # they may be what has filled the disk
        (temporary / _PROBLEM).write_text(problem, encoding="utf-8")
    shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
    temporary.rename(folder)


def load_result(folder: Path, namespace: Mapping[str, Any] | None = None) -> Any:
    """Returns the saved value, on the CPU and in memory of its own. None if there is none."""
    if not folder.is_dir():
        return None
    if (folder / _PROBLEM).exists():
        reason = (folder / _PROBLEM).read_text(encoding="utf-8")
        raise LaunchError(f"The job succeeded, but its result could not be sent back: {reason}")
    kernel = main_namespace() if namespace is None else namespace
    try:
        buffers = BufferReader(folder, mapped=False)
        context = LoadContext(
            namespace={"__name__": "__main__"},
            local_classes=kernel,
            buffers=buffers,
            keeps_devices=not (folder / _FROM_GPU).exists(),
        )
        with (folder / _VALUE).open("rb") as file:
            unpickler = pickle.Unpickler(file)
            value, left_out = context.load(unpickler), context.load(unpickler)
    except Exception as error:  # loading runs the user's code and imports
        raise LaunchError(
            f"The result in {folder} cannot be loaded here ({type(error).__name__}: {error}). "
            "It needs its files, and the modules and classes that it was made with."
        ) from None
    context.set_globals({name: kernel[name] for name in left_out if name in kernel})
    return value


class _ResultPickler(NotebookPickler):
    """Sends the kernel's classes both by name and by value, for a kernel that has restarted."""

    def __init__(self, file: Any, from_kernel: Mapping[str, int], job: str) -> None:
        super().__init__(file, main_namespace())
        self._from_kernel = from_kernel
        self._job = job
        self._classes: Counter[str] = Counter()
        self.is_sent: dict[str, bool] = {}  # for each global that a definition uses

    def sends_global(self, name: str) -> bool:
        """Leaves out a global that cannot be pickled, or that is large and came from the kernel."""
        if name not in self.is_sent:
            self.is_sent[name] = False
            value = self.namespace[name]
            with contextlib.suppress(UnsendableError):
                small = pickled_size(value, self.namespace) < LARGE
                self.is_sent[name] = small or self._from_kernel.get(name) != id(value)
        return self.is_sent[name]

    def matches_by_name(self, kind: type) -> bool:
        return self.is_current(kind) and kind in received_classes

    def class_token(self, kind: type, tracking_id: str) -> str:
        """Returns the same token on every rank, so that their results are of one class."""
        self._classes[kind.__qualname__] += 1
        return f"{self._job}:{kind.__qualname__}:{self._classes[kind.__qualname__]}"
