"""Runs shipped code in this process's `__main__`, as Python would run a script."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Awaitable, Container, Sequence
from pathlib import Path
from types import CodeType, CoroutineType, TracebackType
from typing import Any

from nblaunch.shipping.contents import CELL, Contents
from nblaunch.shipping.restoring import restore
from nblaunch.shipping.results import save_result
from nblaunch.shipping.syntax import compile_cell

_CO_COROUTINE = 0x80
_OURS = ("nblaunch.shipping.", "nblaunch.rank.group.", "cloudpickle.")
_EVENT_LOOP = ("asyncio.", "nest_asyncio2.")


def clear_main() -> None:
    """Leave in `__main__` only what a script starts with."""
    namespace = vars(sys.modules["__main__"])
    namespace.clear()
    namespace.update(__name__="__main__", __builtins__=builtins, __annotations__={})
    namespace.update(dict.fromkeys(("__doc__", "__package__", "__loader__", "__spec__")))


def run_shipped(
    folder: Path, argv: Sequence[str], result: Path | None, kept: Container[str] = ()
) -> bool:
    """Run the code and save its result. Give False if it raised, after `sys.excepthook` has run."""
    namespace = vars(sys.modules["__main__"])
    contents = Contents.read(folder)
    namespace["__file__"] = filename = str(folder / CELL)
    sys.argv[:] = [filename, *argv]
    try:
        call = restore(folder, kept=kept)
        from_kernel = {name: id(value) for name, value in namespace.items() if name not in kept}
        if call:
            value = call[0](*call[1])
            value = _run_async(value) if isinstance(value, CoroutineType) else value
        else:
            source = (folder / CELL).read_text(encoding="utf-8")
            value = _run_cell(compile_cell(source, filename, contents.future_flags), namespace)
    except SystemExit:
        raise
    except BaseException as error:
        if isinstance(error, NameError) and error.name in contents.left_out:
            error.args = (f"{error}. The notebook's {contents.left_out[error.name]}",)
        error.__traceback__ = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return False
    if result and value is not None:
        save_result(value, result, from_kernel)
    return True


def _run_cell(parts: Sequence[CodeType], namespace: dict[str, Any]) -> Any:
    async def run() -> Any:
        for part in parts:
            value = eval(part, namespace)
            value = await value if part.co_flags & _CO_COROUTINE else value
        return value

    if any(part.co_flags & _CO_COROUTINE for part in parts):
        return _run_async(run())
    statements, last = parts
    exec(statements, namespace)
    return eval(last, namespace)


def _run_async(awaitable: Awaitable[Any]) -> Any:
    """Run it in a loop within which `asyncio.run` works too."""
    import asyncio

    import nest_asyncio2

    if not hasattr(asyncio, "_nest_patched"):  # later cells of a group go on in the same loop
        asyncio.set_event_loop(asyncio.new_event_loop())
        nest_asyncio2.apply()
    return asyncio.get_event_loop().run_until_complete(awaitable)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback:
        module = f"{traceback.tb_frame.f_globals.get('__name__')}."
        if not module.startswith(_OURS if kept else _OURS + _EVENT_LOOP):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
