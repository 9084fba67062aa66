"""Runs torch's profiler for a few steps on request: the same steps on every rank."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from nblaunch.compat.profiler import is_profiling
from nblaunch.integrations.context import RankContext
from nblaunch.integrations.steering import open_hook_steering
from nblaunch.spec import variables
from nblaunch.store.events import Profiled, report
from nblaunch.store.folder import RunFolder
from nblaunch.store.requests import PROFILE, STEP_MARK, ProfileRequest

_OWN_PROFILER = "the program runs a profiler of its own, and torch allows only one at a time"


class StepProfiler:
    # Those that the program has made and not yet left. With a schedule, one is made some steps
    # before it records.
    others: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, context: RankContext, run: RunFolder, on_gpu: bool) -> None:
        self._context, self._run, self._on_gpu = context, run, on_gpu
        self._steering = open_hook_steering(context, PROFILE)
        self._request: ProfileRequest | None = None
        self._profile: Any = None
        self._marks = 0

    def end_step(self) -> bool:
        """Returns whether profiling slows the step that begins now."""
        request = self._steering and self._steering.step()
        was_running = self._request is not None
        if request and self._is_for_this_attempt(request):
            self.cancel("a later request has replaced this one")
            self._request = request
            # torch may crash if one profiler ends and another starts within the same operation.
            if was_running:
                return True
        if self._request is None:
            return False
        with self._reporting_errors():
            self._advance(self._request)
        return True

    def make_way(self) -> None:
        """The program is about to start a profiler."""
        if self._profile:
            self.cancel(_OWN_PROFILER)

    def cancel(self, reason: str) -> None:
        request, profile, self._request, self._profile = self._request, self._profile, None, None
        if request:
            report(Profiled(request.serial, error=reason))
        if profile:
            profile.stop()

    def _is_for_this_attempt(self, request: ProfileRequest) -> bool:
        launch = int(os.environ.get(variables.LAUNCH, 0))
        return (request.launch, request.attempt) == (launch, self._context.attempt)

    def _advance(self, request: ProfileRequest) -> None:
        """The first step has no mark before it: ranks wait in it for others' profilers to start."""
        if self._profile is None:
            self._start()
            return
        with torch.profiler.record_function(STEP_MARK):
            self._marks += 1
        if self._marks > request.steps:
            self._save(request)

    def _start(self) -> None:
        if self.others or is_profiling():
            self.cancel(_OWN_PROFILER)
            return
        kinds = torch.profiler.ProfilerActivity
        profile = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * self._on_gpu])
        profile.start()
        self._profile, self._marks = profile, 0

    def _save(self, request: ProfileRequest) -> None:
        profile, self._profile = self._profile, None
        profile.stop()
        trace = self._run.trace(request.serial, self._context.rank)
        for folder in (trace.parent.parent, trace.parent):
            folder.mkdir(exist_ok=True)
        unfinished = trace.with_name(f".{trace.name}")
        profile.export_chrome_trace(str(unfinished))
        report(Profiled(request.serial, size=unfinished.replace(trace).stat().st_size))
        self._request = None

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whoever has asked is waiting for an answer
            self.cancel(f"torch's profiler has failed with {error!r:.300}")
