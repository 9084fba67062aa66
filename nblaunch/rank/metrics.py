"""`log()`: writes a rank's metrics, one line for each call, without waiting for a GPU."""

import atexit
import contextlib
import functools
import itertools
import json
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nblaunch.errors import LaunchError
from nblaunch.metrics.counting import Record, StepCounter
from nblaunch.metrics.names import identity, standard
from nblaunch.rank import display
from nblaunch.rank.scalars import PendingScalar, to_scalar
from nblaunch.store.events import Noticed, RankEvents, own_rank, report, run_folder
from nblaunch.store.folder import RunFolder
from nblaunch.store.losses import record_loss
from nblaunch.store.outputs import Bundle
from nblaunch.system.files import Tail, open_for_append, write_all

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 256
MAX_STEP = 2**53  # beyond it, a chart's floats cannot tell steps apart
_POLL_INTERVAL = 0.05  # seconds
_COPY_TIMEOUT = 5.0  # seconds; a GPU that has failed, or is stuck in a collective, ends no copy

# The step, the time in nanoseconds, the values, and what was added to the step that was given.
_Line = tuple[int, int, dict[str, Any], int]


def log(metrics: Mapping[str, Any] | None = None, /, step: Any = None, **more: Any) -> None:
    """Record numbers or scalar tensors for the charts and `job.metrics()`.

    Text, a list of texts, an image, a figure or a table goes to the view and `job.outputs()`.
    With no `step`, the last step is used until a name repeats, which begins the next one.
    A `step` that starts again, as in each epoch, continues after the earlier steps.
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
        (_writer or _open_writer()).log(step, more)


def log_to(path: Path, step: int | None, values: Mapping[str, Any]) -> None:
    """Like `log`, but for what a hook takes from a framework, which has a file of its own."""
    if path not in _hook_writers:
        _hook_writers[path] = _HookWriter(path)
        _close_at_exit()
    _hook_writers[path].log(step, dict(values))


def latest_step() -> int | None:
    """The step of the latest call to `log()`, if there was one."""
    return _writer.latest_step if _writer else None


def count_from(step: int) -> None:
    """Set the step from which calls to `log()` without a step continue."""
    (_writer or _open_writer()).count_from(step)


def reset() -> None:
    """Write the pending lines, and let the next `log()` look up its run folder again."""
    for writer in filter(None, (_writer, *_hook_writers.values())):
        writer.close()
    _drop_writer()


class _MetricsWriter:
    """Appends lines to the rank's metrics file. A thread writes those that wait for a GPU."""

    _REPLACED = (
        "log() was given more than one {name} for step {step}, and the charts and job.metrics() "
        "have only the last. The same may hold for other steps and names. Leave out step=, or "
        "give each value a step or a name of its own."
    )

    def __init__(self, path: Path | None, earlier: Iterable[Record] = ()) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._write_failed = False
        self._names: set[str] = set()
        self._counter = StepCounter(earlier)
        self.latest_step: int | None = None
        self._pending: deque[_Line] = deque()
        self._late: list[_Line] = []  # they have timed out, and hold up no other line
        self._lost_names: set[str] = set()
        self._has_replaced = False
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def count_from(self, step: int) -> None:
        self._counter.step, self.latest_step = step, None

    def log(self, step: Any, values: dict[str, Any]) -> None:
        deferred = bool(self._pending)  # lines keep their order
        outputs: dict[str, Bundle] = {}
        for name, value in values.items():
            if name not in self._names:
                self._add_name(name)
            if type(value) is float:
                continue
            if data := _as_output(name, value):
                outputs[name] = data
            else:
                value = values[name] = to_scalar(name, value)
                deferred = deferred or isinstance(value, PendingScalar)
        if step is not None and (type(step) is not int or abs(step) > MAX_STEP):
            step = _parse_step(step)
        if outputs:
            values = {name: value for name, value in values.items() if name not in outputs}
        counter = self._counter
        step = self.latest_step = counter.place(step, values, outputs)
        if counter.replaced:
            values = self._after_replacing(counter.replaced, step, values)
        if outputs:
            self._show(outputs, step)
        if values:
            (self._defer if deferred else self._write)(step, time.time_ns(), values, counter.offset)

    def close(self) -> None:
        if thread := self._thread:
            thread.join(_COPY_TIMEOUT)
        with self._lock:
            self._write_arrived(len(self._pending))
            for step, _, values, _ in self._late:
                for name in values:
                    self._report_loss(name, step, "the GPU has failed or is stuck")
            self._late.clear()
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _add_name(self, name: Any) -> None:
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

    def _show(self, outputs: dict[str, Bundle], step: int) -> None:
        for name, data in outputs.items():
            if self._path:
                display.save(data, step, name)
            else:
                print(f"step={step} {name}: {data['text/plain']}")

    def _after_replacing(
        self, names: Collection[str], step: int, values: dict[str, Any]
    ) -> dict[str, Any]:
        """Returns the values to write. An epoch only labels its step, which keeps its first."""
        for name in names:
            if name != "epoch":
                self._report_replaced(name, step, values)
        return {k: value for k, value in values.items() if k != "epoch" or k not in names}

    def _defer(self, step: int, now: int, values: dict[str, Any], offset: int) -> None:
        with self._lock:
            self._pending.append((step, now, dict(values), offset))
            if not self._thread:
                self._thread = threading.Thread(target=self._write_pending, daemon=True)
                self._thread.start()

    def _write_pending(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL)
            with self._lock:
                self._write_arrived(len(list(itertools.takewhile(_is_due, self._pending))))
                if not self._pending and not self._late:
                    self._thread = None
                    return

    def _write_arrived(self, count: int) -> None:
        """Write the values that have arrived, of the late lines and of `count` pending ones."""
        lines = [*self._late, *itertools.islice(self._pending, count)]
        # The newest first, so that a value that arrives meanwhile cannot pass an older one.
        arrived = [self._take_arrived(step, values) for step, _, values, _ in reversed(lines)]
        for (step, now, _, offset), values in zip(lines, reversed(arrived), strict=True):
            if values:
                with contextlib.suppress(OSError, ValueError):  # outside a job, stdout is closed
                    self._write(step, now, values, offset)
        self._late = [line for line in lines if line[2]]
        for _ in range(count):
            self._pending.popleft()  # only now may `log` write a line itself

    def _take_arrived(self, step: int, values: dict[str, Any]) -> dict[str, float]:
        """Remove from `values` those that have arrived or failed, and return the former."""
        arrived = {}
        for name, value in list(values.items()):
            try:
                if not _is_ready(value):
                    continue
                arrived[name] = float(value)
            except Exception as error:
                self._report_loss(name, step, str(error).partition("\n")[0].rstrip("."))
            del values[name]
        return arrived

    def _report_loss(self, name: str, step: int, cause: str) -> None:
        if name not in self._lost_names:
            self._lost_names.add(name)
            text = (
                f"log() lost {name} at step {step} on rank {own_rank()}: {cause}. "
                f"More values of {name} may be missing."
            )
            report(Noticed("data-lost", text))
            with contextlib.suppress(OSError, ValueError):
                print(f"nblaunch: {text}", file=sys.stderr)

    def _report_replaced(self, name: str, step: int, values: dict[str, Any]) -> None:
        """It does not name the rank, so that all ranks' reports are one notice."""
        if not self._has_replaced:
            self._has_replaced = True
            report(Noticed("data-lost", self._REPLACED.format(name=name, step=step)))

    def _write(self, step: int, now: int, values: dict[str, float], offset: int) -> None:
        if self._path is None:
            _print(step, values)
            return
        numbers: Any = values.values()
        if not math.isfinite(sum(numbers)):
            numbers = map(json.dumps, numbers)
        line = (_line_template(offset, *values) % (step, now // 1000, *numbers)).encode()
        if self._write_failed:
            line = b"\n" + line
        try:
            if self._descriptor is None:
                self._descriptor = open_for_append(self._path)
            if (written := os.write(self._descriptor, line)) < len(line):
                write_all(self._descriptor, line[written:])
            self._write_failed = False
        except OSError as error:
            if not self._write_failed:
                record_loss(run_folder(), "metrics", error.errno)
                with contextlib.suppress(OSError):
                    print(f"nblaunch: metrics are being lost: {error}", file=sys.stderr)
            self._write_failed = True


class _HookWriter(_MetricsWriter):
    """Libraries update values at a step as a matter of course, so only one case is reported."""

    _REPLACED = (
        "More than one evaluation reported {name} at step {step}, and the charts and job.metrics() "
        "have only the last. To keep each, give it a name of its own, as with Trainer's "
        "evaluate(metric_key_prefix='test')."
    )

    def _report_replaced(self, name: str, step: int, values: dict[str, Any]) -> None:
        if identity(name) == "eval_loss" and type(values[name]) is float:
            super()._report_replaced(name, step, values)


def _as_output(name: str, value: Any) -> Bundle | None:
    """The bundle of a value that is to be shown. A loss as text is a number that was formatted."""
    if isinstance(value, str):
        return None if standard(name) else {"text/plain": value}
    if isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value):
        return {"text/plain": "\n\n".join(value)}
    return None if hasattr(value, "__float__") else display.rich_bundle(value)


@functools.lru_cache(maxsize=256)
def _line_template(offset: int, *names: str) -> str:
    """A line of JSON to fill in, since json.dumps alone would take as long as the whole call."""
    pairs = ",".join(json.dumps(name).replace("%", "%%") + ":%s" for name in names)
    shifted = f'"offset":{offset},' if offset else ""
    return '{"step":%d,' + shifted + '"time":%de-6,"values":{' + pairs + "}}\n"


def _is_ready(value: Any) -> bool:
    return type(value) is float or bool(value.is_ready())


def _is_due(line: _Line) -> bool:
    """Whether a pending line is complete, has a value that failed, or has timed out."""
    _, now, values, _ = line
    try:
        return all(map(_is_ready, values.values())) or time.time() - now / 1e9 > _COPY_TIMEOUT
    except Exception:  # `_take_arrived` reports it
        return True


def _parse_step(step: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if int(step) == step and abs(int(step)) <= MAX_STEP:
            return int(step)
    raise LaunchError(f"log() takes a whole number up to 2**53 as its step, not {step!r:.60}.")


def _print(step: int, values: dict[str, float]) -> None:
    rank = f"[rank {own_rank()}] " if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    pairs = " ".join(f"{name}={value:.6g}" for name, value in values.items())
    print(f"{rank}step={step} {pairs}\n", end="", flush=True)  # one write, as ranks share stdout


_writer: _MetricsWriter | None = None
_hook_writers: dict[Path, _MetricsWriter] = {}


def _open_writer() -> _MetricsWriter:
    global _writer
    if run := run_folder():
        _writer = _MetricsWriter(run.metrics(own_rank()), _earlier_attempts(run, own_rank()))
    else:
        _writer = _MetricsWriter(None)
    _close_at_exit()
    return _writer


def _earlier_attempts(run: RunFolder, rank: int) -> Iterator[Record]:
    """What the rank has logged in this launcher call, if it has been restarted."""
    processes = RankEvents(run).refresh().processes.get(rank, [])
    attempts = [process for process in processes if process.launch == processes[-1].launch]
    if attempts[1:]:
        yield from Tail(run.metrics(rank), attempts[0].metrics_offset).records()


def _close_at_exit() -> None:
    atexit.unregister(reset)
    atexit.register(reset)


def _drop_writer() -> None:
    global _writer
    _writer = None
    _hook_writers.clear()


# A forked child must neither write its parent's pending lines nor take its lock.
os.register_at_fork(after_in_child=_drop_writer)
