"""When a checkpoint's files were written. That tells which job wrote them."""

import heapq
import itertools
import os
from collections.abc import Iterable, Iterator

from nblaunch.system.files import stat_of

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl", ".distcp")
_MAX_SEEN, _MAX_KEPT = 2000, 20


def checkpoint_files(paths: Iterable[str]) -> dict[str, float]:
    """The newest files that may hold a model's state, at or below these paths, with their times."""
    seen = itertools.islice((file for path in paths for file in _files(path)), _MAX_SEEN)
    times = {os.path.abspath(f): stat_of(f).st_mtime for f in seen if f.endswith(_SUFFIXES)}
    return dict(heapq.nlargest(_MAX_KEPT, times.items(), key=lambda item: item[1]))


def _files(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, _, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in names)
