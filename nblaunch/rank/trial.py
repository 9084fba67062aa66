"""A rank of a trial of `--batch-size auto`: it trains for a few steps, and reports its memory."""

import atexit
import contextlib
import gc
import os
import signal
import time
from types import ModuleType
from typing import Any

from nblaunch.compat.memory import PeakMeter
from nblaunch.compat.stdlib import after_import
from nblaunch.estimation.outputs import discard_outputs
from nblaunch.integrations.patching import before
from nblaunch.integrations.state import HookState
from nblaunch.store.events import TrialEnded, report, run_folder

STEPS = 3  # the first has no optimizer state yet, and in the second DDP builds its buckets again
_STOP_TIMEOUT = 60.0


def start_trial(state: HookState) -> None:
    if run := run_folder():
        discard_outputs(run.path / "discarded")
    after_import("torch", _TrialRank(state).begin)


class _TrialRank:
    def __init__(self, state: HookState) -> None:
        self._state, self._pid = state, os.getpid()
        self._steps: set[int] = set()  # by their numbers, which a resumed program starts anywhere

    def begin(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from nblaunch.compat.torch import without_dynamo

        self._torch = torch
        self._cpu_peak = PeakMeter("cpu") if self._state.context.device == "cpu" else None
        register_optimizer_step_post_hook(without_dynamo(lambda *_: self._after_step()))
        before(torch.autograd, "backward", self._before_backward)
        atexit.register(self._report)

    def _after_step(self) -> None:
        self._steps.add(self._state.steps.count)
        if len(self._steps) >= STEPS:
            self._end()

    def _before_backward(self, *_: Any, **__: Any) -> None:
        """In a program that updates its weights by hand, each backward pass counts as a step."""
        if not self._state.steps.rates.optimizers:
            if len(self._steps) >= STEPS:
                self._end()
            self._steps.add(-1 - len(self._steps))

    def _end(self) -> None:
        """Waits to be stopped. After an exit, a bash script would go on to its next line."""
        with contextlib.suppress(ValueError):  # it is not the main thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the program's handler may save
        self._report()
        time.sleep(_STOP_TIMEOUT)
        os._exit(1)

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return
        steps, cuda = len(self._steps), self._torch.cuda
        if self._cpu_peak:
            report(
                TrialEnded(steps=steps, peak_bytes=self._cpu_peak.stop() + self._mapped_weights())
            )
            return
        device = max(range(cuda.device_count()), key=cuda.max_memory_allocated)
        free, total = cuda.mem_get_info(device)
        report(
            TrialEnded(
                steps=steps,
                peak_bytes=cuda.max_memory_allocated(device),
                other_bytes=total - free - cuda.memory_reserved(device),
                device_memory=total,
            )
        )

    def _mapped_weights(self) -> int:
        """Weights from the notebook or a safetensors file, which torch's allocator never held."""
        parameter = self._torch.nn.Parameter
        weights = (
            each for each in gc.get_objects() if type(each) is parameter and not each.is_sparse
        )
        mapped = (each for each in weights if not each.untyped_storage().resizable())
        return sum({each.data_ptr(): each.nbytes for each in mapped}.values())
