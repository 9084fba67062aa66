"""Searches lines for the user's `--metric` patterns, any of which may backtrack without end."""

import contextlib
import time
from collections.abc import Mapping

_TIMEOUT = 0.2  # seconds of CPU time for one line
_SLOW = 0.005  # a line that takes this long counts against the two budgets below
_HURRY_AFTER = 1.0  # seconds spent on slow lines; from then on, `_SLOW` is the timeout
_GIVE_UP_AFTER = 5.0


class MetricPattern:
    """It uses the `regex` library, since nothing can end a search by `re` in another thread."""

    def __init__(self, text: str) -> None:
        import regex  # here, or every warm rank would have it

        self._compiled = regex.compile(text)
        self.names = set(self._compiled.groupindex)
        self.has_skipped = False  # some line was not searched to its end
        self._spent = 0.0

    def search(self, line: str) -> Mapping[str, str | None]:
        """The text of each named group. Empty if the line has no match, or takes too long."""
        began = time.thread_time()
        groups = self._search(line, began) if self._spent < _GIVE_UP_AFTER else None
        if (seconds := time.thread_time() - began) >= _SLOW:
            self._spent += seconds
        self.has_skipped |= groups is None
        return groups or {}

    def _search(self, line: str, began: float) -> Mapping[str, str | None] | None:
        timeout = _TIMEOUT if self._spent < _HURRY_AFTER else _SLOW
        while True:
            with contextlib.suppress(TimeoutError, MemoryError):
                # Letting go of the GIL for each line would take far longer than the search.
                match = self._compiled.search(line, concurrent=False, timeout=timeout * 1.1)
                return match.groupdict() if match else {}
            if time.thread_time() - began >= timeout:  # the library counts other threads' time too
                return None
