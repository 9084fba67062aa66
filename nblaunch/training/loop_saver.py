"""Saves a plain loop when the job's end is announced, with what it gave to `restore` or `save`.

The ranks learn of the end in the optimizer's hook. A trace function on the loop's frame then saves
before the next iteration. If that point, the step or an object is in doubt, the program's own next
`cfg.save` is the last checkpoint instead.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import linecache
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nblaunch.compat.stdlib import callers
from nblaunch.integrations.announced_end import AnnouncedEnd, first_line
from nblaunch.training.loop_source import ParsedFile, Site, StepLoop, find_step_loop, stale_object

Write = Callable[[int, dict[str, Any]], None]  # a checkpoint's step, and its objects

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = {
    *("torch", "accelerate", "deepspeed", "transformers", "lightning", "pytorch_lightning"),
    *sys.stdlib_module_names,
}

_NO_LOOP = (
    "its training loop is not of the form `start = cfg.restore(…)`, `for step in range(start, N)`"
)
_STALE = "`{}` may be up to date only there"
_LATE = "When this job's end is announced, it can save only at its own next cfg.save(), since {}."
_NEVER = "This job cannot save when its end is announced, since {}."
_NO_CALL = "it uses neither Trainer, Lightning nor cfg.restore()"
_NO_RESTORE = "it has not called cfg.restore()"
_MID_PASS = (
    "The last checkpoint is from the middle of a pass over a DataLoader. A resumed run has the "
    "same batches only if the program skips those that are done, or saves the loader's state."
)


@dataclass(frozen=True)
class _Given:
    """A call of `cfg.restore` or `cfg.save`. It keeps no model alive."""

    method: str
    stack: list[Site]
    objects: dict[str, Callable[[], Any]]

    def alive(self) -> dict[str, Any]:
        return {name: reference() for name, reference in self.objects.items()}


class LoopSaver:
    def __init__(self, end: AnnouncedEnd, write: Write, uses_config: Callable[[], bool]) -> None:
        self.end, self._write, self._uses_config = end, write, uses_config
        self._restore: _Given | None = None
        self._save: _Given | None = None
        self._sources: dict[str, ParsedFile | None] = {}
        self._is_checked = self._has_noted = self._has_put_off = False
        self._found: dict[tuple[Site, ...], StepLoop | str] = {}
        self._stepped: list[Any] = []  # the optimizers of this iteration, once the end is known

    def restored(self, objects: dict[str, Any]) -> None:
        if self.end.can_come:
            self._restore, self._save = self._record("restore", objects), None
            self._is_checked, self._stepped = False, []
            if self._has_save_call():
                self.end.report_can_save()

    def saved(self, step: int, objects: dict[str, Any], is_last: bool) -> None:
        """After the program's own `cfg.save`. `is_last` says that the end has been announced."""
        if not self.end.can_come:
            return
        self._save = self._record("save", objects)
        self.end.report_can_save(resumes=self._restore is not None)
        if is_last and (not self._restore or self._restore.objects.keys() <= objects.keys()):
            self.end.answer(step)

    def before_step(self, optimizer: Any) -> None:
        """In the hook of each optimizer."""
        if not self._is_checked:
            self._is_checked = True
            self._report_ability()
        if (self._restore or self._save) and self.end.count_step():
            self._stepped.append(optimizer)
            frames, stack = self._stack()
            if isinstance(loop := self._find(stack), StepLoop):
                frames[loop.depth].f_trace = functools.partial(self._on_line, loop)
                sys.settrace(_trace_nothing)

    def _record(self, method: str, objects: dict[str, Any]) -> _Given:
        self._found.clear()
        references = {name: _reference(each) for name, each in objects.items() if each is not None}
        return _Given(method, self._stack()[1], references)

    def _stack(self) -> tuple[list[FrameType], list[Site]]:
        """The program's frames, from the innermost. Those with no source are left out."""
        frames, sites = [], []
        for frame in callers():
            file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
            if file.startswith(_PACKAGE) or module.partition(".")[0] in _LIBRARIES:
                continue
            if file not in self._sources:
                self._sources[file] = _read(file, frame)
            if source := self._sources[file]:
                frames.append(frame)
                sites.append(Site(source, frame.f_lineno or 0))
        return frames, sites

    def _has_save_call(self) -> bool:
        return any(source.saves for source in self._sources.values() if source)

    def _report_ability(self) -> None:
        end = self.end
        if not end.can_come or (end.reported and not (self._restore or self._save)):
            return  # or a framework saves
        stack = self._stack()[1] if self._uses_config() else []
        loop = self._find(stack) if self._restore or self._save else _NO_CALL
        if isinstance(loop, StepLoop) or self._has_save_call():
            end.report_can_save(resumes=self._restore is not None)
        if isinstance(loop, str) and not self._has_noted:
            self._has_noted, options = True, end.options()
            if end.reported and (options.slurm or options.time_limit) and not options.group:
                end.note(_LATE.format(_NO_RESTORE if loop == _NO_CALL else loop))
            elif not end.reported and options.slurm and not (options.requeue or options.time_limit):
                end.note(_NEVER.format(loop))

    def _find(self, stack: list[Site]) -> StepLoop | str:
        """The loop, or the reason why only the program itself can save."""
        if (key := tuple(stack)) not in self._found:
            loop = find_step_loop(stack, self._restore.stack if self._restore else ())
            stale = loop and self._stale_object(loop)
            self._found[key] = _STALE.format(stale) if stale else loop or _NO_LOOP
        return self._found[key]

    def _stale_object(self, loop: StepLoop) -> str | None:
        given = self._restore or self._save
        assert given
        objects, saved = given.alive(), self._save.alive() if self._save else {}
        kinds = {name: _kind(each) for name, each in objects.items()}
        for name, each in objects.items():
            if each is None or (kinds[name] != "model" and saved.get(name, each) is not each):
                return name
        if not given.stack or not (call := given.stack[0].call_of(given.method)):
            return next((name for name in kinds if kinds[name] == "value"), None)
        return stale_object(call, kinds, loop, [s for s in self._sources.values() if s])

    def _on_line(self, loop: StepLoop, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno in loop.header and self._stepped:
            from nblaunch.compat.torch import without_dynamo

            without_dynamo(LoopSaver._save_between_iterations)(self, loop, frame)
        return frame.f_trace

    def _save_between_iterations(self, loop: StepLoop, frame: FrameType) -> None:
        given, step = self._restore or self._save, 0
        objects = given.alive() if given else {}
        try:
            step = operator.index(_value(loop.variable, frame)) + loop.offset
            if not self._has_put_off and _ends_a_pass(loop, frame, step):
                self._has_put_off = True  # until the code after each epoch has run
                return
            stepped, self._stepped = self._stepped, []
            if any(each is None for each in objects.values()) or _accumulates(objects, stepped):
                return
            self._write(step, objects)
        except Exception as error:
            self.end.answer(step, first_line(error))
        with contextlib.suppress(Exception):  # a sampler's `__len__` may raise anything
            if _loses_position(objects):
                self.end.note(_MID_PASS)
        self.end.answer(step)


def _value(variable: str, frame: FrameType) -> Any:
    return eval(variable, frame.f_globals, frame.f_locals)


def _ends_a_pass(loop: StepLoop, frame: FrameType, step: int) -> bool:
    for variable in loop.passes_over:
        with contextlib.suppress(Exception):  # it has no length
            if step % len(_value(variable, frame)) == 0:
                return True
    return False


def _trace_nothing(*_: Any) -> None:
    """A frame's own trace function is called only while the thread has one."""


def _read(file: str, frame: FrameType) -> ParsedFile | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has warned of its syntax already
            return ParsedFile("".join(linecache.getlines(file, frame.f_globals)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return (lambda: value) if _kind(value) == "value" else weakref.ref(value)
    except TypeError:
        return lambda: value


def _kind(value: Any) -> str:
    import torch

    if isinstance(value, torch.nn.Module):
        return "model"
    return "value" if isinstance(value, dict | list | set | torch.Tensor) else "object"


def _accumulates(objects: dict[str, Any], stepped: list[Any]) -> bool:
    """Whether an optimizer that has not stepped in this iteration has gradients, to be lost."""

    def weights(optimizers: Any) -> dict[int, Any]:
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        return {id(weight): weight for group in groups for weight in group["params"]}

    updated = weights(stepped)
    return any(w.grad is not None for k, w in weights(objects.values()).items() if k not in updated)


def _loses_position(objects: dict[str, Any]) -> bool:
    """Whether a DataLoader's iterator is in a pass, and no loader is in the checkpoint."""
    from torch.utils.data import DataLoader

    from nblaunch.compat.torch import is_in_a_pass, loader_iterator

    if any(isinstance(each, DataLoader) for each in objects.values()):
        return False
    kind = loader_iterator()
    return any(issubclass(type(each), kind) and is_in_a_pass(each) for each in gc.get_objects())


_saver: LoopSaver | None = None


def use(saver: LoopSaver | None) -> None:
    global _saver
    _saver = saver


def current() -> LoopSaver | None:
    """None in a process that is not a rank of a job."""
    return _saver


os.register_at_fork(after_in_child=lambda: use(None))
