"""A rank's result on its way back to the kernel."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping import definitions
from nblaunch.shipping.arrival import Arrival
from nblaunch.shipping.buffers import LARGE, Incoming, Outgoing
from nblaunch.shipping.obstacles import Unsendable
from nblaunch.shipping.pickling import Pickler, weigh

_VALUE, _REFUSAL = "value.pickle", "refusal.txt"


def save_result(value: Any, folder: Path, from_kernel: Mapping[str, int]) -> None:
    """Save a value, or why it cannot be saved. `from_kernel` has the id of each name that came."""
    aside = folder.with_name(f".{folder.name}.{os.getpid()}")
    aside.mkdir(parents=True, exist_ok=True)
    refusal = ""
    try:
        with (aside / _VALUE).open("wb") as file:
            buffers = Outgoing()
            pickler = _ResultPickler(file, buffers, from_kernel, str(folder.parent))
            pickler.send(value)
            pickler.send(pickler.left_out)
        buffers.write(aside)
    except Unsendable as error:
        refusal = (
            f"{error.describe('result', value)}. Give back plain values, such as numbers or a "
            "state dict, or end the cell with `;` for no result."
        )
    except OSError as error:
        refusal = f"it could not be written ({error.strerror})."
    if refusal:
        for part in list(aside.iterdir()):
            part.unlink()
        (aside / _REFUSAL).write_text(refusal, encoding="utf-8")
    shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt's
    aside.rename(folder)


def load_result(folder: Path, namespace: Mapping[str, Any] | None = None) -> Any:
    """The saved value, in memory of its own and on the CPU; None if there is none."""
    if not folder.is_dir():
        return None
    if (folder / _REFUSAL).exists():
        reason = (folder / _REFUSAL).read_text(encoding="utf-8")
        raise LaunchError(f"The job succeeded, but its result could not be sent back: {reason}")
    own = vars(sys.modules["__main__"]) if namespace is None else namespace
    try:
        buffers = Incoming(folder, mapped=False)
        arrival = Arrival(namespace={"__name__": "__main__"}, own=own, buffers=buffers)
        with (folder / _VALUE).open("rb") as file:
            unpickler = pickle.Unpickler(file)
            value, left_out = arrival.load(unpickler), arrival.load(unpickler)
    except Exception as error:  # loading runs the user's code and imports
        raise LaunchError(
            f"The result in {folder} cannot be loaded here ({type(error).__name__}: {error}). "
            "It needs its files, and the modules and classes that it was made with."
        ) from None
    arrival.install({name: own[name] for name in left_out if name in own})
    return value


class _ResultPickler(Pickler):
    """Sends the kernel's classes both by name and by value, for a kernel that has restarted."""

    def __init__(
        self, file: Any, buffers: Outgoing, from_kernel: Mapping[str, int], job: str
    ) -> None:
        super().__init__(file, vars(sys.modules["__main__"]), buffers)
        self._from_kernel = from_kernel
        self._job = job
        self._classes: Counter[str] = Counter()
        self._chosen: dict[str, bool] = {}

    @property
    def left_out(self) -> list[str]:
        return [name for name, chosen in self._chosen.items() if not chosen]

    def carried(self, names: Iterable[str], certain: bool) -> dict[str, Any]:
        known = [name for name in names if name in self.namespace and not name.startswith("__")]
        return {name: self.namespace[name] for name in known if self._goes_along(name)}

    def _goes_along(self, name: str) -> bool:
        """A method's global must not fail the result, nor bring the kernel its data set back."""
        if name not in self._chosen:
            self._chosen[name] = False
            value = self.namespace[name]
            with contextlib.suppress(Unsendable):
                small = weigh(value, self.namespace) < LARGE
                self._chosen[name] = small or self._from_kernel.get(name) != id(value)
        return self._chosen[name]

    def shares(self, kind: type) -> bool:
        current = definitions.look_up(self.namespace, kind.__qualname__) is kind
        return current and kind in definitions.arrived

    def token(self, kind: type, tracked: str) -> str:
        """The same on every rank, so that their results are of one class."""
        self._classes[kind.__qualname__] += 1
        return f"{self._job}:{kind.__qualname__}:{self._classes[kind.__qualname__]}"
