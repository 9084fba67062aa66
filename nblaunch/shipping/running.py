"""Runs shipped code in this process's `__main__`, as Python would run a script."""

import builtins
import contextlib
import functools
import math
import os
import pickle
import sys
from collections.abc import Container, Coroutine, Sequence
from inspect import CO_COROUTINE
from pathlib import Path
from types import CodeType, CoroutineType, FrameType, TracebackType
from typing import Any

from nblaunch.shipping import global_hooks
from nblaunch.shipping.buffers import BufferReader
from nblaunch.shipping.contents import CELL, CodeManifest
from nblaunch.shipping.definitions import LoadContext, main_namespace
from nblaunch.shipping.device_strings import move_call, move_named
from nblaunch.shipping.library_settings import adopt_settings
from nblaunch.shipping.pickle_files import PickleFiles
from nblaunch.shipping.placeholders import placeholder
from nblaunch.shipping.results import save_result
from nblaunch.shipping.search_path import prepare_imports
from nblaunch.shipping.sources import register_class_sources
from nblaunch.shipping.spawning import send_definitions_on_spawn
from nblaunch.shipping.syntax import compile_cell
from nblaunch.shipping.variables import NO_EDITS, VariableEdits

# The modules whose frames a traceback leaves out. Those of the event loop go only at its start.
_HIDDEN = (
    f"{__package__}.",
    "nblaunch.compat.pickling.",
    "nblaunch.integrations.patching.",
    "nblaunch.rank.interrupts.",
    "cloudpickle.",
)
_EVENT_LOOP = ("asyncio.", "nest_asyncio2.")


def clear_main() -> None:
    """Leaves in `__main__` only what a script starts with."""
    namespace = main_namespace()
    namespace.clear()
    namespace.update(__name__="__main__", __builtins__=builtins, __annotations__={})
    namespace.update(dict.fromkeys(("__doc__", "__package__", "__loader__", "__spec__")))


def restore(folder: str | os.PathLike[str], protected: Container[str] = ()) -> list[Any]:
    """Loads the shipped globals into `__main__`, except for the names in `protected`.

    Returns the function and its arguments if a function was shipped, and else an empty list.
    """
    folder = Path(folder).absolute()
    manifest = CodeManifest.read(folder)
    namespace = main_namespace()
    prepare_imports(manifest)
    send_definitions_on_spawn()
    buffers = BufferReader(folder, mapped=True)
    context = LoadContext(
        namespace=namespace, protected=protected, folder=folder, buffers=buffers, to_gpu=True
    )
    global_hooks.separate_hook_ids()
    global_hooks.remove_installed()
    for name in (name for name in manifest.deleted if name not in protected):
        namespace.pop(name, None)
    before = dict(namespace)
    values, missing = _load_values(manifest, context)
    del values[: manifest.before_function]
    for names in values[2:] if manifest.function else values:
        if type(names) is dict:  # the others have done their work by being loaded
            context.set_globals(names)
    register_class_sources(namespace, folder, manifest.classes)
    loaded = {name: value for name, value in namespace.items() if before.get(name) is not value}
    move_named(loaded, context)
    context.set_globals(loaded)
    call = move_call(values[0], values[1], context) if manifest.function else []
    for theirs, own in context.moved_devices.items():
        print(f"nblaunch: The notebook's {theirs} is {own} on this rank.", file=sys.stderr)
    # A class that was left out as a variable may have come along with an instance.
    stood_for = (missing.keys() & manifest.kinds.keys()) - loaded.keys()
    context.set_globals({n: placeholder(manifest.kinds[n], missing[n]) for n in sorted(stood_for)})
    adopt_settings(manifest.settings)
    return call


def _load_values(manifest: CodeManifest, context: LoadContext) -> tuple[list[Any], dict[str, str]]:
    """Returns what each pickle holds, and the reason for each global that is missing."""
    values: list[Any] = []
    first_unnamed = manifest.pickles - len(manifest.unnamed)
    with contextlib.closing(PickleFiles(context.folder, "rb")) as files:
        unpickler = pickle.Unpickler(files)
        try:
            while len(values) < manifest.pickles:
                files.open_next()
                values.append(context.load(unpickler))
        except Exception as error:  # such as a module that only the kernel's Python has
            if len(values) < first_unnamed:
                raise
            # Each pickle may refer to parts of the earlier ones, so none can be skipped.
            rest = manifest.unnamed[len(values) - first_unnamed :]
            why = f"was not loaded, since loading `{rest[0]}` failed ({error}). Write its name in "
            return values, manifest.left_out | {n: f"`{n}` {why}the launched code." for n in rest}
    return values, manifest.left_out


def run_shipped(
    folder: Path,
    argv: Sequence[str],
    result: Path | None,
    held: set[str] | None = None,
    edits: VariableEdits = NO_EDITS,
) -> bool:
    """Runs the code and saves its result. If it raises, calls `sys.excepthook` and returns False.

    A rank of a group passes `held`, the names that its cells have assigned. The kernel's values do
    not replace these, and the names that this code assigns are added to the set. In a group,
    `sys.exit` ends only the code, not the rank.
    """
    namespace = main_namespace()
    manifest = CodeManifest.read(folder)
    namespace["__file__"] = filename = str(folder / CELL)
    sys.argv[:] = [filename, *argv]
    from_kernel: dict[str, int] | None = None
    last_line, pid, kept = math.inf, os.getpid(), held or ()
    try:
        call = restore(folder, kept)
        from_kernel = {name: id(value) for name, value in namespace.items() if name not in kept}
        value = _execute(folder / CELL, manifest, call, edits)
    except BaseException as error:
        traceback = error.__traceback__ = _without_our_frames(error.__traceback__)
        last_line = traceback.tb_lineno if traceback else 0
        if isinstance(error, SystemExit) and (held is None or os.getpid() != pid):
            raise
        if isinstance(error, SystemExit) and not error.code:
            return True
        if isinstance(error, NameError) and error.name in manifest.left_out:
            error.args = (f"{error}. The notebook's {manifest.left_out[error.name]}",)
        sys.excepthook(type(error), error, traceback)
        return False
    finally:
        if held is not None and from_kernel is not None:
            held.update(name for name, line in manifest.rebinds.items() if line < last_line)
            held.update(n for n, now in namespace.copy().items() if from_kernel.get(n) != id(now))
            held.intersection_update(list(namespace))
    if result and value is not None:
        save_result(value, result, from_kernel)
    return True


def is_executing(frame: FrameType) -> bool:
    """Whether this is the frame below which the user's code runs."""
    return frame.f_code is _execute.__code__


def _execute(cell: Path, manifest: CodeManifest, call: Sequence[Any], edits: VariableEdits) -> Any:
    if not call:
        earlier = main_namespace().keys() - {*manifest.unnamed, *manifest.kinds}
        edit = functools.partial(edits.edit_tree, place="the cell", earlier=earlier)
        source = cell.read_text(encoding="utf-8")
        parts = compile_cell(source, str(cell), manifest.future_flags, edit)
        edits.edit_globals(main_namespace())
        return _run_cell(parts, main_namespace())
    function, args = edits.edit_call(*call)
    edits.edit_globals(main_namespace())
    value = function(*args)
    return _run_async(value) if isinstance(value, CoroutineType) else value


def _run_cell(parts: Sequence[CodeType], namespace: dict[str, Any]) -> Any:
    async def run() -> Any:
        for part in parts:
            value = eval(part, namespace)
            value = await value if part.co_flags & CO_COROUTINE else value
        return value

    if any(part.co_flags & CO_COROUTINE for part in parts):
        return _run_async(run())
    statements, last = parts
    exec(statements, namespace)
    return eval(last, namespace)


def _run_async(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine in an event loop within which `asyncio.run` works too."""
    import asyncio

    import nest_asyncio2

    # Later cells of a group find asyncio patched, and go on in the same loop.
    if "nest_asyncio" not in asyncio.run.__module__:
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
        if not module.startswith(_HIDDEN if kept else _HIDDEN + _EVENT_LOOP):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
