"""The estimate's process. The hook in `rank` has set it up as rank 0, as in a real job."""

import functools
import os
import runpy
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from nblaunch.compat.accelerate_launch import rank_environment
from nblaunch.compat.dispatch import dispatch_mode
from nblaunch.compat.fake_cuda import pretend_gpus
from nblaunch.compat.fake_group import use_fake_groups
from nblaunch.compat.launcher_calls import STARTS_PROCESSES, before_calls
from nblaunch.compat.stdlib import after_import, run_module_as_main
from nblaunch.estimation.batches import follow_loaders
from nblaunch.estimation.devices import use_fake_gpu
from nblaunch.estimation.gpu_kernels import use_gpu_kernels
from nblaunch.estimation.ledger import Ledger
from nblaunch.estimation.operators import Operators
from nblaunch.estimation.outputs import discard_outputs
from nblaunch.estimation.pretrained import skip_weights
from nblaunch.estimation.protocol import EstimateRequest, refuse
from nblaunch.estimation.steps import Steps
from nblaunch.estimation.storages import Storages
from nblaunch.estimation.values import follow_reads
from nblaunch.estimation.zero import calculate_zero
from nblaunch.spec.codec import from_json
from nblaunch.spec.variables import RUN, VISIBILITY
from nblaunch.system.processes import ProcessId
from nblaunch.system.waiting import wait_until

_USUAL_GPU_MEMORY = 80 * 10**9  # for a program that asks, if the memory is not known
_OWN_PROCESSES = (
    "The program starts processes of its own, and an estimate follows only one. Give the function "
    "that those processes run."
)


def main() -> None:
    request = from_json(EstimateRequest, sys.argv[1])
    threading.Thread(target=_end_with, args=[request.parent], daemon=True).start()
    operators, steps = _fake_everything(request)
    if request.accelerate is not None:
        os.environ.update(rank_environment(request.accelerate), **dict.fromkeys(VISIBILITY, ""))
    try:
        with dispatch_mode(operators.run):
            _run_program(request)
    except SystemExit as exit:
        if exit.code:
            raise
    steps.after_program()


def _end_with(parent: ProcessId) -> None:
    """A kernel that is killed or restarted cannot end this process, or delete its folder."""
    wait_until(lambda: not parent.is_alive())
    shutil.rmtree(Path(os.environ[RUN]).parent, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _fake_everything(request: EstimateRequest) -> tuple[Operators, Steps]:
    is_gpu = request.gpus > 0
    ledger = Ledger()
    storages = Storages(ledger, is_gpu)
    operators = Operators(storages)
    steps = Steps(storages, operators)
    use_fake_groups(on_backend=functools.partial(_check_backend, is_gpu))
    if is_gpu:
        memory = request.device_memory or _USUAL_GPU_MEMORY
        pretend_gpus(request.gpus, memory, lambda: ledger.on_gpu.now, lambda: ledger.on_gpu.peak)
        use_fake_gpu(operators)
        use_gpu_kernels()
    storages.follow_storage_methods()
    follow_reads(storages)
    follow_loaders(operators, steps)
    steps.install()
    discard_outputs(Path(os.environ[RUN], "discarded"), storages.holds_fakes)
    after_import("transformers.modeling_utils", skip_weights)
    after_import("deepspeed", functools.partial(calculate_zero, storages, steps))
    before_calls(STARTS_PROCESSES, lambda: refuse(_OWN_PROCESSES))
    _fake_in_new_threads(operators)
    return operators, steps


def _check_backend(is_gpu: bool, backend: str) -> None:
    if backend.lower() == "nccl" and not is_gpu:
        raise RuntimeError("NCCL needs GPUs, and these ranks run on a CPU.")


def _fake_in_new_threads(operators: Operators) -> None:
    """A mode of torch's dispatcher holds only in the thread that enters it."""
    start = threading.Thread.start

    def start_faking(thread: Any) -> None:
        run = thread.run

        def run_faking() -> None:
            with dispatch_mode(operators.run):
                run()

        thread.run = run_faking
        start(thread)

    threading.Thread.start = start_faking  # type: ignore[method-assign, assignment]


def _run_program(request: EstimateRequest) -> None:
    sys.argv[:] = [request.entry, *request.args]
    if request.is_module:
        sys.path[0] = os.getcwd()
        run_module_as_main(request.entry)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(request.entry))
        runpy.run_path(os.path.abspath(request.entry), run_name="__main__")
