"""Brings `job.set` to every rank at the same step, and makes no rank wait for another.

The ranks look for a request only at agreed steps. Whichever rank reaches such a step first
writes the verdict to the c10d store: the newest request, and when to look next. The others
read that verdict when they get there, however much later.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from nblaunch.rank.events import report, run_folder
from nblaunch.rank.settings import Settings, job_name
from nblaunch.store.folder import RunFolder

SECONDS_BETWEEN_LOOKS = 0.5
MOST_STEPS_BETWEEN_LOOKS = 128  # bounds the delay when quick steps turn slow

_NO_REQUEST = {"serial": 0, "values": {}}
_opened: Counter[str] = Counter()


class Steering:
    def __init__(self, run: RunFolder, store: Any, settings: Settings) -> None:
        self._run, self._store, self._settings = run, store, settings
        report("steerable")
        self._serial = 0
        self._step = 0
        self._next_look = self._stride = 1
        self._looked = time.monotonic()

    def step(self) -> dict[str, Any]:
        """Count a step, and give the values that change with it: nearly always none."""
        self._step += 1
        if self._step != self._next_look:
            return {}
        try:
            self._stride, request = self._agree()
        except dist.DistError:  # the store went with a rank or node that has ended
            return {}
        self._next_look += self._stride
        self._looked = time.monotonic()
        if request["serial"] <= self._serial:
            return {}
        self._serial = request["serial"]
        return dict(request["values"])

    def _agree(self) -> Any:
        key, store = str(self._step), self._store
        step_time = max(time.monotonic() - self._looked, 1e-9) / self._stride
        stride = min(
            int(SECONDS_BETWEEN_LOOKS / step_time) or 1, 2 * self._stride, MOST_STEPS_BETWEEN_LOOKS
        )
        verdict = store.compare_set(key, "", json.dumps([stride, self._newest_request()]))
        if store.add(f"{key}/readers", 1) == self._settings.world_size:
            store.delete_key(key)
            store.delete_key(f"{key}/readers")
        return json.loads(verdict)

    def _newest_request(self) -> Any:
        """Only node 0 is sure to see the run folder, so rank 0 passes its request on."""
        if (run := run_folder()) and run != self._run:  # a later cell of a group
            self._run = run
            report("steerable")
        seen: Any = _NO_REQUEST
        with contextlib.suppress(ValueError, TypeError, KeyError):
            asked = json.loads(self._run.asked("set") or "")
            seen = {"serial": int(asked["serial"]), "values": dict(asked["values"])}
        if self._settings.rank == 0:
            self._store.set("request", json.dumps(seen))
            return seen
        passed_on = json.loads(self._store.compare_set("request", "", json.dumps(_NO_REQUEST)))
        return max(seen, passed_on, key=lambda request: request["serial"])


def open_steering(settings: Settings) -> Steering | None:
    """One scheduler's line to `job.set`; None outside a job, or if the ranks share no store."""
    run = run_folder()
    if run is None or (store := _shared_store(settings)) is None:
        return None
    prefix = f"nblaunch/{job_name()}/{settings.attempt}"
    _opened[prefix] += 1
    return Steering(run, dist.PrefixStore(f"{prefix}/{_opened[prefix]}", store), settings)


def _shared_store(settings: Settings) -> Any:
    if settings.world_size == 1:
        return dist.HashStore()
    if dist.is_initialized():
        return dist.group.WORLD.get_group_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return None
