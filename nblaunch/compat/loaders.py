"""The private parts of torch's DataLoader, by which an estimate chooses its batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nblaunch.compat.dispatch import FEATURE
from nblaunch.compat.private import private


def load_in_process(batches_of: Callable[[Callable[[], Any]], Iterator[Any]]) -> None:
    """No DataLoader starts workers. Each pass yields `batches_of(the function that loads one)`."""
    kind = private("torch.utils.data.dataloader", "_SingleProcessDataLoaderIter", FEATURE)
    private(DataLoader, "_get_iterator", FEATURE)
    load = private(kind, "_next_data", FEATURE)

    def get_iterator(loader: Any) -> Any:
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
        iterator = kind(loader)
        iterator._next_data = batches_of(functools.partial(load, iterator)).__next__
        return iterator

    DataLoader._get_iterator = get_iterator
