"""Watches a job's output grow: records how the logs interleave, and notices a long silence."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping

from nblaunch.readers.stacks import explain
from nblaunch.spec import variables
from nblaunch.store import stacks
from nblaunch.store.files import append_line, size_of
from nblaunch.store.folder import RunFolder


class Activity:
    def __init__(self, run: RunFolder, environ: Mapping[str, str]) -> None:
        self._run, self._silence = run, variables.seconds(environ, variables.SILENCE)
        self._patience = self._silence
        self._sizes: dict[str, int] = {}
        self._logged = 0
        self._writer: str | None = None  # the stream that grew last
        self._began = self._last_sign = time.monotonic()
        self._next_look = 0.0
        self._request: str | None = None
        self.hang = ""

    def look(self, running: bool) -> None:
        now = time.monotonic()
        if now < self._next_look:
            return
        # A coarser order later on keeps a week's record small.
        self._next_look = now + min(2.0, (now - self._began) / 500)
        if self._record_logs() | self._logged_more() or not running:
            self._last_sign, self._patience = now, self._silence
            self._request, self.hang = None, ""
        elif now - self._last_sign > self._patience:
            with contextlib.suppress(OSError):
                self._request = self._request or stacks.request(self._run)
                if answer := stacks.answer(self._run, self._request):
                    self.hang, self._request = explain(answer), None
                    self._patience = 2 * (now - self._last_sign)  # a quiet job may yet move on

    def _record_logs(self) -> bool:
        """A line goes down only when the turn passes from one stream to another."""
        sizes = {stream: size_of(self._run.log(stream)) for stream in self._run.streams()}
        grown = [stream for stream, size in sizes.items() if size > self._sizes.get(stream, 0)]
        for stream in sorted(grown, key=lambda stream: stream != self._writer):
            if self._writer not in (None, stream):
                turn = {"stream": self._writer, "size": self._sizes[str(self._writer)]}
                with contextlib.suppress(OSError):
                    append_line(self._run.log_order, turn)
            self._writer, self._sizes[stream] = stream, sizes[stream]
        return bool(grown)

    def _logged_more(self) -> bool:
        before = self._logged
        self._logged = sum(size_of(self._run.metrics(rank)) for rank in self._run.ranks())
        return self._logged > before
