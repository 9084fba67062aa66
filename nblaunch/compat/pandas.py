"""The private parts of pandas that shipping uses. Importing this does not import pandas."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from nblaunch.compat.private import private

_SENDING = "Sending a DataFrame"
_OPTIONS = "Sending pandas' options"


def is_references(kind: type) -> bool:
    """Whether the class is pandas' list of those that share some memory until they write to it."""
    return _is_subclass(kind, "_libs.internals.BlockValuesRefs")


def is_referent(kind: type) -> bool:
    """Whether such a list holds the class's objects: a frame's block, or an index with an array."""
    if _is_subclass(kind, "Index"):
        return not (_is_subclass(kind, "RangeIndex") or _is_subclass(kind, "MultiIndex"))
    return _is_subclass(kind, "_libs.internals.Block")


def is_series_manager(kind: type) -> bool:
    return _is_subclass(kind, "core.internals.managers.SingleBlockManager")


def block_and_index(manager: Any) -> tuple[Any, Any]:
    """The arguments that make a series' manager. Its own pickle has only the block's array."""
    return private(manager, "blocks", _SENDING)[0], private(manager, "axes", _SENDING)[0]


def _is_subclass(kind: type, path: str) -> bool:
    in_pandas = str(kind.__module__).startswith("pandas") and "pandas" in sys.modules
    return in_pandas and issubclass(kind, private("pandas", path, _SENDING))


def _attribute(referent: Any) -> str:
    return "_references" if _is_subclass(type(referent), "Index") else "refs"


def references_of(referent: Any) -> Any:
    return private(referent, _attribute(referent), _SENDING)


def count_referents(references: Any) -> int:
    return sum(ref() is not None for ref in private(references, "referenced_blocks", _SENDING))


def make_references(referents: list[Any]) -> Any:
    references = private("pandas", "_libs.internals.BlockValuesRefs", _SENDING)()
    references.referenced_blocks = [weakref.ref(referent) for referent in referents]
    return references


def replace_referent(references: Any, old: Any, new: Any) -> None:
    listed = references.referenced_blocks
    if place := [number for number, ref in enumerate(listed) if ref() is old][:1]:
        listed[place[0]] = weakref.ref(new)
        setattr(new, _attribute(new), references)


def options(sections: tuple[str, ...]) -> dict[str, tuple[Callable[[], Any], Any]]:
    """A getter and the default for each option. `get_option` would warn of a deprecated one."""
    registered = private("pandas._config.config", "_registered_options", _OPTIONS)
    values = private("pandas._config.config", "_global_config", _OPTIONS)
    return {
        f"{section}.{name}": (partial(values[section].get, name), option.defval)
        for section in sections
        for name in values.get(section, ())
        if (option := registered.get(f"{section}.{name}"))
    }
