"""`log()`: a rank's own metrics, one line for each call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.rank.events import own_rank, run_folder
from nblaunch.rank.scalars import InFlight, scalar
from nblaunch.store.files import open_for_append

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 256
MAX_STEP = 2**53  # beyond it, a chart's floats cannot tell steps apart
POLL_SECONDS = 0.05
PATIENCE_SECONDS = 5.0  # at exit; a GPU that is stuck in a collective never delivers


def log(metrics: Mapping[str, Any] | None = None, /, step: Any = None, **more: Any) -> None:
    """Record numbers or scalar tensors for the charts and `job.metrics()`.

    With no `step`, the last step is used until a name repeats, which begins the next one.
    Outside a job, the values are printed.
    """
    if metrics is not None:
        if not isinstance(metrics, Mapping):
            raise LaunchError(
                f"log() needs a name for each value, not a bare {type(metrics).__name__}. "
                "Write log(loss=loss) or log({'loss': loss})."
            )
        more = {**metrics, **more}
        given = more.pop("step", None)
        step = given if step is None else step
    if more:
        (_logger or _open()).log(step, more)


def count_from(step: int) -> None:
    """Go on from a checkpoint's step, for calls that give none."""
    (_logger or _open()).begin(step)


def reset() -> None:
    """Write what is still on its way, and let the next `log()` find its run folder afresh."""
    global _logger
    if _logger:
        _logger.close()
    _logger = None


class _Logger:
    def __init__(self) -> None:
        run = run_folder()
        self._path = run.metrics(own_rank()) if run else None
        self._descriptor: int | None = None
        self._torn = False
        self._names: set[str] = set()
        self._step = 0
        self._names_at_step: set[str] = set()
        self._waiting: deque[tuple[int, int, dict[str, Any]]] = deque()
        self._lock = threading.Lock()
        self._courier: threading.Thread | None = None

    def begin(self, step: int) -> None:
        self._step, self._names_at_step = step, set()

    def log(self, step: Any, values: dict[str, Any]) -> None:
        late = bool(self._waiting)  # lines keep their order
        for name, value in values.items():
            if name not in self._names:
                self._admit(name)
            if type(value) is not float:
                value = values[name] = scalar(name, value)
                late = late or isinstance(value, InFlight)
        if step is None:
            step = self._step + (not self._names_at_step.isdisjoint(values))
        elif type(step) is not int or abs(step) > MAX_STEP:
            step = _whole(step)
        if step == self._step:
            self._names_at_step.update(values)
        else:
            self._step, self._names_at_step = step, set(values)
        (self._defer if late else self._emit)(step, time.time_ns(), values)

    def close(self) -> None:
        if courier := self._courier:
            courier.join(PATIENCE_SECONDS)
        with self._lock:
            self._waiting.clear()
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _admit(self, name: Any) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise LaunchError(
                f"A metric's name is text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}."
            )
        if len(self._names) >= MAX_NAMES:
            raise LaunchError(
                f"log() takes at most {MAX_NAMES:,} different names, and {name!r} is one more. "
                "If the names hold a step or an index, pass that as step= instead."
            )
        self._names.add(name)

    def _defer(self, step: int, now: int, values: dict[str, Any]) -> None:
        with self._lock:
            self._waiting.append((step, now, values))
            if not self._courier:
                self._courier = threading.Thread(target=self._deliver, daemon=True)
                self._courier.start()

    def _deliver(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with self._lock:
                while self._waiting and _arrived(self._waiting[0][2]):
                    step, now, values = self._waiting[0]
                    self._emit(step, now, {name: float(value) for name, value in values.items()})
                    self._waiting.popleft()
                if not self._waiting:
                    self._courier = None
                    return

    def _emit(self, step: int, now: int, values: dict[str, float]) -> None:
        if self._path is None:
            _print(step, values)
            return
        numbers: Any = values.values()
        if not math.isfinite(sum(numbers)):
            numbers = map(json.dumps, numbers)
        line = (_template(*values) % (step, now // 1000, *numbers)).encode()
        if self._torn:
            line = b"\n" + line
        try:
            if self._descriptor is None:
                self._descriptor = open_for_append(self._path)
            if os.write(self._descriptor, line) < len(line):
                raise OSError("the disk is full")
            self._torn = False
        except OSError as error:
            if not self._torn:
                with contextlib.suppress(OSError):
                    print(f"nblaunch: metrics are being lost: {error}", file=sys.stderr)
            self._torn = True


@functools.lru_cache(maxsize=256)
def _template(*names: str) -> str:
    """A line of JSON to fill in, since json.dumps alone would take as long as the whole call."""
    pairs = ",".join(json.dumps(name).replace("%", "%%") + ":%s" for name in names)
    return '{"step":%d,"time":%de-6,"values":{' + pairs + "}}\n"


def _arrived(values: dict[str, Any]) -> bool:
    return all(type(value) is float or value.arrived() for value in values.values())


def _whole(step: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if int(step) == step and abs(int(step)) <= MAX_STEP:
            return int(step)
    raise LaunchError(f"log() takes a whole number up to 2**53 as its step, not {step!r:.60}.")


def _print(step: int, values: dict[str, float]) -> None:
    rank = f"[rank {own_rank()}] " if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    pairs = " ".join(f"{name}={value:.6g}" for name, value in values.items())
    print(f"{rank}step={step} {pairs}\n", end="", flush=True)  # one write, as ranks share stdout


_logger: _Logger | None = None


def _open() -> _Logger:
    global _logger
    _logger = _Logger()
    atexit.unregister(reset)
    atexit.register(reset)
    return _logger


def _forget() -> None:
    """A forked child must neither write its parent's waiting lines nor take its lock."""
    global _logger
    _logger = None


os.register_at_fork(after_in_child=_forget)
