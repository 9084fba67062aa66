"""Learns from the last job which libraries to import, and keeps a child forkserver for them."""

from dataclasses import replace
from pathlib import Path

from nblaunch.forkserver import import_log
from nblaunch.forkserver.child import ChildForkserver, Libraries
from nblaunch.forkserver.handover import Handover, Supervise
from nblaunch.forkserver.import_log import Import
from nblaunch.forkserver.preload import LOADED
from nblaunch.forkserver.user_code import UserCode
from nblaunch.system.files import size_of

_WORTH_IT = 0.2  # seconds of a rank's imports
_NONE = Libraries({}, frozenset())


class LearnedLibraries:
    def __init__(self, log: Path, supervise: Supervise | None) -> None:
        self._logs, self._supervise = log, supervise
        self._child: ChildForkserver | None = None
        self._refused: dict[str, str] = {}  # what each module does at its import
        # Of the last job:
        self._code: UserCode | None = None
        self._log, self._jobs = log, 0
        self._inherited = _NONE  # what its ranks have had from the child forkserver
        self._size = self._learned_size = 0  # of its log

    def watch(self, handover: Handover, code: UserCode) -> Handover:
        """Has a rank of this job log its imports, in place of the last job's."""
        self._learn()
        self._log.unlink(missing_ok=True)
        self._jobs += 1
        self._log = self._logs.with_suffix(f".{self._jobs}")
        self._log.touch()
        self._code, self._inherited, self._size, self._learned_size = code, _NONE, 0, 0
        remarks = [
            f"{module} is not preloaded, since its import {effect}."
            for module, effect in self._refused.items()
        ]
        return replace(handover, import_log=str(self._log), remarks=tuple(remarks))

    def hand_over(self, handover: Handover, caller: int) -> bool:
        """For the job that is watched. Returns whether the child forkserver has taken it.

        Waiting for the child's imports is no slower than importing in every rank.
        """
        code = self._code
        assert code
        for _ in range(2):
            if not (self._child and self._suits(code) and self._child_is_sound(wait=True)):
                break
            answer = self._child.offer(handover, code.text, caller)
            if answer.taken_by:
                self._inherited = self._child.libraries
                return True
            if not answer.needs_another:
                break
            self._start_child(self._child.libraries)
        return False

    def update(self) -> None:
        """Between launches. It waits until the rank has stopped importing."""
        size, self._size = self._size, size_of(self._log)
        if size == self._size:
            self._learn()
        self._child_is_sound(wait=False)

    def close(self) -> None:
        self._log.unlink(missing_ok=True)
        self._start_child(_NONE)

    def _suits(self, code: UserCode) -> bool:
        assert self._child
        needs = self._child.libraries.needs
        return needs <= code.libraries & LOADED.packages or needs <= _available(code)

    def _learn(self) -> None:
        if not (code := self._code) or self._learned_size == (size := size_of(self._log)):
            return
        self._learned_size = size
        imports = [each for each in import_log.read(self._log) if self._is_allowed(each.module)]
        if sum(each.seconds for each in imports) < _WORTH_IT:
            return
        imports = [each for each in imports if each.library in _available(code)]
        known = self._child.libraries.modules if self._child and self._suits(code) else {}
        if sum(each.seconds for each in imports if each.module not in known) >= _WORTH_IT:
            self._start_child(_extended(self._inherited, imports, code))

    def _child_is_sound(self, wait: bool) -> bool:
        """After a refusal, another child tries the remaining modules."""
        if self._child and (refusal := self._child.refusal(wait)):
            self._refused[refusal.module] = refusal.effect
            self._start_child(self._child.libraries)
            return False
        return True

    def _is_allowed(self, module: str) -> bool:
        return not any(f"{module}.".startswith(f"{refused}.") for refused in self._refused)

    def _start_child(self, libraries: Libraries) -> None:
        if self._child:
            self._child.end()
        self._child = None
        modules = {name: it for name, it in libraries.modules.items() if self._is_allowed(name)}
        if modules and self._code:
            libraries = replace(libraries, modules=modules)
            self._child = ChildForkserver(libraries, self._code.payload, self._supervise)


def _available(code: UserCode) -> frozenset[str]:
    """What the forkserver has loaded is in every job anyway, so any mention of that counts."""
    return code.first_imports | (code.libraries & LOADED.packages)


def _extended(libraries: Libraries, imports: list[Import], code: UserCode) -> Libraries:
    first, packages = code.first_imports, {each.library for each in imports}
    modules = {each.module: each.by_statement and each.library in first for each in imports}
    # A part of a library may change things that the library's other parts do not.
    parts = {name for name in first if name.partition(".")[0] in packages - LOADED.packages}
    return Libraries(libraries.modules | modules, libraries.needs | packages | parts)
