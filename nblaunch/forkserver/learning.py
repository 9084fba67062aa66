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

    def hand_over(self, handover: Handover, code: UserCode, caller: int) -> Handover | None:
        """Gives the job to the child forkserver, or else returns what to give to a fork.

        Waiting for the child's imports is no slower than importing in every rank.
        """
        self._watch(code)
        handover, remarks = replace(handover, import_log=str(self._log)), []
        for _ in range(2):
            if not (self._child and self._suits(code) and self._child_is_sound(wait=True)):
                break
            answer = self._child.offer(self._with_remarks(handover), code.text, caller)
            if answer.taken_by:
                self._inherited = self._child.libraries
                return None
            names = ", ".join(self._child.libraries.modules)
            remarks = [f"Not preloaded for this job: {names}. The cause: {answer.cold_because}."]
            if not answer.needs_another:
                break
            self._start_child(self._child.libraries)
        return self._with_remarks(handover, *remarks)

    def update(self) -> None:
        """Between launches. It waits until the rank has stopped importing."""
        size, self._size = self._size, size_of(self._log)
        if size == self._size:
            self._learn()
        self._child_is_sound(wait=False)

    def close(self) -> None:
        self._log.unlink(missing_ok=True)
        self._start_child(_NONE)

    def _watch(self, code: UserCode) -> None:
        """A rank of this job will log its imports, in place of the last job's."""
        self._learn()
        self._log.unlink(missing_ok=True)
        self._jobs += 1
        self._log = self._logs.with_suffix(f".{self._jobs}")
        self._log.touch()
        self._code, self._inherited, self._size, self._learned_size = code, _NONE, 0, 0

    def _with_remarks(self, handover: Handover, *more: str) -> Handover:
        refused = self._refused.items()
        remarks = (f"{name} is not preloaded, since its import {does}." for name, does in refused)
        return replace(handover, remarks=(*remarks, *more))

    def _suits(self, code: UserCode) -> bool:
        return self._child is not None and self._child.libraries.needs <= _always_imported(code)

    def _learn(self) -> None:
        if not (code := self._code) or self._learned_size == (size := size_of(self._log)):
            return
        self._learned_size, always = size, _always_imported(code)
        imports = [
            each
            for each in import_log.read(self._log)
            if (each.library or each.module) in always and self._is_allowed(each.module)
        ]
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


def _always_imported(code: UserCode) -> frozenset[str]:
    """A package that the forkserver has loaded is in every job anyway, so any mention counts."""
    return code.first_imports | (code.libraries & LOADED.packages)


def _extended(libraries: Libraries, imports: list[Import], code: UserCode) -> Libraries:
    modules, needs = dict(libraries.modules), set(libraries.needs)
    for each in imports:
        cause = each.library or each.module
        modules.setdefault(each.module, cause in code.first_imports and not each.in_call)
        needs.add(cause)
        if each.library and each.library not in LOADED.packages:  # as for `from trl import X`
            needs.update(name for name in code.first_imports if name.startswith(f"{cause}."))
    return Libraries(modules, frozenset(needs))
