"""Rebuilds the notebook's names in this process's `__main__`."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

from nblaunch.shipping.arrival import Arrival
from nblaunch.shipping.buffers import Incoming
from nblaunch.shipping.contents import Contents
from nblaunch.shipping.importing import prepare_imports
from nblaunch.shipping.parts import Parts
from nblaunch.shipping.sources import show_classes
from nblaunch.shipping.spawning import serve_spawned_processes


def restore(folder: str | os.PathLike[str], *, kept: Container[str] = ()) -> list[Any]:
    """Give `__main__` what the shipped code reaches, and leave the names in `kept` as they are.

    For a shipped function, return it and its arguments.
    """
    folder = Path(folder).absolute()
    contents = Contents.read(folder)
    namespace = vars(sys.modules["__main__"])
    prepare_imports(contents)
    serve_spawned_processes()
    buffers = Incoming(folder, mapped=True)
    arrival = Arrival(namespace=namespace, kept=kept, folder=folder, buffers=buffers, to_gpu=True)
    with contextlib.closing(Parts(folder, "rb")) as parts:
        unpickler, values = pickle.Unpickler(parts), []
        for _ in range(contents.pickles):
            parts.turn()
            values.append(arrival.load(unpickler))
    for names in () if contents.function else values:
        arrival.install(names)
    show_classes(namespace, {name: folder / file for name, file in contents.classes.items()})
    return values if contents.function else []
