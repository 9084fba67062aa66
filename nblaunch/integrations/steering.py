"""Gives a request to every rank at the same step, without making a rank wait for another.

The ranks check for a request only at agreed steps. The first rank to reach such a step writes a
decision to the c10d store: the newest request, and the number of steps to the next check. The
other ranks read that decision when they reach the step, however much later.
"""

import json
import os
import time
from collections import Counter
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from nblaunch.compat.torch import default_store
from nblaunch.integrations.context import RankContext, job_name
from nblaunch.spec.codec import decode, to_json
from nblaunch.store.events import Steerable, report, run_folder
from nblaunch.store.folder import RunFolder
from nblaunch.store.requests import SET, EndRequest, NewValues, ProfileRequest, RequestFile

_CHECK_INTERVAL = 0.5  # seconds
_MAX_STRIDE = 128  # steps between checks; bounds the delay when quick steps turn slow

R = TypeVar("R", NewValues, ProfileRequest, EndRequest)

_opened: Counter[str] = Counter()


class Steering(Generic[R]):
    """Receives one kind of request, for one scheduler or for a hook on every optimizer."""

    def __init__(
        self, file: RequestFile[R], run: RunFolder, store: Any, context: RankContext
    ) -> None:
        self._file: RequestFile[R] = file
        self._run, self._store, self._context = run, store, context
        self._serial = 0
        self._step = 0
        self._next_check = self._stride = 1
        self._last_check_time = time.monotonic()

    def step(self) -> R | None:
        """Count a step. Returns the request that applies from this step on, if there is one."""
        self._step += 1
        if self._step != self._next_check:
            return None
        try:
            self._stride, request = self._agree()
        except dist.DistError:  # the store was on a rank or node that has ended
            return None
        self._next_check += self._stride
        self._last_check_time = time.monotonic()
        if request is None or request.serial <= self._serial:
            return None
        self._serial = request.serial
        return request

    def _agree(self) -> tuple[int, R | None]:
        """Propose a stride and a request for this step. Returns the first rank's proposal."""
        key, store = str(self._step), self._store
        step_time = max(time.monotonic() - self._last_check_time, 1e-9) / self._stride
        stride = min(int(_CHECK_INTERVAL / step_time) or 1, 2 * self._stride, _MAX_STRIDE)
        decision = store.compare_set(key, "", to_json([stride, self._newest_request()]))
        if store.add(f"{key}/readers", 1) == self._context.world_size:
            store.delete_key(key)
            store.delete_key(f"{key}/readers")
        stride, request = json.loads(decision)
        return stride, self._decoded(request)

    def _newest_request(self) -> R | None:
        """Only node 0 is sure to see the run folder, so rank 0 forwards its request."""
        if (run := run_folder()) and run != self._run:  # a later cell of a group
            self._run = run
            report(Steerable())
        own = self._file.read(self._run)
        if self._context.rank == 0:
            self._store.set("request", to_json(own))
            return own
        forwarded = self._decoded(json.loads(self._store.compare_set("request", "", to_json(None))))
        return forwarded if forwarded and (not own or forwarded.serial > own.serial) else own

    def _decoded(self, request: Any) -> R | None:
        return None if request is None else decode(self._file.kind, request)


def open_steering(context: RankContext) -> Steering[NewValues] | None:
    """For a scheduler. None outside a job, or if the ranks share no store."""
    run = run_folder()
    if run is None or (store := _shared_store(context)) is None:
        return None
    prefix = _prefix(context)
    _opened[prefix] += 1
    report(Steerable())
    return Steering(SET, run, dist.PrefixStore(f"{prefix}/{_opened[prefix]}", store), context)


def open_hook_steering(context: RankContext, file: RequestFile[R]) -> Steering[R] | None:
    """For the optimizer's hook. Ranks that have no process group need not agree on a step."""
    if (run := run_folder()) is None:
        return None
    if not dist.is_initialized():
        return Steering(file, run, dist.HashStore(), replace(context, rank=0, world_size=1))
    store = dist.PrefixStore(f"{_prefix(context)}/hook/{file.name}", default_store())
    return Steering(file, run, store, context)


def _prefix(context: RankContext) -> str:
    return f"nblaunch/{job_name()}/{context.attempt}"


def _shared_store(context: RankContext) -> Any:
    if context.world_size == 1:
        return dist.HashStore()
    if dist.is_initialized():
        return default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return None
