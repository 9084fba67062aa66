"""Writes a cell or a function, with all that it reaches, into a folder that a rank can run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.shipping.contents import (
    CELL,
    NO_PAST,
    Contents,
    Past,
    imported_packages,
    local_modules,
    shipped_text,
)
from nblaunch.shipping.importing import path_additions
from nblaunch.shipping.packer import Packer
from nblaunch.shipping.parts import Parts, link_unchanged
from nblaunch.shipping.reach import reach
from nblaunch.shipping.syntax import check_cell, compile_node, parse_cell

__all__ = [
    "check_cell",
    "imported_packages",
    "local_modules",
    "pack_cell",
    "pack_function",
    "shipped_text",
]


def pack_cell(
    source: str,
    namespace: Mapping[str, Any],
    folder: Path,
    *,
    future_flags: int = 0,
    past: Past = NO_PAST,
) -> None:
    """Ship a cell, with the names that it reads from `namespace`."""
    tree = parse_cell(source, future_flags)
    found = reach(tree)
    contents = Contents(
        future_flags=future_flags, assigns=sorted(found.assigns), rebinds=found.rebinds
    )
    with _packing(folder, namespace, contents, past) as packer:
        (folder / CELL).write_text(source, encoding="utf-8")
        packer.note_code(compile_node(tree, CELL))
        packer.reads_later |= found.later
        packer.add_names(found.reads)


def pack_function(
    function: Callable[..., Any], args: Sequence[Any], folder: Path, *, past: Past = NO_PAST
) -> None:
    """Ship a call of `function(*args)`."""
    space = getattr(function, "__globals__", {})
    namespace = space if space.get("__name__") == "__main__" else vars(sys.modules["__main__"])
    with _packing(folder, namespace, Contents(function=True), past) as packer:
        (folder / CELL).touch()
        if code := getattr(function, "__code__", None):
            packer.sources.files[code.co_filename] = CELL
            packer.sources.add_code(code)
        packer.add(getattr(function, "__name__", "function"), function, function)
        packer.add("args", tuple(args), tuple(args))


@contextlib.contextmanager
def _packing(
    folder: Path, namespace: Mapping[str, Any], contents: Contents, past: Past
) -> Iterator[Packer]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Parts(folder, "wb")) as parts:
            packer = Packer(parts, namespace, contents, past)
            yield packer
        packer.outgoing.write(folder, past.folders[::-1])
        if past.folders:
            link_unchanged(folder, past.folders)
        packer.sources.write(folder)
        packer.finish()
        contents.path_before, contents.path_after = path_additions()
        contents.write(folder)
    except OSError as error:
        raise LaunchError(
            f"The code and its values could not be written to {folder}: {error.strerror}. "
            "Make room there, or set NBLAUNCH_HOME to another folder."
        ) from None
