"""Keeps pandas' copy-on-write working for frames, series and indexes that share memory.

pandas lists the blocks and indexes that share an array, and copies it for one that writes while
others are listed. Its pickles drop that list, so the sharers would see each other's writes.

Pickles call `_references` and `_share`: keep their names and parameters.
"""

from collections.abc import Callable
from typing import Any

from nblaunch.compat import pandas


class _Absent:
    """Stands in the list for a sharer that has not been loaded, and may never be."""


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if pandas.is_references(kind):
        return lambda references: (_references, (pandas.count_referents(references),))
    if pandas.is_series_manager(kind):
        return _reduce_series_manager
    return _reduce_referent if pandas.is_referent(kind) else None


def _is_shared(referent: Any) -> bool:
    references = pandas.references_of(referent)
    return references is not None and pandas.count_referents(references) > 1


def _reduce_series_manager(manager: Any) -> Any:
    block, index = pandas.block_and_index(manager)
    return (type(manager), (block, index)) if _is_shared(block) else NotImplemented


def _reduce_referent(referent: Any) -> Any:
    if not _is_shared(referent):
        return NotImplemented
    make, arguments, *_ = referent.__reduce__()
    return make, arguments, (pandas.references_of(referent),), None, None, _share


def _references(count: int) -> Any:
    return pandas.make_references([_Absent] * count)


def _share(referent: Any, state: tuple[Any]) -> None:
    pandas.replace_referent(state[0], _Absent, referent)
