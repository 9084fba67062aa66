"""Follows how a job's files grow: the order of its logs, and how long it has been silent."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path

from nblaunch.diagnosis.collectives import explain_hang
from nblaunch.spec import variables
from nblaunch.store.events import RankEvents, TensorBoardOpened
from nblaunch.store.folder import RunFolder
from nblaunch.store.requests import received_stacks, request_stacks
from nblaunch.system.files import append_line, size_of
from nblaunch.system.log import log_failure
from nblaunch.system.polling import CHANGES, Poller

# A longer gap between two checks means that this process was suspended, and perhaps the job too.
_LONGEST_GAP = 1.5


class ActivityWatch:
    def __init__(self, run: RunFolder, ranks: RankEvents, environ: Mapping[str, str]) -> None:
        self._run, self._ranks, self._poller = run, ranks, Poller()
        self._first_look = self._next_look = variables.seconds(environ, variables.SILENCE)
        self._sizes: dict[str, int] = {}
        self._metrics_size = 0
        self._writer: str | None = None  # the stream that grew last
        self._began = self._checked = time.monotonic()
        self._next_read = 0.0
        self._request: str | None = None
        self.silence = 0.0  # seconds since the last step, metric or output
        self.longest_silence = 0.0  # of those that have ended
        self.hang = ""  # where the ranks are, after a long silence

    def check(self, running: bool) -> None:
        """The stacks of a job that is `running` are compared after a long silence."""
        now = time.monotonic()
        self.silence += min(now - self._checked, _LONGEST_GAP)
        self._checked = now
        is_long = running and self.silence > self._next_look
        if now < self._next_read or not (self._poller.is_due() or is_long):
            return
        # A coarser order later on keeps a week's record small.
        self._next_read = now + min(2.0, (now - self._began) / 500)
        if not self.read() and is_long:
            with log_failure("ask for the ranks' stacks"):
                self._request = self._request or request_stacks(self._run)
                if (stacks := received_stacks(self._run, self._request)) is not None:
                    self.hang, self._request = explain_hang(stacks), None
                    self._next_look = 2 * self.silence  # a quiet job may yet move on

    def read(self) -> bool:
        """Look at the files now. Returns whether the job has made progress."""
        if has_grown := self._record_log_order() | self._metrics_grew():
            self.longest_silence = max(self.longest_silence, self.silence)
            self.reset()
            CHANGES.note()
        return has_grown

    def reset(self) -> None:
        self.silence, self._next_look = 0.0, self._first_look
        self._request, self.hang = None, ""

    def _record_log_order(self) -> bool:
        """Add a line whenever another stream begins to write. Returns whether any has grown."""
        sizes = {stream: size_of(self._run.log(stream)) for stream in self._run.streams()}
        grown = [stream for stream, size in sizes.items() if size > self._sizes.get(stream, 0)]
        for stream in sorted(grown, key=lambda stream: stream != self._writer):
            if self._writer not in (None, stream):
                turn = {"stream": self._writer, "size": self._sizes[str(self._writer)]}
                with log_failure("record the order of the logs"):
                    append_line(self._run.log_order, turn)
            self._writer, self._sizes[stream] = stream, sizes[stream]
        return bool(grown)

    def _metrics_grew(self) -> bool:
        """Steps and displayed outputs count too."""
        run, before = self._run, self._metrics_size
        files = [
            *map(run.metrics, self._ranks.processes),
            *map(run.output_index, run.displaying_ranks()),
            *itertools.starmap(run.hook_metrics, run.hook_files()),
        ]
        for process, opened in self._ranks.every(TensorBoardOpened):
            files += [Path(opened.path), run.copy_of(process.rank, opened.path)]
        self._metrics_size = sum(map(size_of, files))
        return self._metrics_size > before
