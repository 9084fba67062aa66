"""Runs shipped code in this process's `__main__`, as Python would run a script."""

from __future__ import annotations

import builtins
import math
import os
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path
from types import CodeType, CoroutineType, FrameType, TracebackType
from typing import Any

from nblaunch.shipping.contents import CELL, Contents
from nblaunch.shipping.restoring import restore
from nblaunch.shipping.results import save_result
from nblaunch.shipping.syntax import compile_cell

_CO_COROUTINE = 0x80
_OURS = ("nblaunch.shipping.", "nblaunch.rank.halting.", "cloudpickle.")
_EVENT_LOOP = ("asyncio.", "nest_asyncio2.")


def clear_main() -> None:
    """Leave in `__main__` only what a script starts with."""
    namespace = vars(sys.modules["__main__"])
    namespace.clear()
    namespace.update(__name__="__main__", __builtins__=builtins, __annotations__={})
    namespace.update(dict.fromkeys(("__doc__", "__package__", "__loader__", "__spec__")))


def run_shipped(
    folder: Path, argv: Sequence[str], result: Path | None, held: set[str] | None = None
) -> bool:
    """Run the code and save its result. Give False if it raised, after `sys.excepthook` has run.

    A rank that lives on gives `held`: names that the kernel's do not replace, and that those which
    the code assigns will join. There, `sys.exit` ends only the code.
    """
    namespace = vars(sys.modules["__main__"])
    contents = Contents.read(folder)
    namespace["__file__"] = filename = str(folder / CELL)
    sys.argv[:] = [filename, *argv]
    from_kernel: dict[str, int] | None = None
    reached, pid, kept = math.inf, os.getpid(), held or ()
    try:
        call = restore(folder, kept=kept)
        from_kernel = {name: id(value) for name, value in namespace.items() if name not in kept}
        value = _execute(folder / CELL, contents.future_flags, call)
    except BaseException as error:
        traceback = error.__traceback__ = _without_our_frames(error.__traceback__)
        reached = traceback.tb_lineno if traceback else 0
        if isinstance(error, SystemExit) and (held is None or os.getpid() != pid):
            raise
        if isinstance(error, SystemExit) and not error.code:
            return True
        if isinstance(error, NameError) and error.name in contents.left_out:
            error.args = (f"{error}. The notebook's {contents.left_out[error.name]}",)
        sys.excepthook(type(error), error, traceback)
        return False
    finally:
        if held is not None and from_kernel is not None:
            held.update(name for name, line in contents.rebinds.items() if line < reached)
            held.update(n for n, now in list(namespace.items()) if from_kernel.get(n) != id(now))
            held.intersection_update(list(namespace))
    if result and value is not None:
        save_result(value, result, from_kernel)
    return True


def is_executing(frame: FrameType) -> bool:
    """Whether this is the frame below which the user's code runs."""
    return frame.f_code is _execute.__code__


def _execute(cell: Path, future_flags: int, call: Sequence[Any]) -> Any:
    if not call:
        parts = compile_cell(cell.read_text(encoding="utf-8"), str(cell), future_flags)
        return _run_cell(parts, vars(sys.modules["__main__"]))
    function, args = call
    value = function(*args)
    return _run_async(value) if isinstance(value, CoroutineType) else value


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


def _run_async(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run it in a loop within which `asyncio.run` works too."""
    import asyncio

    import nest_asyncio2

    if not hasattr(asyncio, "_nest_patched"):  # later cells of a group go on in the same loop
        asyncio.set_event_loop(asyncio.new_event_loop())
        nest_asyncio2.apply()
    task = asyncio.get_event_loop().create_task(coroutine)
    try:
        return task.get_loop().run_until_complete(task)
    finally:
        task.cancel()  # after an interrupt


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
