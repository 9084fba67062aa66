"""Sends the hooks that torch calls for all modules or all optimizers, and keeps hooks' ids apart.

Pickles call `_install`: keep its name and parameters.
"""

import functools
import time
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from nblaunch.compat import torch_hooks
from nblaunch.compat.stdlib import after_import

_Tables = dict[tuple[str, str], torch_hooks.HookTable]

_installed: _Tables = {}  # by the last cell, on a group's rank


class KernelHooks:
    """The kernel's global hooks. Loading its pickle registers them."""

    def __init__(self) -> None:
        self.tables: _Tables = {}
        for place, table in torch_hooks.global_tables().items():
            if own := {key: hook for key, hook in table.items() if not _is_of_a_library(hook)}:
                self.tables[place] = own

    def named(self) -> Iterator[tuple[str, Any]]:
        """Yields each hook, after its name for a message."""
        for (_, name), table in self.tables.items():
            kind = torch_hooks.global_table_kind(name)
            for hook in filter(callable, table.values()):
                yield f"<the global {kind} hook {getattr(hook, '__name__', hook)}>", hook

    def __reduce__(self) -> Any:
        return _install, (self.tables, torch_hooks.has_full_backward_hooks())


def _is_of_a_library(hook: Any) -> bool:
    """torch and nblaunch register their own hooks in each process that needs them."""
    return str(getattr(hook, "__module__", "")).startswith(("torch.", "nblaunch."))


def _install(tables: _Tables, is_full_backward: bool | None) -> None:
    torch_hooks.set_full_backward_hooks(is_full_backward)
    for (module, name), hooks in tables.items():
        table = getattr(import_module(module), name)
        # A module of the user's may have registered a hook again, when it was imported here.
        present = [_code_of(hook) for hook in table.values() if callable(hook)]
        new = {key: hook for key, hook in hooks.items() if _code_of(hook) not in present}
        # nblaunch's hooks may be older than `separate_hook_ids`. It never uses their handles.
        own = {-1 - key if key in new else key: hook for key, hook in table.items()}
        table.clear()
        table.update(own | new)
        _installed[module, name] = new


def _code_of(hook: Any) -> Any:
    return getattr(hook, "__code__", hook)


def remove_installed() -> None:
    """Removes the kernel's hooks, since a group's next cell brings those that it still has."""
    for place, hooks in _installed.items():
        for key in hooks:
            torch_hooks.global_tables()[place].pop(key, None)
    _installed.clear()


@functools.cache
def separate_hook_ids() -> None:
    """Makes this process number its hooks from the time on, and not from 0 as the kernel does.

    A hook with the id of one that was sent, or that a result brings, would replace it.
    """

    def start_ids(hooks: ModuleType) -> None:
        hooks.RemovableHandle.next_id += time.time_ns() // 1000

    after_import("torch.utils.hooks", start_ids)
